"""Typed columns, and how their values become the numbers that models read. Nothing here imports JAX."""
