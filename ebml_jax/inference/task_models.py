"""What a task's own rows predict, for a task on which the learner cannot be trusted.

The task's Gaussian process is a Bayesian average over a few kernels and shares of noise, with a free constant
and the overall scale integrated out. Its member that is all noise is the task's mean.
"""

from typing import Any, NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, masked_mean, namespace, softmax, whitening

MOST_ROWS = 128
COMPARED_ROWS = 24
NOISE_SHARES = (0.02, 0.1, 0.4)
CONSTANT = 10.0
"""The variance of the constant, in units of the task's own."""
LEAST_SPREAD = 0.3
"""Inputs are standardised within the task, with this added to their spread."""
FURTHEST = 4.0
JITTER = 1e-6
"""A share of the kernel's trace, which bounds the condition number for single precision."""
LEAST_PRIOR_STD = 0.05
"""The scale starts from one made-up row with this deviation, or with that of a discrete label's interval."""


def input_relevance(layout: Layout, points: Any) -> np.ndarray:
    """For each dense input, how alike the targets are of a task's rows that are alike in it (Moran's I)."""
    x, y, real = (np.asarray(part)[:, :COMPARED_ROWS] for part in (layout.split(points.x)[0], *points[1:]))
    own: Any = {"axis": 1, "where": real[..., None], "keepdims": True}
    x, y = ((part - part.mean(**own)) / (part.std(**own) + 1e-3) for part in (x, y))
    pairs = real[:, None] & real[..., None] & ~np.eye(real.shape[1], dtype=bool)
    alike = y @ y.mT
    above_chance = pairs * (
        alike - (pairs * alike).sum((1, 2), keepdims=True) / pairs.sum((1, 2), keepdims=True).clip(1)
    )
    near = (pairs * np.exp(-2 * (each[:, None] - each[..., None]) ** 2) for each in np.moveaxis(x, -1, 0))
    return np.array([(each * above_chance).sum() / max(each.sum(), 1) for each in near], np.float32).clip(
        1e-3
    )


class TaskModels(NamedTuple):
    layout: Layout
    relevance: Array
    continuous: np.ndarray
    """For each target."""

    def moments(self, support: Any, x: Array, coarseness: Array = 1.0) -> tuple[Array, Array]:
        """Means and variances at x, (..., 2, queries, targets): by the task's mean, and by its process.

        `support` has x, y and a mask, of one task or of several. Its fingerprints are unpacked.
        `coarseness` is about the width of the intervals of z that a discrete target's labels stand for.
        """
        xp, rows = namespace(support.x, x), support.mask.shape[-1]
        kernels, own = self.kernels(support, xp.concatenate([support.x, x], -2))
        kinds = kernels.shape[-3]
        # Each kernel with each share of noise is one candidate, and the last candidate is all noise.
        noise = np.append(np.tile(NOISE_SHARES, kinds), 1)[:, None, None]
        which = np.append(np.arange(kinds).repeat(len(NOISE_SHARES)), 0)
        kernels = CONSTANT + (1 - noise) * kernels[..., which, :, :]
        own = CONSTANT + (1 - noise) * own[..., which, :, None]

        real = support.mask[..., None, :, None]
        among = xp.where(real & real.mT, kernels[..., :rows, :], 0)
        jitter = JITTER * xp.trace(among, axis1=-2, axis2=-1)[..., None, None]
        whitener = whitening(among + np.eye(rows) * xp.where(real, noise + jitter, 1)) * real
        level = masked_mean(support.y, support.mask[..., None], -2)[..., None, None, :]
        white = whitener @ xp.where(real, support.y[..., None, :, :] - level, 0)
        cross = (kernels[..., rows:, :] * real.mT) @ whitener.mT

        size = real.sum(-2, keepdims=True)
        prior_std = xp.where(self.continuous, LEAST_PRIOR_STD, xp.clip(coarseness, LEAST_PRIOR_STD, 1))
        scale = (prior_std**2 + (white**2).sum(-2, keepdims=True)) / size.clip(1)
        diagonal = xp.diagonal(whitener, axis1=-2, axis2=-1)[..., None]
        log_evidence = xp.log(xp.where(real, diagonal, 1)).sum(-2, keepdims=True) - size / 2 * xp.log(scale)
        means = level + cross @ white
        variances = ((own[..., rows:, :] - (cross**2).sum(-1, keepdims=True)).clip(0) + noise) * scale

        # The mean alone is as likely beforehand as all the noise shares of one kernel.
        weights = softmax(log_evidence + np.where(noise == 1, np.log(len(NOISE_SHARES)), 0), axis=-3)
        mean = (weights * means).sum(-3)
        variance = (weights * (variances + (means - mean[..., None, :, :]) ** 2)).sum(-3)
        return xp.stack([means[..., -1, :, :], mean], -3), xp.stack([variances[..., -1, :, :], variance], -3)

    def kernels(self, support: Any, x: Array) -> tuple[Array, Array]:
        """Between x, which begins with the support rows, and those rows; and of each x with itself."""
        xp, (dense, _, bits), rows = namespace(x), self.layout.split(x), support.mask.shape[-1]

        def over_support(values: Array) -> Array:
            return masked_mean(values[..., :rows, :], support.mask[..., None], -2)[..., None, :]

        centred = dense - over_support(dense)
        standard = (centred / (xp.sqrt(over_support(centred**2)) + LEAST_SPREAD)).clip(-FURTHEST, FURTHEST)
        kernels, own, alike = [], [], np.ones(dense.shape[-1])
        # With the inputs that mattered in training, and with all alike in case others matter here.
        for weights in self.relevance**2 * alike, alike:
            scaled = standard * (weights / weights.sum()) ** 0.5
            dots, squares = scaled @ scaled[..., :rows, :].mT, (scaled**2).sum(-1)
            smooth = xp.exp((dots - squares[..., None] / 2 - squares[..., None, :rows] / 2).clip(max=0))
            kernels += [smooth, dots + 0.1 * smooth]
            own += [xp.ones_like(squares), squares + 0.1]
        if self.layout.bits:
            shared, counts = bits @ bits[..., :rows, :].mT, bits.sum(-1)
            kernels.append(shared / xp.maximum(counts[..., None] + counts[..., None, :rows] - shared, 1e-6))
            own.append(xp.ones_like(counts))
        return xp.stack(kernels, -3), xp.stack(own, -2)
