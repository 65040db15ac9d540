"""Checkpoints and model files."""
