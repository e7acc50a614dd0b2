"""Multimodal MAML (Vuorio et al., 2019): a task embedding, which is φ, modulates MAML's network."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from ebml_jax.learners.base import Offsets, TaskState
from ebml_jax.learners.maml import ConditionedMAML
from ebml_jax.networks.mlp import Dense, Film, apply, initialize
from ebml_jax.networks.sets import LSTMEncoder
from ebml_jax.settings import Layers
from ebml_jax.task import Key, Points, PyTree, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class MMAML(ConditionedMAML):
    """A bidirectional LSTM reads the support set and gives each layer a FiLM, which the inner loop keeps.

    Attributes:
        latent_size: The length of the embedding.
        encoder_hidden: The LSTM's layers.
    """

    encoder_hidden: Layers = (40, 40)

    @property
    def encoder(self) -> LSTMEncoder:
        return LSTMEncoder(self.encoder_hidden, self.latent_size)

    @property
    def modulator(self) -> Dense:
        return Dense(2 * sum(self.layers), gain=0.3)

    def init(self, key: Key, task: Task) -> PyTree:
        start_key, encoder_key, modulator_key = jax.random.split(key, 3)
        on_pixels = self.init_image_encoder(key, task.support.x)
        rows = self.rows(on_pixels, task.support)
        return on_pixels | {
            "start": self.init_weights(start_key, task),
            "encoder": initialize(self.encoder, encoder_key, rows, task.support.mask),
            "modulator": initialize(self.modulator, modulator_key, jnp.zeros(self.latent_size)),
        }

    def film(self, params: PyTree, embedding: Array) -> Film:
        both = apply(self.modulator, params["modulator"], embedding).reshape(2, -1)
        return [(scale, shift) for scale, shift in jnp.split(both, np.cumsum(self.layers)[:-1], axis=1)]

    def solve(
        self, params: PyTree, key: Key, support: Points, offsets: Offsets | None, training: bool
    ) -> TaskState:
        embedding = apply(self.encoder, params["encoder"], self.rows(params, support), support.mask)
        if offsets is not None:
            embedding += offsets.latent
        film = self.film(params, embedding)
        weights = self.fine_tune(params["start"], support, training, film=film)
        if offsets is not None:
            film = optax.tree.add(film, offsets.weights)
        return TaskState(embedding, {**weights, "film": film})
