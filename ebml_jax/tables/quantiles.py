"""Quantiles and draws of the labels, which agree with the calibrated intervals."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from ebml_jax.inference.calibration import LEVELS
from ebml_jax.inference.far_off import half_width
from ebml_jax.numerics.arrays import special
from ebml_jax.tables.answer import Solved, TableAnswer

SCORES = np.array([NormalDist().inv_cdf(0.5 + level / 2) for level in LEVELS])
"""The half widths of a standard normal's intervals."""


def quantiles_of(answer: TableAnswer, solved: Solved, shares: Sequence[float]) -> np.ndarray:
    """(shares, queries, targets) of one task, in the data's own units."""
    scores = np.reshape([NormalDist().inv_cdf(share) for share in shares], (-1, 1, 1))
    return labels_at(answer, solved, scores + 0 * solved.belief.mean)


def labels_at(answer: TableAnswer, solved: Solved, scores: np.ndarray) -> np.ndarray:
    """Carries standard normal `scores`, (..., queries, width), to the same quantiles of one task's labels."""
    labels, belief = answer.schema.labels, solved.belief
    if len(labels.classes) > 2:
        # The class with the largest log chance plus Gumbel noise is drawn with just that chance.
        noise = -np.log(-special().log_ndtr(scores))
        return np.eye(len(labels.classes))[(np.log(belief.samples.mean(0)) + noise).argmax(-1)]
    widths = answer.judge.calibration.by_size.at(np.asarray(solved.size)).widths
    multiples = abs(scores)
    # A whole number's calibrated widths are those that reach it, which say nothing of its quantiles.
    for z in np.flatnonzero(labels.scalable):
        beyond = (multiples[..., z] / SCORES[-1]).clip(1)
        multiples[..., z] = np.interp(multiples[..., z], SCORES, widths[:, z]) * beyond
    distances = half_width(multiples, belief.std if labels.classes else belief.wide_std, solved.ignorance)
    return answer.schema.decode_targets(labels.of(belief.mean + np.sign(scores) * distances))
