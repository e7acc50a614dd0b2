"""Fits the mixture over a task's scales of signal and of noise, by expectation maximisation."""

import numpy as np

from ebml_jax.numerics.arrays import joined, softmax
from ebml_jax.tables.process.posterior import Posterior, log_evidence
from ebml_jax.tables.process.prior import RIGID, Mixture, Prior
from ebml_jax.tables.process.training import Observed, RowPlaces, Training

NOISES = np.array([0.3, 1.2, 5.0])
FREEDOMS = np.array([0.3, 1.2, 12.0])
"""Of a calm task, a usual one and a wild one."""
FIRMNESS = 8.0
STEPS = 20


def one_kind() -> Mixture:
    """A plain Gaussian process, in the shape of any other mixture."""
    ones = np.ones((len(NOISES), 1))
    return Mixture(ones[:, 0], ones[:, 0], np.log(ones / len(NOISES)), ones, np.array(RIGID))


def fit_mixture(training: Training, prior: Prior, tasks: RowPlaces) -> Mixture:
    """Each kind begins with one imagined task, so that none dies out."""
    usual = (NOISES * FREEDOMS)[:, None] ** -0.35
    mixture = one_kind()._replace(noises=NOISES, freedoms=FREEDOMS, scales=usual, firmness=np.array(FIRMNESS))

    def statistics(observed: Observed) -> tuple[np.ndarray, ...]:
        _, signal, evidence = observed
        posterior = Posterior(signal, evidence, mixture, signal.rows.mean)
        return (
            posterior.misfit[..., 0, 0],
            posterior.log_determinant[..., 0, 0],
            posterior.count[None, :, 0, 0],
        )

    parts = [statistics(training.observe(prior, batch)) for batch in training.batches(tasks)]
    misfit, log_determinant, count = joined(parts, axis=1)
    log_weights, scales = mixture.log_weights, usual
    for _ in range(STEPS):
        shares = softmax(log_weights + log_evidence(misfit, log_determinant, count, scales, FIRMNESS), axis=0)
        totals = shares.sum(1, keepdims=True) + 1
        precisions = (FIRMNESS + 2 + count) / (FIRMNESS * scales + misfit) * FIRMNESS / (FIRMNESS + 2)
        scales = totals / ((shares * precisions).sum(1, keepdims=True) + 1 / usual)
        log_weights = np.log(totals / totals.sum())
    return mixture._replace(log_weights=log_weights, scales=scales)
