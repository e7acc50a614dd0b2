"""Molecules as numbers."""

from ebml_jax.data.molecules.descriptors import BITS, DESCRIPTORS, WIDTH, atom_counts, describe
from ebml_jax.data.molecules.standardising import parents

__all__ = ["BITS", "DESCRIPTORS", "WIDTH", "atom_counts", "describe", "parents"]
