"""The paths and filters that find the variables in a model, and warnings about missed ones."""
