"""Encoded rows as the table engine holds them: whole tasks to fit on, and padded sets to answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.columns.schema import Schema
from ebml_jax.numerics.arrays import Array, masked_mean, namespace, taken
from ebml_jax.tables.held_rows import HeldRows
from ebml_jax.tables.naming import TaskPath, family_depth, lineage

Sets = list[tuple[int, np.ndarray]]
"""Each task's number, and its rows."""


class RowSets(NamedTuple):
    """Sets of rows, one for each task. A row whose mask is False is padding, and must be finite.

    A fingerprint in x is still packed into bytes.
    """

    x: Array
    """(tasks, rows, inputs)."""
    y: Array
    """(tasks, rows, width), where the width is `Schema.target_width`."""
    mask: Array
    """(tasks, rows)."""

    @property
    def size(self) -> Array:
        return self.mask.sum(-1)

    def first(self, count: int) -> "RowSets":
        return taken(self, np.s_[:, :count])

    def take(self, rows: Array) -> "RowSets":
        """Each task's own `rows`, (tasks, count)."""
        return taken(self, (np.arange(len(rows))[:, None], rows))

    def dense(self, layout: Layout) -> "RowSets":
        """Without the codes and fingerprints, which are no quantities."""
        return self._replace(x=layout.dense(self.x))


def random_ranks(sets: RowSets) -> Array:
    """A random order of each set's real rows, whichever way they are listed, and then the padding."""
    xp, sums = namespace(sets.x), sets.x.sum(-1, dtype=np.float32)
    places = xp.argsort(xp.lexsort((sums, sets.y[..., 0], ~sets.mask))).astype(np.uint32)
    # The set seeds its own order. Half precision hides the rounding of the sum.
    content = masked_mean(abs(xp.tanh(sets.y[..., 0])) + abs(xp.tanh(sums)), sets.mask, -1).astype(np.float16)
    draws = places + (content.view(np.uint16).astype(np.uint32)[:, None] << 16)
    for _ in range(3):  # An integer hash gives NumPy and JAX the same order.
        draws = (draws ^ (draws >> 16)) * np.uint32(0x45D9F3B)
    return xp.argsort(xp.lexsort((draws, ~sets.mask)))


class Episodes(NamedTuple):
    """Tasks as a user would bring them: some labelled rows, and others to predict."""

    support: RowSets
    query: RowSets
    group: np.ndarray
    """(tasks,): the number of the table's task that each was cut from."""


class TaskRows(NamedTuple):
    """The rows of whole tasks. Each task's rows lie together, by their time if `ordered` and else shuffled.

    A subset shares x and y, so rows that no task holds may lie between those that one does.
    """

    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    groups: np.ndarray
    """Each task's number in the table."""
    ordered: bool = False

    @staticmethod
    def gather(x: np.ndarray, y: np.ndarray, sets: Sets, times: np.ndarray | None = None) -> "TaskRows":
        generator = np.random.default_rng(0)
        members = [generator.permutation(rows) for _, rows in sets]
        if times is not None:
            members = [rows[times[rows].argsort(stable=True)] for rows in members]
        order, lengths = np.concatenate(members), np.array(list(map(len, members)), np.int32)
        starts = np.cumsum(lengths, dtype=np.int32) - lengths
        groups = np.array([group for group, _ in sets], np.int32)
        return TaskRows(x[order], y[order], starts, lengths, groups, times is not None)

    def subset(self, tasks: np.ndarray | slice) -> "TaskRows":
        return self._replace(
            starts=self.starts[tasks], lengths=self.lengths[tasks], groups=self.groups[tasks]
        )

    @property
    def owners(self) -> np.ndarray:
        """For each of `places`, the position of its task in `starts`."""
        return np.repeat(np.arange(len(self.starts)), self.lengths)

    @property
    def places(self) -> np.ndarray:
        """The tasks' rows in x and y, task by task."""
        firsts = np.cumsum(self.lengths) - self.lengths
        return np.arange(self.lengths.sum()) + np.repeat(self.starts - firsts, self.lengths)


class SplitTable(NamedTuple):
    """A table that has been read, encoded, and split into the tasks that are fitted and those held out."""

    schema: Schema
    parts: dict[str, TaskRows]
    """The tasks of "train", "validation", "calibration", "test" and perhaps "ood". With `folds`, the first
    four are the same."""
    folds: np.ndarray | None
    """For each task's number, the member that is fitted without it."""
    names: tuple[str, ...]
    """For each task's number."""
    most_shots: int
    """The largest support set that is calibrated."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    paths: Sequence[TaskPath] = ()
    """For each task's number, if the table is a user's."""
    held: HeldRows | None = None
    """What its model keeps."""

    def trains(self) -> np.ndarray:
        """(members, tasks): which of the training tasks each member is fitted to."""
        groups = self.parts["train"].groups
        if self.folds is None:
            return np.ones((1, len(groups)), bool)
        return self.folds[groups] != np.arange(self.folds[groups].max() + 1)[:, None]

    def lineage(self) -> np.ndarray:
        """(training tasks, outer levels): a number for each of a task's outer groups."""
        return lineage([self.paths[group] if self.paths else () for group in self.parts["train"].groups])

    def families(self) -> np.ndarray | None:
        """For each training task, the number of the outer group that it is held out with, if any."""
        paths = [self.paths[group] for group in self.parts["train"].groups] if self.paths else [()]
        depth = family_depth(paths)
        return lineage(paths)[:, depth - 1] if depth < len(paths[0]) else None

    def identity(self) -> list[np.ndarray]:
        """The arrays that a work directory's fingerprint is made from."""
        train = self.parts["train"]
        if self.folds is None:
            return list(train[:5])
        fold_starts = np.searchsorted(self.folds[train.groups], range(len(self.trains()) + 1))
        return [*train[:5], fold_starts.astype(np.int32)]

    def measurable(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest prediction that labels can confirm.

        A target's labels end where they do because of its bounds, if it has any on that side.
        """
        if not self.schema.bounded:
            return np.array(-np.inf), np.array(np.inf)
        train = self.parts["train"]
        labels, relations = self.schema.labels.of(train.y), self.schema.layout.relation(train.x)
        return (
            np.where((relations < 0).any(0), labels.min(0), -np.inf),
            np.where((relations > 0).any(0), labels.max(0), np.inf),
        )
