"""The numbers that an exported model takes for a molecule."""

from ebml_jax.columns.molecules import DESCRIPTORS, describe, parents

__all__ = ["DESCRIPTORS", "describe", "parents"]
