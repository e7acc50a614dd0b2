"""The covariance of a task's own function f, and the variance of its noise.

    k(x, x') = g(x)·g(x') + a(x) a(x') exp(−|u − u'|² / 2) + b(x) b(x') exp(−|v − v'|) + Σ c² [same level]

g holds an intercept, slopes, a multiple of the shared mean, and a few learned shapes. u and v are the inputs
and the shared mean, each over a length of its own. The shapes, log a, log b and the log of the noise are
linear in the features.
"""

from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, namespace
from ebml_jax.tables.process.basis import Features, line_blocks

SHAPES = 4
LEAST_NOISE = 1e-5
"""As a share of the variance of f. Single precision needs it."""
ROUNDING = 1e-3
"""The rough term is smooth below this distance, so that it has a gradient at zero."""


class Rows(NamedTuple):
    """What the prior says of some rows. The last axis of each field is its own, and the rows come before."""

    features: Array
    """The broad ones."""
    mean: Array
    noise: Array
    """The variance of ε."""
    linear: Array
    """g."""
    smooth: Array
    """u."""
    rough: Array
    """v."""
    stds: Array
    """a, b, and c for each category with codes."""
    levels: Array
    freedom: Array
    """A factor on all terms but the first. It is the same for a task's rows, and depends on its kind."""

    @property
    def variance(self) -> Array:
        """k(x, x)."""
        xp = namespace(self.linear)
        free = self.freedom[..., 0] * xp.einsum("...i,...i", self.stds, self.stds)
        return xp.einsum("...i,...i", self.linear, self.linear) + free


class Kernel(NamedTuple):
    """Each field may have leading axes."""

    shapes: Array
    """(broad features + 1, shapes). The last feature is the shared mean."""
    modulations: Array
    """(broad features + 1, 3): how log a, log b and the log of the noise's std vary."""
    log_stds: Array
    """(3 + categories with codes,): the usual log of the noise's std, of a, of b, and each log c."""
    log_slopes: Array
    """(blocks + 1,): the log std of the intercept, of each input's slopes, and of the mean's multiple."""
    log_rates: Array
    """(2, blocks): for u and v, the log of one over the length of each input, and of the mean."""

    def rows(self, layout: Layout, features: Features, mean: Array) -> Rows:
        """`mean` is the shared one, (rows, 1)."""
        xp = namespace(self.shapes, mean)
        members = line_blocks(layout)
        lines = xp.concatenate([features.broad[..., : len(members)], mean], -1)
        members = np.append(members, members.max() + 1)
        inputs = xp.concatenate([features.broad, mean], -1)
        # A limit keeps the variances sane far from the inputs of training.
        changes = 3 * xp.tanh(inputs @ self.modulations / 3)
        stds = xp.exp(self.log_stds[..., None, :3] + changes)
        of_levels = xp.exp(self.log_stds[..., None, 3:]) * (features.levels >= 0)
        slopes = lines * xp.exp(self.log_slopes[..., None, members])
        rates = xp.exp(self.log_rates[..., members[1:] - 1])
        rows = Rows(
            features=features.broad,
            mean=mean,
            noise=stds[..., :1] ** 2 * xp.exp(-features.log_weights),
            linear=xp.concatenate([inputs @ self.shapes, slopes], -1),
            smooth=lines[..., 1:] * rates[..., :1, :],
            rough=lines[..., 1:] * rates[..., 1:, :],
            stds=xp.concatenate([stds[..., 1:], of_levels.astype(stds.dtype)], -1),
            levels=xp.broadcast_to(features.levels, of_levels.shape),
            freedom=xp.ones_like(stds[..., :1]),
        )
        return rows._replace(noise=rows.noise + LEAST_NOISE * (rows.variance[..., None] + 1e-2))


def covariance(first: Rows, second: Rows) -> Array:
    """k of each pair of rows. NumPy works in place, since new arrays of this size cost more than the sums."""
    xp = namespace(first.linear, second.linear)

    def term(number: int, correlation: Array) -> Array:
        correlation *= first.stds[..., :, None, number]
        correlation *= second.stds[..., None, :, number]
        return correlation

    distances = xp.sqrt(_squared_distances(first.rough, second.rough) + ROUNDING**2)
    free = term(0, xp.exp(-0.5 * _squared_distances(first.smooth, second.smooth)))
    free += term(1, xp.exp(ROUNDING - distances))
    for category in range(first.levels.shape[-1]):
        same = first.levels[..., :, None, category] == second.levels[..., None, :, category]
        free += term(2 + category, same.astype(free.dtype))
    total = free * first.freedom[..., :1, :]
    total += first.linear @ second.linear.mT
    return total


def _squared_distances(first: Array, second: Array) -> Array:
    xp = namespace(first, second)
    if first.dtype == np.float32:  # The faster form below would cancel too many of its digits.
        return ((first[..., :, None, :] - second[..., None, :, :]) ** 2).sum(-1)
    norms = [xp.einsum("...i,...i", points, points) for points in (first, second)]
    distances = first @ (-2 * second).mT
    distances += norms[0][..., :, None]
    distances += norms[1][..., None, :]
    return abs(distances)
