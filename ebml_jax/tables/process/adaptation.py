"""Eq. 11 in closed form: a prior under which a task may have any level, units, slopes and noise."""

import numpy as np

from ebml_jax.numerics.arrays import Array, masked_mean, namespace
from ebml_jax.tables.process.kernel import LEAST_NOISE, Rows
from ebml_jax.tables.process.prior import Mixture

NOISES = np.array([0.1, 1.0, 10.0, 100.0])
"""Multiples of the noise's variance."""
UNITS = np.array([1.0, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0])
"""For each centre, its multiple of the shared mean."""
SCALES = np.array([1.0, 1.0, *10.0 ** np.array([-8, -6, -4, -2, -1, 0, 1, 2, 4, 7])])
"""For each centre, the factor on the covariance."""
WEIGHTS = np.array([10.0, 2.0, *[1.0] * 10]) / 22
FIRMNESS = 2.0


def relaxed(rows: Rows, dense: Array) -> Rows:
    """The kernel gains a wide intercept, a multiple of the shared mean, and a slope for each input."""
    xp = namespace(rows.mean)
    slopes = (
        xp.broadcast_to(dense, (*rows.mean.shape[:-1], dense.shape[-1]))
        * 0.7
        / max(dense.shape[-1], 1) ** 0.5
    )
    added = xp.concatenate([xp.ones_like(rows.mean), rows.mean, slopes], -1)
    noise = rows.noise + LEAST_NOISE / float(NOISES[0]) * (1 + (added**2).sum(-1, keepdims=True))
    return rows._replace(linear=xp.concatenate([rows.linear, added], -1), noise=noise)


def relaxed_mixture(scalable: Array, dtype: np.dtype) -> Mixture:
    """`scalable` says of each z whether it may be in other units."""
    xp, free = namespace(scalable), scalable[..., None, None]
    scales = xp.where(free, np.tile(SCALES, (len(NOISES), 1)), 1.0)
    mixture = Mixture(
        noises=xp.where(free[..., 0], NOISES, 1.0),
        log_weights=np.log(WEIGHTS / len(NOISES)) + 0 * scales,
        scales=scales,
        firmness=xp.where(scalable, FIRMNESS, 1e3),
    )
    return Mixture(*(field.astype(dtype) for field in mixture))


def relaxed_centres(rows: Rows, values: Array, mask: Array, scalable: Array) -> tuple[Array, Array]:
    """Each centre's multiple of the shared mean, and the level that puts it through the task's labels."""
    units = UNITS.astype(values.dtype)
    level = masked_mean(values[..., None] - rows.mean * units, mask[..., None], -2)[..., None, :]
    return units, level * scalable[..., None, None, None]
