"""Bind a spec to memory that torch or JAX holds."""
