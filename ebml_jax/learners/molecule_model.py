"""A Gaussian process on molecules, whose mean and kernel come from a network that all tasks share.

The kernel sums a constant, a linear and a squared-exponential term on the network's embedding, and Tanimoto's
and its square on the fingerprint. Molecules that other tasks found to act alike thus come to lie close.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.distributions import Likelihood
from ebml_jax.distributions.latent import LatentLikelihood, truncated
from ebml_jax.learners.gaussian_process import Posterior, tanimoto
from ebml_jax.learners.propagation import stand_in
from ebml_jax.networks.mlp import apply, initialize
from ebml_jax.networks.molecules import MoleculeNetwork, with_dropout
from ebml_jax.numerics.linear_systems import product
from ebml_jax.task import Key, Layout, Points, PyTree, Scalar

EMBEDDING = 128
FIRST_WEIGHTS = np.array([0.1, 0.3, 0.5, 0.1, 0.2], np.float32)
"""Of the kernel's five terms, in the order above."""
FIRST_NOISE, FIRST_SHARPNESS = 0.25, 4.0
SPEED = 5.0
"""The kernel's parameters are stored divided by this, so that they move faster than the network's."""
SUPPORT_SIZES = np.array([0, 2, 4, 8, 12, 16, 24, 32, 48])
MOST_ROWS = 96


class Molecules(NamedTuple):
    """What the process needs to know of some inputs."""

    mean: Float[Array, "targets rows"]
    embedding: Float[Array, "rows features"]
    bits: Float[Array, "rows bits"]


@dataclasses.dataclass(frozen=True)
class MoleculeModel:
    layout: Layout
    likelihood: Likelihood
    width: int

    @property
    def network(self) -> MoleculeNetwork:
        return MoleculeNetwork(self.width, EMBEDDING, self.likelihood.targets)

    def init(self, key: Key, x: Array) -> PyTree:
        (dense, _, bits), targets = self.layout.split(x), self.likelihood.targets
        return {
            "network": initialize(self.network, key, bits, dense),
            "weights": jnp.zeros((targets, len(FIRST_WEIGHTS))),
            "noise": jnp.zeros((targets, 1)),
            "sharpness": jnp.zeros(()),
        }

    def molecules(self, params: PyTree, x: Array, dropout_key: Key | None = None) -> Molecules:
        dense, _, bits = self.layout.split(x)
        read = bits if dropout_key is None else with_dropout(dropout_key, bits)
        embedding, mean = apply(self.network, params["network"], read, dense)
        return Molecules(mean.T, embedding, bits)

    def weights(self, params: PyTree) -> Float[Array, "targets terms"]:
        return jnp.exp(SPEED * params["weights"]) * FIRST_WEIGHTS

    def noise(self, params: PyTree) -> Float[Array, "targets 1"]:
        return self.likelihood.min_std**2 + FIRST_NOISE * jnp.exp(SPEED * params["noise"])

    def own_variance(self, params: PyTree) -> Float[Array, "targets 1"]:
        return self.weights(params).sum(-1, keepdims=True)

    def kernel(self, params: PyTree, first: Molecules, second: Molecules) -> Float[Array, "targets a b"]:
        cosine, alike = product(first.embedding, second.embedding.T), tanimoto(first.bits, second.bits)
        near = jnp.exp(FIRST_SHARPNESS * jnp.exp(SPEED * params["sharpness"]) * (cosine - 1))
        terms = jnp.ones_like(cosine), cosine, near, alike, alike**2
        return jnp.stack([sum(map(jnp.multiply, weights, terms)) for weights in self.weights(params)])

    def ends(self, points: Points) -> tuple[Array, Array]:
        """The interval in which each label puts z."""
        if isinstance(self.likelihood, LatentLikelihood):
            return self.likelihood.ends(points.y, self.layout.relation(points.x))
        return points.y, points.y

    def loss(self, params: PyTree, key: Key, points: Points) -> Scalar:
        """The NLL of the later rows given the first few, over many cuts that share one factorisation."""
        points = points.take(jnp.argsort(~points.mask, stable=True)[:MOST_ROWS])
        molecules, mask = self.molecules(params, points.x, key), points.mask
        counted = mask[:, None] & (np.arange(len(mask))[:, None] >= SUPPORT_SIZES)

        def of_target(kernel: Array, noise: Array, mean: Array, lower: Array, upper: Array) -> Scalar:
            lower, upper, prior = lower - mean, upper - mean, kernel.diagonal() + noise
            # Propagation would let the later labels into the stand-ins of the earlier ones.
            values, blur = jax.lax.stop_gradient(stand_in(jnp.zeros_like(mean), prior, lower, upper))
            values += jax.lax.stop_gradient(mean) - mean
            posterior = Posterior.given(kernel, noise + blur, values, mask)
            shift, explained = posterior.given_the_first(kernel, SUPPORT_SIZES)
            std = jnp.sqrt(jnp.maximum(prior[:, None] - explained, noise))
            return -truncated(shift, std, lower[:, None], upper[:, None])[0].mean(where=counted)

        lower, upper = self.ends(points)
        kernels = self.kernel(params, molecules, molecules)
        return jax.vmap(of_target)(kernels, self.noise(params), molecules.mean, lower.T, upper.T).sum()
