"""The labelled rows that a model keeps, so that it knows the tasks that it was fitted to."""

import collections
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import joined, taken
from ebml_jax.tables.naming import TaskPath, loosely

COMPARED_BITS = 32
"""Of a number's mantissa. Saving a table and reading it again may change the last few."""
COMPARED_TASKS, COMPARED_ROWS = 200, 1_000
"""So many tasks, and rows of each, show how often two different rows are equal."""
REFIT_SHARE = 0.5
"""With so many more rows, a new fit would be clearly more precise."""


class Labelled(NamedTuple):
    """Rows in the data's own units."""

    x: np.ndarray
    y: np.ndarray
    relations: np.ndarray
    weights: np.ndarray
    """NaN where none was given."""

    @property
    def values(self) -> np.ndarray:
        return np.hstack([self.x, self.y, self.relations], dtype=float)

    def places_in(self, others: "Labelled") -> np.ndarray:
        """For each row, the place of one of the `others` with the same inputs and labels, or -1.

        No place is given twice, so equal rows that were both measured stay two.
        """
        if not len(self.x):
            return np.zeros(0, int)
        # A column may have passed through single precision on one side only.
        own, theirs = self.values, others.values
        single = _is_single(own) | _is_single(theirs)
        places = collections.defaultdict(list)
        for place, identity in enumerate(_identities(theirs, single)):
            places[identity].append(place)
        return np.array([places[each].pop() if places[each] else -1 for each in _identities(own, single)])

    def followed_by(self, others: "Labelled", places: np.ndarray) -> "Labelled":
        """These rows, and then the `others` but for those at the `places`, which these repeat."""
        if not len(self.x):
            return others
        weights = np.where(np.isnan(self.weights) & (places >= 0), others.weights[places], self.weights)
        kept = ~np.isin(np.arange(len(others.x)), places)
        return joined([self._replace(weights=weights), taken(others, kept)])


def _in_single(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _is_single(values: np.ndarray) -> np.ndarray:
    """Of each column, whether single precision holds it exactly."""
    return ((_in_single(values) == values) | np.isnan(values)).all(0)


def _identities(values: np.ndarray, single: np.ndarray) -> list[bytes]:
    """The same for equal rows. The columns that are `single` are compared in that precision."""
    mantissas, exponents = np.frexp(np.where(single, _in_single(values), values))
    rounded = np.ldexp(np.round(mantissas * 2.0**COMPARED_BITS), exponents - COMPARED_BITS)
    # Adding zero makes one number of 0.0 and -0.0.
    return [row.tobytes() for row in np.nan_to_num(rounded, nan=np.inf) + 0.0]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class HeldRows:
    """The rows lie task by task."""

    columns: list[str]
    """Those that named the tasks."""
    paths: list[TaskPath]
    lengths: np.ndarray
    rows: Labelled
    fitted: int
    """How many of the rows the fit saw. The others came by `update`."""
    folds: np.ndarray
    """For each task, the member that was fitted without it, or -1 if there is no single such member."""

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @functools.cached_property
    def numbers(self) -> dict[TaskPath, int]:
        return {path: number for number, path in enumerate(self.paths)}

    @functools.cached_property
    def by_outermost(self) -> dict[str, list[int]]:
        """The numbers of the tasks in each outermost group."""
        numbers = collections.defaultdict(list)
        for number, path in enumerate(self.paths):
            numbers[path[0]].append(number)
        return dict(numbers)

    @functools.cached_property
    def _spellings(self) -> dict[tuple[TaskPath, str], set[str]]:
        """For an outer group and the loose form of a name in it, the names that have that form."""
        spellings = collections.defaultdict(set)
        for *outer, name in {path[:end] for path in self.paths for end in range(1, len(path) + 1)}:
            spellings[tuple(outer), loosely(name)].add(name)
        return dict(spellings)

    @functools.cached_property
    def coincidence(self) -> float:
        """The chance that a new row equals a held one of its task: the share of those that equal another."""
        counts: list[int] = []
        for number in range(0, len(self.paths), -(-len(self.paths) // COMPARED_TASKS)):
            values = taken(self.of(number), np.s_[:COMPARED_ROWS]).values
            counts += collections.Counter(_identities(values, np.array(False))).values()
        return 1 - counts.count(1) / sum(counts)

    def spelled_as_held(self, path: TaskPath) -> TaskPath:
        """A spreadsheet may have made 7 of 007. A name that could be either of two stays as it is."""
        if path in self.numbers:
            return path
        held: TaskPath = ()
        for name in path:
            spellings = self._spellings.get((held, loosely(name)), set())
            held = (*held, min(spellings) if len(spellings) == 1 else name)
        return held

    def fold_of(self, path: TaskPath) -> int:
        return int(self.folds[self.numbers[path]]) if path in self.numbers else -1

    def of(self, number: int) -> Labelled:
        return taken(self.rows, slice(self.starts[number], self.starts[number] + self.lengths[number]))

    def with_more(self, paths: Sequence[TaskPath], tasks: Sequence[Labelled]) -> "HeldRows":
        """Each task's rows stand in for all that are held of it."""
        given = dict(zip(paths, tasks, strict=True))
        stays = np.array([path not in given for path in self.paths], bool)
        return dataclasses.replace(
            self,
            folds=np.append(self.folds[stays], list(map(self.fold_of, given))),
            paths=[*(path for path in self.paths if path not in given), *given],
            lengths=np.append(self.lengths[stays], [len(task.x) for task in given.values()]),
            rows=joined([taken(self.rows, stays.repeat(self.lengths)), *given.values()]),
        )

    def outgrown(self) -> str:
        """Why a new fit is due for the number of rows, if it is."""
        added = int(self.lengths.sum()) - self.fitted
        is_due = 0 < REFIT_SHARE * self.fitted <= added
        return f"{added:,} rows have been added to the {self.fitted:,} that were fitted" if is_due else ""

    def to_arrays(self) -> dict[str, np.ndarray]:
        names = json.dumps({"columns": self.columns, "tasks": self.paths})
        counts = {"lengths": self.lengths, "folds": self.folds, "fitted": np.array(self.fitted)}
        return self.rows._asdict() | counts | {"names": np.frombuffer(names.encode(), np.uint8)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "HeldRows":
        names, rows = (
            json.loads(arrays["names"].tobytes()),
            Labelled._make(map(arrays.__getitem__, Labelled._fields)),
        )
        return HeldRows(
            names["columns"],
            list(map(tuple, names["tasks"])),
            arrays["lengths"],
            rows,
            int(arrays["fitted"]),
            arrays["folds"],
        )
