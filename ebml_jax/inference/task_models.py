"""What a task's own rows predict, for a task on which the learner cannot be trusted.

The task's Gaussian process is a Bayesian average over a few kernels and shares of noise, with a free constant
and the overall scale integrated out. Its member that is all noise is the task's mean.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.learners.gaussian_process import Moments, Posterior, squared_distances, tanimoto
from ebml_jax.numerics.linear_systems import product
from ebml_jax.task import Layout, Points

MOST_ROWS = 128
COMPARED_ROWS = 24
NOISE_SHARES = (0.02, 0.1, 0.4)
CONSTANT = 10.0
"""The variance of the constant, in units of the task's own."""
LEAST_SPREAD = 0.3
"""Inputs are standardised within the task, with this added to their spread."""
FURTHEST = 4.0
PRIOR_STDS = (1.0, 0.05)
"""The scale starts from one made-up row with this deviation, for a discrete and a continuous target."""


def input_relevance(layout: Layout, points: Points) -> Float[np.ndarray, " features"]:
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

    def moments(self, support: Points, x: Array) -> Moments:
        """At x, along a leading axis: by the task's mean, and by its Gaussian process."""
        kernels, own = self.kernels(support, jnp.vstack([support.x, x]))
        shares = np.append(np.tile(NOISE_SHARES, len(kernels)), 1)
        which = np.append(np.arange(len(kernels)).repeat(len(NOISE_SHARES)), 0)
        rows, level = len(support.x), support.mean(support.y)
        prior = np.take(PRIOR_STDS, self.continuous) ** 2

        def one(kernel: Array, own: Array, noise: Array) -> tuple[Array, Array, Array]:
            kernel, own = CONSTANT + (1 - noise) * kernel, CONSTANT + (1 - noise) * own
            whitener = Posterior.given(kernel[:rows], jnp.full(rows, noise), jnp.zeros(rows), support.mask)[0]
            white, cross = product(whitener, support.y - level), product(kernel[rows:], whitener.T)
            scale = (prior + (white**2).sum(0)) / jnp.maximum(support.size, 1)
            log_evidence = support.sum(jnp.log(whitener.diagonal())) - support.size / 2 * jnp.log(scale)
            left = jax.nn.relu(own[rows:] - (cross**2).sum(-1)) + noise
            return log_evidence, level + product(cross, white), left[:, None] * scale

        log_evidence, means, variances = jax.vmap(one)(kernels[which], own[which], jnp.asarray(shares))
        # The mean alone is as likely beforehand as all the noise shares of one kernel.
        log_prior = np.where(shares == 1, np.log(len(NOISE_SHARES)), 0)[:, None]
        weights = jax.nn.softmax(log_evidence + log_prior, axis=0)[:, None]
        mean = (weights * means).sum(0)
        variance = (weights * (variances + (means - mean) ** 2)).sum(0)
        return jnp.stack([means[-1], mean]), jnp.stack([variances[-1], variance])

    def kernels(self, support: Points, x: Array) -> tuple[Array, Array]:
        """Between x, which begins with the support rows, and those rows; and of each x with itself."""
        (dense, _, bits), rows = self.layout.split(x), len(support.x)
        centred = dense - support.mean(dense[:rows])
        standard = (centred / (jnp.sqrt(support.mean(centred[:rows] ** 2)) + LEAST_SPREAD)).clip(
            -FURTHEST, FURTHEST
        )
        kernels, own = [], []
        # With the inputs that mattered in training, and with all alike in case others matter here.
        for weights in self.relevance**2 + 0 * dense[0], jnp.ones(dense.shape[1]):
            scaled = standard * jnp.sqrt(weights / weights.sum())
            smooth = jnp.exp(-0.5 * squared_distances(scaled, scaled[:rows]))
            kernels += [smooth, product(scaled, scaled[:rows].T) + 0.1 * smooth]
            own += [jnp.ones(len(x)), (scaled**2).sum(-1) + 0.1]
        if self.layout.bits:
            kernels, own = [*kernels, tanimoto(bits, bits[:rows])], [*own, jnp.ones(len(x))]
        return jnp.stack(kernels), jnp.stack(own)
