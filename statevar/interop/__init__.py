"""Bridges to Optax and Flax."""
