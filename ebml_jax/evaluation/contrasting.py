"""Trains the task energy of each member on real and corrupted support sets."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array

from ebml_jax.energy.tasks import contrast
from ebml_jax.energy.tasks.corruptions import KINDS, OFTEN
from ebml_jax.evaluation.calibrating import NARROW
from ebml_jax.evaluation.support_sets import Measured, SupportSets, joined
from ebml_jax.inference.calibration import Survey
from ebml_jax.inference.evidence import Reading, fit_scales, network_inputs, surprises
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import PyTree, Task

SIZES = np.array([1, 2, 3, 4, 6, 10, 16, 32, 64, 128, 256, 512])
SETS = 6
"""Times the number of tasks to the power 1.5. More sets of a few tasks would teach nothing new."""
FEWEST_SETS, MOST_SETS = 2_000, 90_000
MOST_NUMBERS = 400_000_000
"""In all the sets together, which bounds the cost of wide tables and of molecules."""
REAL_SHARE = 0.35
FEWEST_REAL = 100
"""At each size, for the scales of the statistics."""
UNLABELLED_SHARE = 0.15
FEWEST_STEPS, EPOCHS = 400, 8
NOISE_ROWS = 2_049


@dataclasses.dataclass(frozen=True)
class Contrast:
    """All of it depends on the seed alone, so every process makes the same."""

    sets: SupportSets
    folds: np.ndarray | None
    seed: int

    def examples(self, survey: Callable[[Task], Survey], sizes: np.ndarray, most: int) -> Measured:
        """Large sets cost more and are easier, so there are fewer of them."""
        random, schema = np.random.default_rng(self.seed), self.sets.statistics.schema
        kinds = [kind for kind in KINDS if self.sets.corruptions.chances(kind).any()]
        often = np.array([OFTEN[KINDS[kind]] for kind in kinds])
        row_width = self.sets.train.x.shape[-1] + schema.bits + len(self.sets.statistics.places.names)
        affordable = MOST_NUMBERS // (NARROW * row_width)
        total = max(min(SETS * len(self.sets.train.starts) ** 1.5, MOST_SETS, affordable), FEWEST_SETS)
        shares = np.where(sizes <= NARROW, np.minimum(sizes / 6, 1), 8 / sizes)
        parts = []
        for size, count in zip(sizes, total * shares / shares.sum(), strict=True):
            draw = functools.partial(self.sets.draw, random, self.sets.train, size)
            counts = random.multinomial((1 - REAL_SHARE) * count, often / often.sum())
            sets = [
                self.sets.corrupted(random, draw(n + 1), kind) for kind, n in zip(kinds, counts, strict=True)
            ]
            sets.append(draw(max(int(REAL_SHARE * count) + 1, FEWEST_REAL)))
            parts.append(self.sets.measured(survey, joined(sets), most))
        readings, groups, faulty = whole = joined(parts)
        # Without its labels a set costs nothing more. A fault in its target would then be none.
        some = np.flatnonzero(random.random(len(groups)) < UNLABELLED_SHARE)
        unlabelled = Measured(readings._replace(labelled=~readings.labelled), groups, faulty.copy())
        unlabelled.faulty[:, len(schema.inputs) :] = False
        return joined([whole, jax.tree.map(lambda part: part[some], unlabelled)])

    def fit(self, survey: Callable[[Task], Survey], sizes: np.ndarray, most: int) -> PyTree:
        """The task energy of each member, from the tasks that the member trained on."""
        (readings, groups, faulty), folds = self.examples(survey, sizes, most), self.folds
        steps = FEWEST_STEPS + EPOCHS * len(groups) // contrast.BATCH
        random = np.random.default_rng(self.seed)
        real = readings.labelled & ~faulty.any(-1)

        def member(own: np.ndarray) -> PyTree:
            of_size = (real & (readings.size == size) for size in sizes)
            vectors = (readings.statistics[each & own if (each & own).any() else each] for each in of_size)
            scales = np.stack(list(map(functools.partial(fit_scales, self.sets.statistics), vectors, sizes)))
            batches = random.choice(np.flatnonzero(own), (steps, contrast.BATCH))
            pairs = random.choice(np.flatnonzero(own & real), (2, NOISE_ROWS))
            network = self._trained(sizes, scales, readings, faulty, batches, pairs)
            return {"sizes": sizes, "scales": scales, "network": network}

        if folds is None:
            return jax.device_get(member(np.ones(len(groups), bool)))
        members = [member(folds[groups] != fold) for fold in range(folds.max() + 1)]
        return jax.tree.map(lambda *each: np.stack(each), *members)

    @functools.cached_property
    def _trained(self) -> Callable[..., PyTree]:
        def trained(sizes: Array, scales: Array, readings: Reading, faulty: Array, *rows: Array) -> PyTree:
            (batches, pairs), (key, noise_key) = rows, jax.random.split(new_key(self.seed))
            surprise = jax.vmap(functools.partial(surprises, self.sets.statistics, sizes, scales))(readings)
            inputs = jax.vmap(network_inputs)(surprise, readings)
            noise = contrast.draw_noise(noise_key, inputs[pairs], len(self.sets.train.starts))
            noise = noise.at[:, surprise.shape[1] :].set(0)
            return contrast.train(key, contrast.Examples(inputs, faulty), batches, noise)

        return jax.jit(trained)


def knots(largest: int) -> np.ndarray:
    """The sizes that are drawn."""
    return np.append(SIZES[largest > 1.2 * SIZES], largest).astype(np.int32)
