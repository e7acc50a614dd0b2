"""Where each kind of feature lies in an encoded row."""

from typing import Any, NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import namespace

LEVEL_UNIT = 2.0**-20
"""A level's code is its place, from 1, times this. That keeps it exact, and within the range of inputs."""


class Layout(NamedTuple):
    """An encoded row is its dense features, codes of levels, relations of labels, weight, and then bits."""

    columns: tuple[int, ...]
    """For each dense feature, the group of features that it belongs to."""
    numbers: tuple[int, ...]
    """The dense features that vary smoothly."""
    levels: tuple[int, ...] = ()
    """How many levels each category with a code has."""
    relations: int = 0
    bits: int = 0
    time: int | None = None
    """The dense feature that orders a task's rows."""
    weighted: bool = False

    @staticmethod
    def plain(features: int, bits: int = 0) -> "Layout":
        return Layout(tuple(range(features)), tuple(range(features)), bits=bits)

    def split(self, x: Any) -> tuple[Any, Any, Any]:
        """The dense features, each level's place or -1, and the bits."""
        dense, codes = len(self.columns), len(self.columns) + len(self.levels)
        levels = (x[..., dense:codes] / LEVEL_UNIT).round().astype(np.int32) - 1
        return x[..., :dense], levels, x[..., codes + self.relations + self.weighted :]

    def dense(self, x: Any) -> Any:
        return x[..., : len(self.columns)]

    def with_dense(self, x: Any, dense: Any) -> Any:
        """x with other dense features."""
        return namespace(x, dense).concatenate([dense, x[..., len(self.columns) :]], axis=-1)

    def relation(self, x: Any) -> Any:
        """For each target, 1 where the label is a lower bound and -1 where it is an upper one."""
        first = len(self.columns) + len(self.levels)
        return x[..., first : first + self.relations] if self.relations else 0 * x[..., :1]

    def log_weight(self, x: Any) -> Any:
        """(..., 1): the logarithm of each row's weight over a usual row's."""
        first = len(self.columns) + len(self.levels) + self.relations
        return x[..., first : first + 1] if self.weighted else 0 * x[..., :1]
