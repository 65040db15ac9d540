"""Bridges to other libraries: Flax's modules, and the items of an Orbax checkpoint."""
