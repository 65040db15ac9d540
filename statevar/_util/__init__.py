"""Helpers that know nothing of variables."""
