"""Fits the correction: a ridge regression on the errors of simulated few-shot tasks."""

import numpy as np

from ebml_jax.numerics.arrays import joined
from ebml_jax.tables.process.correction import Belief, Correction, factors
from ebml_jax.tables.process.posterior import Posterior
from ebml_jax.tables.process.prior import Prior
from ebml_jax.tables.process.training import RowPlaces, Training, padded

EPISODES = 800
QUERIES = 8
MOST_SHOTS = 16
FOLDS = 5
PENALTIES = 10.0 ** np.arange(1, -4.1, -0.5)
"""Of the ridge, as shares of the trace of the Gram matrix."""
H = dict(power=1.0, se=0.5, shrink=1.0, wp=0.0)


def fit_correction(
    training: Training, prior: Prior, tasks: RowPlaces, ordered: bool, generator: np.random.Generator
) -> Correction:
    """If the tasks are `ordered`, their earliest rows are the labelled ones, as in a forecast."""
    owners = np.arange(EPISODES) % len(tasks)
    episodes = [_episode(tasks[owner], ordered, generator) for owner in owners]
    grams = []
    for fold in range(min(FOLDS, len(tasks))):
        chosen = [episodes[place] for place in np.flatnonzero(owners % FOLDS == fold)]
        columns = _regression(training, prior, *map(list, zip(*chosen, strict=True)))
        grams.append(columns.T @ columns)
    return Correction(_ridge(np.array(grams)).reshape(prior.correction.weights.shape))


def _episode(
    rows: np.ndarray, ordered: bool, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A support set, whose size is about log-uniform and may be zero, and its queries."""
    shots = int(0.7 * (min(len(rows), MOST_SHOTS + 1) / 0.7) ** generator.random())
    if not ordered:
        rows = rows[generator.choice(len(rows), min(shots + QUERIES, len(rows)), replace=False)]
        return rows[:shots], rows[shots:]
    rows, later = np.sort(rows), len(rows) - shots
    return rows[:shots], rows[shots + generator.choice(later, min(QUERIES, later), replace=False)]


def _regression(training: Training, prior: Prior, supports: RowPlaces, queries: RowPlaces) -> np.ndarray:
    """For each query, the weighted features and then the weighted error."""
    _, signal, evidence = training.observe(prior, training.batch(supports, max(1, *map(len, supports))))
    places, mask = padded(queries, QUERIES)
    x = training.x[places].astype(float) * mask[..., None]
    rows = prior.rows(training.layout, x)
    belief = Posterior(signal, evidence, prior.mixture, signal.rows.mean).at(rows, rows.mean)
    where, states = (factor[mask] for factor in factors(training.layout, rows, belief))
    design = (where[:, :, None] * states[:, None, :]).reshape(len(where), -1)
    errors, slopes = _errors(training, places[mask], Belief(*(field[mask] for field in belief)))
    # Each episode counts the same, as each task does in a mean of errors.
    weights = (
        slopes ** H["power"] / np.sqrt(mask.sum(-1).repeat(mask.sum(-1))) / belief.variance[mask] ** H["wp"]
    )
    return joined([design, errors[:, None]], axis=-1) * weights[:, None]


def _errors(training: Training, places: np.ndarray, belief: Belief) -> tuple[np.ndarray, np.ndarray]:
    """The error in the label's own units, linearised as one of z, and the slope of that line."""
    target, std, step = training.target, np.sqrt(belief.variance), 1e-4
    expected = target.expected(belief.mean, std)
    slopes = (target.expected(belief.mean + step, std) - expected) / step
    # A bound says too little of its error.
    usable = (slopes > 1e-9) & ~training.layout.relation(training.x[places]).any(-1)
    errors = (target.label(training.y[places]) - expected) / np.where(usable, slopes, 1)
    return errors, slopes * usable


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
    sure = gains.mean(0) - H["se"] * gains.std(0)
    return solutions(total)[:, sure.argmax()] * (sure.max() > 0) * H["shrink"]
