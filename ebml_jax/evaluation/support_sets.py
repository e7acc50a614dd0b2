"""Support sets from a table's tasks, real or corrupted, and what the learner makes of them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ebml_jax.data.rows import RowTasks
from ebml_jax.data.schema import unpack_bits
from ebml_jax.energy.tasks.corruptions import Corruptions
from ebml_jax.energy.tasks.statistics import Profile, Statistics
from ebml_jax.evaluation.calibrating import QUERIES, padded_width
from ebml_jax.inference.calibration import Survey
from ebml_jax.inference.evidence import Reading, Usual
from ebml_jax.inference.far_off import input_span
from ebml_jax.task import Points, PyTree, Task

if TYPE_CHECKING:
    import pandas as pd

SAMPLED_ROWS = 30_000
NUMBERS_AT_ONCE = 20_000_000


class Sets(NamedTuple):
    """Support sets of one size, in the units of `Schema.decode`."""

    values: np.ndarray
    relations: np.ndarray
    groups: Any
    faulty: np.ndarray
    """(sets, columns): which were corrupted."""


class Measured(NamedTuple):
    readings: Reading
    group: np.ndarray
    faulty: Any


@dataclasses.dataclass(frozen=True)
class SupportSets:
    """And all that the alarm takes from the training rows themselves."""

    statistics: Statistics
    train: RowTasks

    @functools.cached_property
    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """An even sample of the training rows, and their tasks."""
        rows = np.arange(0, len(self.train.x), -(-len(self.train.x) // SAMPLED_ROWS))
        return rows, np.searchsorted(self.train.starts, rows, side="right") - 1

    @functools.cached_property
    def frame(self) -> "pd.DataFrame":
        """That sample in the data's own units, indexed by task."""
        import pandas as pd

        rows, tasks = self.sample
        return pd.DataFrame(self.statistics.schema.decode(self.train.x[rows], self.train.y[rows]), tasks)

    @functools.cached_property
    def spread_within_tasks(self) -> np.ndarray:
        return self.frame.groupby(level=0).std().median().fillna(0).to_numpy()

    @functools.cached_property
    def corruptions(self) -> Corruptions:
        overall = self.frame.std().fillna(0).replace(0, 1).to_numpy()
        spreads = np.stack([self.spread_within_tasks.clip(overall / 5), overall])
        return Corruptions(self.statistics.schema, self.frame.to_numpy(), spreads)

    @functools.cached_property
    def profile(self) -> Profile:
        rows, tasks = self.sample
        return self.statistics.profile(self.train.x[rows], self.train.y[rows], tasks)

    def usual(self) -> Usual:
        widths, values = self.statistics.schema.raw_widths, self.frame.to_numpy()
        blank = np.isnan(values) | ((self.corruptions.levels > 0) & (values < 0))
        low, high = self.frame.groupby(level=0).mean().quantile([0.02, 0.98]).to_numpy()
        facts = np.array([low, high, self.spread_within_tasks, blank.mean(0)], np.float32)
        return Usual(*facts[:, np.cumsum(widths) - widths])

    def span(self) -> np.ndarray:
        """Of the training rows' inputs. Any bit of a fingerprint may be set."""
        bits, x = self.statistics.schema.bits, np.asarray(self.train.x)
        span = input_span(x[:, : x.shape[1] - bits // 8])
        return np.hstack([span, np.tile([[0], [1]], bits)], dtype=np.float32)

    def draw(self, random: np.random.Generator, source: RowTasks, size: int, count: int) -> Sets:
        """From the tasks that have so many rows, or if none has, from the longest with some rows twice."""
        chosen = random.choice(np.flatnonzero(source.lengths >= min(size, source.lengths.max())), count)
        lengths, places = np.asarray(source.lengths[chosen, None]), np.arange(size)
        if source.ordered:  # A long support set is judged in stretches, so later ones must be familiar too.
            places = places + random.integers(np.maximum(lengths - size, 0) + 1) * (source is self.train)
        else:  # Each task's rows are stored shuffled, so any stretch is a random sample.
            stretch = random.random((count, 4 * size)) + (np.arange(4 * size) >= lengths)
            places = stretch.argsort()[:, :size] + random.integers(lengths)
        rows, schema = source.starts[chosen, None] + places % lengths, self.statistics.schema
        x, y = np.asarray(source.x[rows]), np.asarray(source.y[rows])
        faulty = np.zeros((count, len(schema.columns)), bool)
        return Sets(schema.decode(x, y), schema.layout.relation(x), np.asarray(source.groups[chosen]), faulty)

    def corrupted(
        self, random: np.random.Generator, sets: Sets, kind: str, chances: np.ndarray | None = None
    ) -> Sets:
        values, faulty = self.corruptions(random, sets.values, kind, chances)
        return sets._replace(values=values, faulty=faulty)

    def encoded(self, sets: Sets, most: int) -> Iterator[Task]:
        """In batches, shaped like calibration tasks of up to `most` rows, so that nothing is compiled."""
        schema, (count, size, _) = self.statistics.schema, sets.values.shape
        width = padded_width(size, most)
        batch = max(NUMBERS_AT_ONCE // (width * (self.train.x.shape[-1] + schema.bits)), 1)
        for start in range(0, count, batch):
            values, relations, groups, _ = (part[start : start + batch] for part in sets)
            x, y = np.split(values, [schema.raw_width], axis=-1)
            x, y = unpack_bits(schema.encode_inputs(x, relations), schema.bits), schema.encode_targets(y)
            points: Any = Points._make((x, y, np.ones(y.shape[:2], bool)))
            support, query = (points.take((slice(None), np.arange(n) % size)) for n in (width, QUERIES))
            support = support._replace(mask=support.mask & (np.arange(width) < size))
            yield Task._make((support, query, 0 * groups, groups, None))

    def measured(self, survey: Callable[[Task], Survey], sets: Sets, most: int) -> Measured:
        surveys = joined([survey(tasks) for tasks in self.encoded(sets, most)])
        count, size, _ = sets.values.shape
        sizes, labelled = np.full(count, size, np.int32), np.ones(count, bool)
        readings = Reading(surveys.statistics, surveys.scores, sizes, labelled)
        return Measured(readings, sets.groups, sets.faulty)


def joined(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)
