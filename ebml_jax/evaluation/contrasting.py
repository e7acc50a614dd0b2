"""Draws real and corrupted support sets from a table's tasks, and trains the task energy on them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ebml_jax.data import Splits
from ebml_jax.data.rows import RowTasks
from ebml_jax.data.schema import unpack_bits
from ebml_jax.energy.tasks import contrast
from ebml_jax.energy.tasks.corruptions import KINDS, OFTEN, Corruptions
from ebml_jax.energy.tasks.statistics import Statistics
from ebml_jax.evaluation.calibrating import NARROW, QUERIES, padded_width
from ebml_jax.inference.calibration import Survey
from ebml_jax.inference.evidence import Reading, TaskAlarm, Usual, fit_scales, network_inputs, surprises
from ebml_jax.inference.far_off import input_span
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Points, PyTree, Task

SIZES = np.array([1, 2, 3, 4, 6, 10, 16, 32, 64, 128, 256, 512])
SETS = 6
"""Times the number of tasks to the power 1.5. More sets of a few tasks would teach nothing new."""
FEWEST_SETS, MOST_SETS = 2_000, 90_000
MOST_NUMBERS = 400_000_000
"""In all the sets together, which bounds the cost of wide tables and of molecules."""
REAL_SHARE = 0.35
UNLABELLED_SHARE = 0.15
FEWEST_STEPS, EPOCHS = 400, 8
NOISE_ROWS = 2_049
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
class Contrast:
    """All of it depends on the seed alone, so every process makes the same."""

    statistics: Statistics
    splits: Splits
    seed: int

    @property
    def train(self) -> RowTasks:
        return self.splits.train  # type: ignore[return-value]

    @functools.cached_property
    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """An even sample of the training rows, and their tasks."""
        rows = np.arange(0, len(self.train.x), -(-len(self.train.x) // SAMPLED_ROWS))
        return rows, np.searchsorted(self.train.starts, rows, side="right") - 1

    @functools.cached_property
    def described(self) -> tuple[Corruptions, Usual]:
        import pandas as pd

        (rows, tasks), schema = self.sample, self.statistics.schema
        values = schema.decode(self.train.x[rows], self.train.y[rows])
        frame = pd.DataFrame(values)
        within, overall = frame.groupby(tasks).std().median().fillna(0), frame.std().fillna(0)
        overall = overall.where(overall > 0, 1)
        corruptions = Corruptions(schema, values, np.stack([within.clip(overall / 5), overall]))
        blank = np.isnan(values) | ((corruptions.levels > 0) & (values < 0))
        facts = *frame.groupby(tasks).mean().quantile([0.02, 0.98]).to_numpy(), within, blank.mean(0)
        first = np.cumsum(schema.raw_widths) - schema.raw_widths
        return corruptions, Usual(*(np.asarray(part, np.float32)[first] for part in facts))

    @functools.cached_property
    def blank_alarm(self) -> TaskAlarm:
        """With all that needs no learner."""
        rows, tasks = self.sample
        profile = self.statistics.profile(self.train.x[rows], self.train.y[rows], tasks)
        return TaskAlarm(profile, self.described[1], *[np.zeros(0)] * 2)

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
        values, faulty = self.described[0](random, sets.values, kind, chances)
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
            yield Task(support, query, 0 * groups, groups)

    def measured(self, survey: Callable[[Task], Survey], sets: Sets, most: int) -> Measured:
        surveys = joined([survey(tasks) for tasks in self.encoded(sets, most)])
        count, size, _ = sets.values.shape
        readings = Reading(
            surveys.statistics, surveys.scores, np.full(count, size, np.int32), np.ones(count, bool)
        )
        return Measured(readings, sets.groups, sets.faulty)

    def examples(self, survey: Callable[[Task], Survey], sizes: np.ndarray, most: int) -> Measured:
        """Large sets cost more and are easier, so there are fewer of them."""
        random, schema = np.random.default_rng(self.seed), self.statistics.schema
        kinds = [kind for kind in KINDS if self.described[0].chances(kind).any()]
        often = np.array([OFTEN[KINDS[kind]] for kind in kinds])
        affordable = MOST_NUMBERS // (
            NARROW * (self.train.x.shape[-1] + schema.bits + len(self.statistics.places[0]))
        )
        total = max(min(SETS * len(self.train.starts) ** 1.5, MOST_SETS, affordable), FEWEST_SETS)
        shares = np.where(sizes <= NARROW, np.minimum(sizes / 6, 1), 8 / sizes)
        parts = []
        for size, count in zip(sizes, total * shares / shares.sum(), strict=True):
            draw = functools.partial(self.draw, random, self.train, size)
            counts = random.multinomial((1 - REAL_SHARE) * count, often / often.sum())
            sets = [self.corrupted(random, draw(n + 1), kind) for kind, n in zip(kinds, counts, strict=True)]
            sets.append(draw(int(REAL_SHARE * count) + 1))
            parts.append(self.measured(survey, joined(sets), most))
        readings, groups, faulty = whole = joined(parts)
        # Without its labels a set costs nothing more. A fault in its target would then be none.
        some = np.flatnonzero(random.random(len(groups)) < UNLABELLED_SHARE)
        unlabelled = Measured(readings._replace(labelled=~readings.labelled), groups, faulty.copy())
        unlabelled.faulty[:, len(schema.inputs) :] = False
        return joined([whole, jax.tree.map(lambda part: part[some], unlabelled)])

    def fit(self, survey: Callable[[Task], Survey], sizes: np.ndarray, most: int) -> PyTree:
        """The task energy of each member, from the tasks that the member trained on."""
        (readings, groups, faulty), folds = self.examples(survey, sizes, most), self.splits.folds
        steps, random = (
            FEWEST_STEPS + EPOCHS * len(groups) // contrast.BATCH,
            np.random.default_rng(self.seed),
        )
        real = readings.labelled & ~faulty.any(-1)

        def member(own: np.ndarray) -> PyTree:
            of_size = (real & (readings.size == size) for size in sizes)
            vectors = (readings.statistics[each & own if (each & own).any() else each] for each in of_size)
            scales = np.stack(list(map(functools.partial(fit_scales, self.statistics), vectors, sizes)))
            batches = random.choice(np.flatnonzero(own), (steps, contrast.BATCH))
            pairs = random.choice(np.flatnonzero(own & real), (2, NOISE_ROWS))
            network = self._trained(sizes, scales, readings, faulty, batches, pairs)
            return {"sizes": sizes, "scales": scales, "network": network}

        if folds is None:
            return jax.device_get(member(np.ones(len(groups), bool)))
        members = [member(folds[groups] != fold) for fold in range(self.splits.members)]
        return jax.tree.map(lambda *each: np.stack(each), *members)

    @functools.cached_property
    def _trained(self) -> Callable[..., PyTree]:
        def trained(sizes: Array, scales: Array, readings: Reading, faulty: Array, *rows: Array) -> PyTree:
            (batches, pairs), (key, noise_key) = rows, jax.random.split(new_key(self.seed))
            surprise = jax.vmap(functools.partial(surprises, self.statistics, sizes, scales))(readings)
            inputs = jax.vmap(network_inputs)(surprise, readings)
            noise = contrast.draw_noise(noise_key, inputs[pairs], self.splits.size[0])
            noise = noise.at[:, surprise.shape[1] :].set(0)
            return contrast.train(key, contrast.Examples(inputs, faulty), batches, noise)

        return jax.jit(trained)


def knots(largest: int) -> np.ndarray:
    """The sizes that are drawn."""
    return np.append(SIZES[largest > 1.2 * SIZES], largest).astype(np.int32)


def joined(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)
