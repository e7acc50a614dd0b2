"""Fits the correction to the process's errors on simulated few-shot tasks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebml_jax.columns.targets import Transformed
from ebml_jax.numerics.arrays import joined, taken
from ebml_jax.numerics.truncation import truncated
from ebml_jax.tables.process import descent
from ebml_jax.tables.process.correction import Belief, Predicted, record_of
from ebml_jax.tables.process.network import Network
from ebml_jax.tables.process.posterior import Posterior
from ebml_jax.tables.process.prior import Prior
from ebml_jax.tables.process.training import RowPlaces, Training, padded

FEWEST_EPISODES, MOST_EPISODES = 600, 6_000
ROWS_PER_EPISODE = 16
"""Between those, a table has an episode for so many of its rows."""
QUERIES = 12
MOST_SHOTS = 16
FOLDS = 5
AT_ONCE = 256
"""Episodes."""
PENALTIES = 10.0 ** np.arange(1, -6.1, -0.5)
"""Of the ridge, as shares of the trace of the Gram matrix."""


class Mistakes(NamedTuple):
    """Of some queries. The correction c of each should make (errors − gains · c)² small."""

    predicted: Predicted
    gains: np.ndarray
    errors: np.ndarray


def with_correction(
    training: Training, prior: Prior, tasks: RowPlaces, ordered: bool, generator: np.random.Generator
) -> Prior:
    """If the tasks are `ordered`, their earliest rows are the labelled ones, as in a forecast."""
    count = np.clip(sum(map(len, tasks)) // ROWS_PER_EPISODE, FEWEST_EPISODES, MOST_EPISODES)
    owners = np.arange(count) % len(tasks)
    tasks = [np.sort(rows) if ordered else rows for rows in tasks[:count]]
    families = _families(training.lineage[[rows[0] for rows in tasks]])[owners]

    def mistakes(own: np.ndarray) -> Iterator[Mistakes]:
        for start in range(0, len(own), AT_ONCE):
            episodes = [_episode(tasks[owner], ordered, generator) for owner in own[start : start + AT_ONCE]]
            yield _mistakes(training, prior, *map(list, zip(*episodes, strict=True)))

    if prior.network.last.size:

        def arrays(own: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            return joined([(each.predicted.inputs(prior.network), *each[1:]) for each in mistakes(own)])

        checks = families % (2 * FOLDS) == 0
        network = descent.trained(prior.network, *arrays(owners[~checks]), generator)
        return prior._replace(network=_checked(network, *arrays(owners[checks])))
    grams = [
        sum(map(_gram, mistakes(owners[families % FOLDS == fold]))) for fold in np.unique(families % FOLDS)
    ]
    weights = _ridge(np.array(grams)).reshape(prior.correction.weights.shape)
    return prior._replace(correction=prior.correction._replace(weights=weights))


def _families(lineage: np.ndarray) -> np.ndarray:
    """Numbers for tasks that must be held out together: those of the outermost groups that fill the folds."""
    levels = (np.unique(groups, return_inverse=True)[1] for groups in lineage.T)
    return next((numbers for numbers in levels if numbers.max() >= FOLDS - 1), np.arange(len(lineage)))


def _episode(
    rows: np.ndarray, ordered: bool, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A support set, whose size is about log-uniform and may be zero, and its queries."""
    shots = int(0.8 * (min(len(rows), MOST_SHOTS + 1) / 0.8) ** generator.random())
    if not ordered:
        rows = rows[generator.choice(len(rows), min(shots + QUERIES, len(rows)), replace=False)]
        return rows[:shots], rows[shots:]
    later = len(rows) - shots
    return rows[:shots], rows[shots + generator.choice(later, min(QUERIES, later), replace=False)]


def _mistakes(training: Training, prior: Prior, supports: RowPlaces, queries: RowPlaces) -> Mistakes:
    _, signal, evidence = training.observe(prior, training.batch(supports, max(1, *map(len, supports))))
    places, mask = padded(queries, QUERIES)
    rows = prior.rows(training.layout, training.x[places].astype(float) * mask[..., None])
    belief = Posterior(signal, evidence, prior.mixture, signal.rows.mean).at(rows, rows.mean)
    predicted = taken(prior.correction.tempered(rows, belief, record_of(evidence.deviations(signal))), mask)
    errors, slopes = _errors(training, places[mask], predicted.belief)

    # Each episode counts the same, and so does each size of support set, however small its errors.
    episodes = mask.nonzero()[0]
    shots = signal.mask.sum(-1)[episodes]
    usual = np.bincount(shots, predicted.belief.variance)[shots] / np.bincount(shots)[shots]
    # Errors of large labels count for more, but not by their square, or one task could decide alone.
    weights = np.sqrt(slopes / usual / mask.sum(-1)[episodes])
    return Mistakes(predicted, predicted.std * weights, errors * weights)


def _errors(training: Training, places: np.ndarray, belief: Belief) -> tuple[np.ndarray, np.ndarray]:
    """The error in the label's own units, linearised as one of z, and the slope of that line."""
    target, std, step = training.target, np.sqrt(belief.variance), 1e-4
    expected = target.expected(belief.mean, std)
    slopes = (target.expected(belief.mean + step, std) - expected) / step
    usable, y = slopes > 1e-9, training.y[places]
    labels = target.predictable(y) if isinstance(target, Transformed) else y
    if training.layout.relations:
        # Without its bounds a table would seem to have a ceiling, so each counts as what it makes expected.
        _, mean, variance = truncated(belief.mean, std, training.lower[places], training.upper[places])
        is_bound = training.layout.relation(training.x[places]).any(-1)
        labels = np.where(is_bound, target.expected(mean, np.sqrt(variance + 1e-12)), labels)
    return (labels - expected) / np.where(usable, slopes, 1), slopes * usable


def _checked(network: Network, inputs: np.ndarray, gains: np.ndarray, errors: np.ndarray) -> Network:
    """Shrunk as far as is best for tasks that it was not trained on."""
    corrections = gains * network.of(inputs)[:, 0]
    share = corrections @ errors / (corrections @ corrections + 1e-300)
    return network._replace(last=network.last * np.clip(share, 0, 1))


def _gram(mistakes: Mistakes) -> np.ndarray:
    predicted, gains, errors = mistakes
    design = predicted.places()[:, :, None] * (predicted.states() * gains[:, None])[:, None, :]
    columns = np.column_stack([design.reshape(len(gains), -1), errors])
    return columns.T @ columns


def _ridge(grams: np.ndarray) -> np.ndarray:
    """The penalty is chosen by cross-validation over the folds' Gram matrices of [features, errors]."""
    total = grams.sum(0)
    penalties = PENALTIES * np.trace(total[:-1, :-1]) + 1e-300

    def solutions(gram: np.ndarray) -> np.ndarray:
        values, vectors = np.linalg.eigh(gram[:-1, :-1])
        return vectors @ ((gram[-1, :-1] @ vectors)[:, None] / (values.clip(0)[:, None] + penalties))

    def gain(gram: np.ndarray) -> np.ndarray:
        weights = solutions(total - gram)
        return 2 * gram[-1, :-1] @ weights - (gram[:-1, :-1] @ weights * weights).sum(0)

    gains = np.array([gain(gram) for gram in grams])
    # A gain that comes from one fold alone is not trusted.
    trusted = gains.sum(0) * (gains.sum(0) > gains.max(0).clip(0))
    return solutions(total)[:, trusted.argmax()] * (trusted.max() > 0)
