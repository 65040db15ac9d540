"""Saving and restoring the values of variables."""
