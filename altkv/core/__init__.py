"""Describe caches and plan moves, in pure Python: no NumPy, torch or JAX."""
