"""Tasks and their point sets: padded arrays with masks, the one type that every part shares."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ebml_jax.numerics.keys import new_key

Key = PRNGKeyArray
PyTree = Any
Scalar = Float[Array, ""]

MOST_POINTS = 65_536
"""The limit on a task's support points, and on its query points."""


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

    def ranks(self) -> Int[Array, " points"]:
        """A random order of the real points, whichever way they are listed, and then the padding."""
        sums = self.x.reshape(len(self.x), -1).sum(-1, dtype=jnp.float32)
        places = jnp.argsort(jnp.lexsort((sums, self.y[:, 0], ~self.mask)))
        # The task seeds its own order. Half precision hides the rounding of the sum.
        content = self.mean(jnp.abs(self.y).sum(-1) + jnp.abs(jnp.tanh(sums))).astype(jnp.float16)
        seed = new_key(jax.lax.bitcast_convert_type(content, jnp.uint16).astype(int))
        draws = jax.vmap(lambda place: jax.random.uniform(jax.random.fold_in(seed, place)))(places)
        return jnp.argsort(jnp.argsort(jnp.where(self.mask, draws, 2)))

    def at_most(self, count: int) -> "Points":
        """`count` of the rows, in their order: all real ones, or a random sample if there are more."""
        return self if len(self.x) <= count else self.take(jnp.sort(jnp.argsort(self.ranks())[:count]))


class Task(NamedTuple):
    """One few-shot problem. Learners read only its points; reports read the rest."""

    support: Points
    query: Points
    family: Int[Array, ""] | int = 0
    """Which kind of task this is, as an index into its source's `families`."""
    group: Int[Array, ""] | int = -1
    """Shared by tasks that were cut from the same data, such as one station; -1 for independent tasks."""
    classes: Int[Array, " ways"] | None = None
    """Which of its source's classes each column of y stands for."""

    @property
    def points(self) -> Points:
        return self.support.join(self.query)


def group_numbers(groups: np.ndarray) -> np.ndarray:
    """Numbers the values of `Task.group` from 0, with a number of its own for each independent task."""
    return np.unique(np.where(groups < 0, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]


def are_pixels(x: Array) -> bool:
    """Whether one task's inputs are images, (points, height, width, 3) from 0 to 255, and not vectors."""
    return x.ndim == 4


def traced_once(method: Callable[..., Any]) -> Any:
    """For a method of arrays that several programs call, so that each shape is traced only once."""
    return functools.cached_property(lambda self: jax.jit(method.__get__(self)))


def unpadded(x: Float[Array, "points inputs"], y: Float[Array, "points targets"]) -> Points:
    return Points(x, y, jnp.ones(len(x), bool))
