"""Joint draws of the labels of a task's queries."""

import numpy as np

from ebml_jax.numerics.arrays import whitening
from ebml_jax.tables.process.systems import Signal

DRAWING_ANCHORS = 256
"""The correlations are exact for up to so many rows, labelled or not."""


def standard_draws(signal: Signal, blur: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """(..., queries, count): draws of z from its posterior, less their mean and over their std.

    The `signal` has the labelled rows, one for each `blur`, and then the queries.
    """
    labelled, (_, _, features) = blur.shape[-1], signal.low_rank
    independent = signal.rows.noise[..., 0] + (signal.rows.variance - (features**2).sum(-1)).clip(0)
    scaled = features[..., :labelled, :] / np.sqrt(independent[..., :labelled] + blur)[..., None]
    loadings = features[..., labelled:, :] @ whitening(scaled.mT @ scaled + np.eye(signal.most)).mT
    own = independent[..., labelled:, None]
    draws = loadings @ random.standard_normal((*loadings.shape[:-2], signal.most, count))
    draws += np.sqrt(own) * random.standard_normal(draws.shape)
    return draws / np.sqrt((loadings**2).sum(-1, keepdims=True) + own)
