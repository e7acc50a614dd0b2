"""Hierarchically structured meta-learning (Yao et al., 2019): MAML whose start depends on a cluster."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ebml_jax.learners.base import Offsets, TaskState, fit_loss
from ebml_jax.learners.maml import ConditionedMAML
from ebml_jax.networks.cluster_tree import ClusterTree
from ebml_jax.networks.mlp import Dense, apply, initialize
from ebml_jax.networks.sets import GRUAutoencoder
from ebml_jax.settings import Layers, NonNegative
from ebml_jax.task import Key, Points, PyTree, Scalar, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class HSML(ConditionedMAML):
    """The inner loop starts from θ ⊙ sigmoid(dense([embedding, root])). φ is the embedding.

    Attributes:
        latent_size: The width of the GRU autoencoder, and the length of its embedding.
        clusters: The clusters at each level below the root.
        reconstruction_weight: The weight of the autoencoder's loss.
    """

    latent_size: int = 40
    clusters: Layers = (4, 2)
    reconstruction_weight: NonNegative = 0.01

    def init(self, key: Key, task: Task) -> PyTree:
        start_key, encoder_key, tree_key, gate_key = jax.random.split(key, 4)
        on_pixels = self.init_image_encoder(key, task.support.x)
        start, rows = self.init_weights(start_key, task), self.rows(on_pixels, task.support)
        gate = Dense(len(ravel_pytree(start)[0]))
        return on_pixels | {
            # The gates begin near one half.
            "start": jax.tree.map(lambda part: 2 * part, start),
            "encoder": initialize(GRUAutoencoder(self.latent_size), encoder_key, rows, task.support.mask),
            "tree": initialize(ClusterTree(self.clusters), tree_key, jnp.zeros(self.latent_size)),
            "gate": initialize(gate, gate_key, jnp.zeros(2 * self.latent_size)),
        }

    def autoencode(self, params: PyTree, support: Points) -> tuple[Array, Scalar]:
        """The task's embedding, and the error with which the support set is recalled from it."""
        rows = self.rows(params, support)
        embedding, recalled = apply(GRUAutoencoder(self.latent_size), params["encoder"], rows, support.mask)
        # Learned features of an image would shrink to be recalled more easily.
        return embedding, support.mean(((recalled - jax.lax.stop_gradient(rows)) ** 2).sum(-1))

    def initial_weights(self, params: PyTree, embedding: Array) -> PyTree:
        root = apply(ClusterTree(self.clusters), params["tree"], embedding)
        start, unflatten = ravel_pytree(params["start"])
        gate = apply(Dense(len(start)), params["gate"], jnp.concatenate([embedding, root]))
        return unflatten(start * jax.nn.sigmoid(gate))

    def solve(
        self, params: PyTree, key: Key, support: Points, offsets: Offsets | None, training: bool
    ) -> TaskState:
        embedding, _ = self.autoencode(params, support)
        if offsets is not None:
            embedding += offsets.latent
        weights = self.fine_tune(self.initial_weights(params, embedding), support, training)
        return TaskState(embedding, weights if offsets is None else {**weights, "film": offsets.weights})

    def outer_loss(self, params: PyTree, key: Key, task: Task) -> tuple[Scalar, TaskState]:
        embedding, reconstruction = self.autoencode(params, task.support)
        weights = self.fine_tune(self.initial_weights(params, embedding), task.support, training=True)
        state = TaskState(embedding, weights)
        return fit_loss(self, params, state, task.query) + self.reconstruction_weight * reconstruction, state
