"""Saving whole models, structure included, as text that people can read and edit."""
