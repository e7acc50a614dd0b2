"""Molecules as numbers."""

from ebml_jax.columns.molecules.descriptors import (
    BITS,
    COUNTING_BITS,
    DESCRIPTORS,
    WIDTH,
    atom_counts,
    describe,
)
from ebml_jax.columns.molecules.standardising import parents

__all__ = ["BITS", "COUNTING_BITS", "DESCRIPTORS", "WIDTH", "atom_counts", "describe", "parents"]
