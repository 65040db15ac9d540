"""Summaries, plots and statistics of models."""
