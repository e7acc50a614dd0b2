"""Tasks and their point sets: padded arrays with masks, the one type that every part shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

PyTree = Any
Scalar = Float[Array, ""]


class Points(NamedTuple):
    """Labelled rows. A row whose mask is False is padding: it must be finite, and counts for nothing."""

    x: Float[Array, "points inputs"]
    y: Float[Array, "points targets"]
    mask: Bool[Array, " points"]

    @property
    def size(self) -> Int[Array, ""]:
        return self.mask.sum()

    def sum(self, values: Float[Array, "points ..."]) -> Float[Array, "..."]:
        """Sums per-point values over the real points."""
        mask = jnp.expand_dims(self.mask, range(1, values.ndim))
        return jnp.where(mask, values, 0).sum(0)

    def mean(self, values: Float[Array, "points ..."]) -> Float[Array, "..."]:
        """Averages per-point values over the real points."""
        return self.sum(values) / jnp.maximum(self.size, 1)

    def join(self, other: "Points") -> "Points":
        return jax.tree.map(lambda mine, theirs: jnp.concatenate([mine, theirs]), self, other)

    def take(self, rows: slice | ArrayLike) -> "Points":
        return jax.tree.map(lambda array: array[rows], self)


class Task(NamedTuple):
    """One few-shot problem. Learners never read `family` or `group`; reports do."""

    support: Points
    query: Points
    family: Int[Array, ""] | int = 0
    """Which kind of task this is, as an index into its source's `families`."""
    group: Int[Array, ""] | int = -1
    """Shared by tasks that were cut from the same data, such as one station; -1 for independent tasks."""

    @property
    def points(self) -> Points:
        return self.support.join(self.query)


def unpadded(x: Float[Array, "points inputs"], y: Float[Array, "points targets"]) -> Points:
    return Points(x, y, jnp.ones(len(x), bool))
