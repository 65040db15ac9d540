"""Modules, and the paths and filters that find the variables in them."""
