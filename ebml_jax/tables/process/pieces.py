"""Small sets of rows in batches of one shape, on which the kernel is fitted."""

import math
from typing import NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import Array
from ebml_jax.tables.process.basis import Features
from ebml_jax.tables.process.effects import Effects, Terms
from ebml_jax.tables.process.prior import Prior
from ebml_jax.tables.process.training import RowPlaces, Training

SIZES = (4, 8, 12, 16, 24)
BATCH_ROWS = 512
"""In each call of the compiled objective."""
MOST_ROWS = 5_000
MOST_OF_A_TASK = 4
"""Pieces."""


class Pieces(NamedTuple):
    features: Features
    mean: Array
    scatter: Array
    """(pieces, rows, rows): the expected outer product of the labels' deviations from the shared mean."""
    blur: Array
    mask: Array
    weights: Array


def piece_size(lengths: np.ndarray) -> int:
    """One of few sizes, so that tables that are alike share a compiled program."""
    return next(size for size in SIZES if size >= min(np.quantile(lengths, 0.75), SIZES[-1]))


def cut(
    training: Training, prior: Prior, terms: Terms, effects: Effects, tasks: RowPlaces, size: int
) -> list[Pieces]:
    """Each task's rows are in a random order, so its pieces span all of it."""
    most = min(max(MOST_ROWS // size // len(tasks), 1), MOST_OF_A_TASK)
    sets, weights = [], []
    for rows in tasks[: MOST_ROWS // size]:
        count = min(max(math.ceil(len(rows) / size - 0.25), 1), most)
        sets += np.array_split(rows[: count * size], count)
        # Pieces of one task repeat what they say of its level, so each counts for less than a task.
        weights += [count**-0.5] * count
    count = BATCH_ROWS // size
    sets += [sets[0][:0]] * (-len(sets) % count)
    weights += [0.0] * (-len(weights) % count)

    def batch(part: slice) -> Pieces:
        observed = training.observe(prior, training.batch(sets[part], size))
        features, signal, evidence = observed
        real = signal.mask[..., None]
        of_effects = (terms.design(features) @ effects.root.T).reshape(count, size, -1) * real
        of_levels = prior.shared.doubt(training.layout, features).reshape(count, size, 1) * real
        scatter = observed.deviations * observed.deviations.mT + of_effects @ of_effects.mT
        return Pieces(
            features._replace(narrow=None),
            signal.rows.mean.reshape(-1, 1),
            scatter + of_levels * np.eye(size),
            evidence.blur,
            signal.mask,
            np.array(weights[part]),
        )

    return [batch(slice(start, start + count)) for start in range(0, len(sets), count)]
