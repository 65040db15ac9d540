"""Optax transformations, with their state in variables."""
