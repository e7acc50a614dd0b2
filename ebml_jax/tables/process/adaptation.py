"""Eq. 11 in closed form: a prior under which a task may have any level, units, slopes and noise."""

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, masked_mean, namespace
from ebml_jax.tables.process.kernel import LEAST_NOISE, Rows
from ebml_jax.tables.process.prior import RIGID, Mixture

NOISES = np.array([1.0, 0.1, 10.0, 300.0])
FREEDOMS = np.array([1.0, 1.0, 100.0, 10.0])
"""The covariances, as in `Mixture`: as usual, less noise, a curve of the task's own, and mostly noise."""
CENTRES = np.array(
    [(1, 1, 100), (-1, 1, 2), *((0, 10.0**power, 1) for power in (-8, -6, -4, -2, -1, 0, 1, 2, 4, 7))]
)
"""A multiple of the shared mean, a scale and a weight: as in training, upside down, or in other units."""
FIRMNESS = 2.0
SLOPES = 0.5
"""The std that a task's slopes gain, over all inputs together."""
LEAST_AMPLITUDE = 0.05
"""Of the smooth term, which training may have found no use for."""


def relaxed(layout: Layout, rows: Rows) -> Rows:
    """The kernel gains a wide intercept, a multiple of the shared mean, and a slope for each input."""
    xp, inputs = namespace(rows.mean), max(len(set(layout.columns)), 1)
    one, dense = rows.features[..., :1], rows.features[..., 1 : 1 + len(layout.columns)]
    added = xp.concatenate([one, rows.mean, SLOPES / inputs**0.5 * dense], -1)
    return rows._replace(
        linear=xp.concatenate([rows.linear, added], -1),
        stds=xp.concatenate([rows.stds[..., :1].clip(LEAST_AMPLITUDE), rows.stds[..., 1:]], -1),
        noise=rows.noise + LEAST_NOISE / NOISES.min().item() * (added**2).sum(-1, keepdims=True),
    )


def relaxed_mixture(scalable: Array, dtype: np.dtype) -> Mixture:
    """`scalable` says of each z whether it may be in other units."""
    xp, (_, scales, weights) = namespace(scalable), CENTRES.T
    # Each centre is put through the labels, so one with a tiny scale must pay for hitting their level.
    log_weights = np.log(weights / weights.sum() / len(NOISES))
    log_weights = xp.where(
        scalable[..., None, None], log_weights + np.log(scales.clip(max=1)) / 2, log_weights
    )
    scales = xp.where(scalable[..., None, None], np.tile(scales, (len(NOISES), 1)), 1.0)
    mixture = Mixture(
        noises=xp.where(scalable[..., None], NOISES, 1.0),
        freedoms=xp.where(scalable[..., None], FREEDOMS, 1.0),
        log_weights=xp.broadcast_to(log_weights, scales.shape),
        scales=scales,
        firmness=xp.where(scalable, FIRMNESS, RIGID),
    )
    return Mixture(*(field.astype(dtype) for field in mixture))


def relaxed_centres(rows: Rows, values: Array, mask: Array, scalable: Array) -> tuple[Array, Array]:
    """Each centre's multiple of the shared mean, and the level that puts it through the task's labels."""
    multiples = CENTRES[:, 0].astype(values.dtype)
    levels = masked_mean(values[..., None] - rows.mean * multiples, mask[..., None], -2)[..., None, :]
    # Without labels there is nothing to adapt to, and the task is taken to be as in training.
    multiples = namespace(mask).where(mask.any(-1)[..., None, None], multiples, 1)
    return multiples, levels * scalable[..., None, None, None]
