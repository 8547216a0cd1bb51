"""Paths as strings, globs and messages. Nothing here imports JAX."""
