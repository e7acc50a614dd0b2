"""Gaussian processes on molecules, whose means and kernels come from a network that all tasks share.

A kernel sums a constant, a linear and a squared-exponential term on an embedding, and Tanimoto's and its
square on the fingerprint. Molecules that other tasks found to act alike thus come to lie close. What is alike
for one kind of assay is not for another, so the network has several heads, each with its own process, and a
task weighs them by their evidence.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.columns.layout import Layout
from ebml_jax.distributions import Likelihood
from ebml_jax.learners.gaussian_process import Posterior, Process, tanimoto
from ebml_jax.networks.mlp import apply, initialize
from ebml_jax.networks.molecules import MoleculeNetwork, with_dropout
from ebml_jax.numerics.linear_systems import product
from ebml_jax.numerics.truncation import stand_in, truncated
from ebml_jax.task import Key, Points, PyTree, Scalar

HEADS, EMBEDDING = 6, 32
FIRST_WEIGHTS = np.array([0.1, 0.3, 0.5, 0.1, 0.2], np.float32)
"""Of the kernel's five terms, in the order above."""
FIRST_NOISE, FIRST_SHARPNESS = 0.25, 4.0
SPEED = 5.0
"""The kernel's parameters are stored divided by this, so that they move faster than the network's."""
SUPPORT_SIZES = np.array([0, 2, 4, 8, 12, 16, 24, 32, 48])
MOST_ROWS = 96
USUAL_SPREAD, SPREAD_ROWS = 0.5, 2.0
"""The prior of a task's standard deviation, in those of the whole table, and how many rows it counts for."""


class Molecules(NamedTuple):
    """What the process needs to know of some inputs."""

    mean: Float[Array, "heads targets rows"]
    embedding: Float[Array, "heads rows features"]
    bits: Float[Array, "rows bits"]


class Units(NamedTuple):
    """The processes model a task's labels as stretched about their mean to the usual spread."""

    centre: Float[Array, "targets 1"]
    scale: Float[Array, "targets 1"]

    def of_model(self, z: Array) -> Array:
        return self.centre + (z - self.centre) / self.scale

    def of_task(self, z: Array) -> Array:
        return self.centre + (z - self.centre) * self.scale


class Weighed(NamedTuple):
    """What a support set says of the processes."""

    support: Molecules
    units: Units
    heads: Float[Array, " heads"]
    """The posterior probability of each."""


@dataclasses.dataclass(frozen=True)
class MoleculeModel:
    layout: Layout
    likelihood: Likelihood
    width: int

    @property
    def network(self) -> MoleculeNetwork:
        return MoleculeNetwork(self.width, HEADS, EMBEDDING, self.likelihood.targets)

    def init(self, key: Key, x: Array) -> PyTree:
        (dense, _, bits), targets = self.layout.split(x), self.likelihood.targets
        return {
            "network": initialize(self.network, key, bits, dense),
            "weights": jnp.zeros((HEADS, targets, len(FIRST_WEIGHTS), 1, 1)),
            "noise": jnp.zeros((HEADS, targets, 1)),
            "sharpness": jnp.zeros((HEADS, 1, 1)),
        }

    def molecules(self, params: PyTree, x: Array, dropout_key: Key | None = None) -> Molecules:
        dense, _, bits = self.layout.split(x)
        read = bits if dropout_key is None else with_dropout(dropout_key, bits)
        embedding, mean = apply(self.network, params["network"], read, dense)
        return Molecules(mean.mT, embedding, bits)

    def weights(self, params: PyTree) -> Float[Array, "terms heads targets 1 1"]:
        return jnp.moveaxis(jnp.exp(SPEED * params["weights"]) * FIRST_WEIGHTS[:, None, None], 2, 0)

    def each_head(self, params: PyTree, rows: Molecules, support: Molecules) -> Process:
        """Along a leading axis."""
        cosine, alike = product(rows.embedding, support.embedding.mT), tanimoto(rows.bits, support.bits)
        near = jnp.exp(FIRST_SHARPNESS * jnp.exp(SPEED * params["sharpness"]) * (cosine - 1))
        terms, weights = (cosine[:, None], near[:, None], alike, alike**2), self.weights(params)
        noise = self.likelihood.min_std**2 + FIRST_NOISE * jnp.exp(SPEED * params["noise"])
        kernel = sum((weight * term for weight, term in zip(weights[1:], terms, strict=True)), weights[0])
        mean, noise, variance = jnp.broadcast_arrays(rows.mean, noise, weights.sum(0)[..., 0])
        return Process(mean, noise, variance, kernel)

    def units(self, points: Points) -> Units:
        """Assays differ tenfold in spread, and in a flat one the shared mean would be mostly error."""
        centre = points.mean(points.y)
        squares = points.sum((points.y - centre) ** 2) / USUAL_SPREAD**2
        scale = jnp.sqrt((squares + SPREAD_ROWS) / (jnp.maximum(points.size - 1, 0) + SPREAD_ROWS))
        return Units(centre[:, None], jnp.where(self.likelihood.scalable, scale, 1)[:, None])

    def ends(self, points: Points, units: Units) -> tuple[Array, Array]:
        """(targets, rows): the interval in which each label puts z."""
        lower, upper = self.likelihood.label_ends(points)
        return units.of_model(lower.T), units.of_model(upper.T)

    def log_probabilities(
        self, params: PyTree, molecules: Molecules, points: Points, units: Units, sizes: np.ndarray
    ) -> tuple[Float[Array, "heads rows"], Float[Array, "heads rows sizes"]]:
        """Of each row given all earlier ones, and given the first so many. One factorisation serves all."""

        def of_target(process: Process, lower: Array, upper: Array) -> tuple[Array, Array]:
            mean, noise, variance, kernel = process
            lower, upper, prior = lower - mean, upper - mean, variance + noise
            # Propagation would let the later labels into the stand-ins of the earlier ones.
            values, blur = jax.lax.stop_gradient(stand_in(jnp.zeros_like(mean), prior, lower, upper))
            values += jax.lax.stop_gradient(mean) - mean
            posterior = Posterior.given(kernel, noise + blur, values, points.mask)
            shift, explained = posterior.given_earlier(kernel, sizes)
            std = jnp.sqrt(jnp.maximum(prior[:, None] - explained, noise[:, None]))
            each = truncated(shift, std, lower[:, None], upper[:, None])[0]
            return each[:, 0], each[:, 1:]

        processes, ends = self.each_head(params, molecules, molecules), self.ends(points, units)
        in_turn, given_first = jax.vmap(lambda head: jax.vmap(of_target)(head, *ends))(processes)
        return in_turn.sum(1) * points.mask, given_first.sum(1)

    def weighed(self, params: PyTree, support: Points) -> Weighed:
        # The evidence of intervals is approximate, and must not depend on how the rows are listed.
        molecules, order = self.molecules(params, support.x), jnp.argsort(support.ranks())
        ordered = Molecules(molecules.mean[..., order], molecules.embedding[:, order], molecules.bits[order])
        units, no_cuts = self.units(support), SUPPORT_SIZES[:0]
        in_turn, _ = self.log_probabilities(params, ordered, support.take(order), units, no_cuts)
        return Weighed(molecules, units, jax.nn.softmax(in_turn.sum(-1)))

    def process(self, params: PyTree, task: Weighed, x: Array) -> Process:
        """One process, with the mean and covariance of the mixture of heads, in the task's units."""

        def averaged(part: Array) -> Array:
            return jnp.tensordot(task.heads, part, 1, precision="highest")

        heads = self.each_head(params, self.molecules(params, x), task.support)
        mean, noise, variance, kernel = map(averaged, heads)
        own, known = heads.mean - mean, task.support.mean - averaged(task.support.mean)
        variance, kernel = variance + averaged(own**2), kernel + averaged(own[..., None] * known[:, :, None])
        square = task.units.scale**2
        noise = jnp.maximum(square * noise, self.likelihood.min_std**2)
        return Process(task.units.of_task(mean), noise, square * variance, square[..., None] * kernel)

    def loss(self, params: PyTree, key: Key, points: Points) -> Scalar:
        """The NLL of the later rows given the first few, under the mixture of heads that those few weigh.

        The units are those of all the rows, since each cut would otherwise need its own factorisation.
        """
        points = points.take(jnp.argsort(~points.mask, stable=True)[:MOST_ROWS])
        molecules, units = self.molecules(params, points.x, key), self.units(points)
        in_turn, given_first = self.log_probabilities(params, molecules, points, units, SUPPORT_SIZES)
        first = jnp.arange(len(points.mask))[:, None] < SUPPORT_SIZES
        log_weights = jax.nn.log_softmax(product(in_turn, 1.0 * first), axis=0)
        mixture = jax.nn.logsumexp(log_weights[:, None] + given_first, axis=0)
        return -mixture.mean(where=points.mask[:, None] & ~first)
