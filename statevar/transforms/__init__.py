"""The public transforms, each a thin layer over the engine."""
