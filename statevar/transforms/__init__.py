"""JAX's transforms for functions that touch variables."""
