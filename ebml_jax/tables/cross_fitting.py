"""Gives each task to the member that was fitted without it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ebml_jax.numerics.arrays import joined, map_fields, taken
from ebml_jax.numerics.threads import on_all_cores
from ebml_jax.tables.predictor import Predictor

NUMBERS_AT_ONCE = 200_000
"""In the largest array of a batch. What is computed from them then still fits a cache."""

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class CrossFit:
    predictor: Predictor
    folds: np.ndarray | None
    """For each task's number, the member that left it out. With None, one member left out all tasks asked."""

    @functools.cached_property
    def member(self) -> Callable[[int], Predictor]:
        return functools.cache(self.predictor.member)

    def members_of(self, groups: np.ndarray) -> np.ndarray:
        return np.zeros(len(groups), np.int32) if self.folds is None else self.folds[groups].astype(np.int32)

    def trains(self, member: int, groups: np.ndarray) -> np.ndarray:
        """Of these training tasks, those that the member was fitted to."""
        return np.ones(len(groups), bool) if self.folds is None else self.folds[groups] != member

    def each_member(self, function: Callable[[int], Result]) -> list[Result]:
        return on_all_cores(function, range(self.predictor.members))

    def out_of_fold(self, function: Callable[[int, Any], Result], tasks: Any, groups: np.ndarray) -> Result:
        """`function(member, some tasks)` for all `tasks`. Both are trees with a leading task axis."""
        members = self.members_of(groups)

        def of_member(member: int) -> Result | None:
            own = members == member
            return in_batches(functools.partial(function, member), taken(tasks, own)) if own.any() else None

        parts = [part for part in self.each_member(of_member) if part is not None]
        return taken(joined(parts), members.argsort(stable=True).argsort())


def in_batches(function: Callable[[Any], Result], tasks: Any) -> Result:
    arrays: list[np.ndarray] = []
    map_fields(arrays.append, tasks)
    size = max(NUMBERS_AT_ONCE // max(array[0].size for array in arrays), 1)
    starts = range(0, len(arrays[0]), size)
    return joined([function(taken(tasks, slice(start, start + size))) for start in starts])
