"""A kind of data and a learner from outside the package: ebml-jax --config=examples/own_learner.py"""

import dataclasses

import jax
import jax.numpy as jnp

import ebml_jax
from ebml_jax.config import new_config, update
from ebml_jax.data import Data, Schema, Source, Splits, static
from ebml_jax.learners import Learner, Offsets, TaskState
from ebml_jax.task import Task, unpadded


class Levels(Source):
    """Each task is a constant, with noise."""

    centre: float = static(default=0.0)

    def sample(self, key):
        noise = jax.random.normal(key, (9, 2))
        points = unpadded(x=noise[1:, :1], y=self.centre + noise[0, 0] + 0.1 * noise[1:, 1:])
        return Task(support=points.take(slice(4)), query=points.take(slice(4, None)))


class LevelData(Data):
    def load(self):
        return Splits(Levels(), Levels(), Levels(), Schema.plain(inputs=1, targets=1), ood=Levels(centre=6.0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mean(Learner):
    """φ is the support set's mean. Only the width of the prediction is learned."""

    def init(self, key, task):
        return {"width": jnp.zeros(1)}

    def infer(self, params, key, support, offsets=None):
        return TaskState(latent=support.mean(support.y) + (0 if offsets is None else offsets.latent))

    def predict(self, params, state, x):
        return self.likelihood.distribution(jnp.tile(jnp.append(state.latent, params["width"]), (len(x), 1)))

    def zero_offsets(self, params, support):
        return Offsets(latent=jnp.zeros(1))


ebml_jax.register_learner("mean", Mean)
ebml_jax.register_data("levels", LevelData)


def get_config(learner="ebml_mean"):
    settings = {"train.steps": 500, "train.learner.rate": 0.02, "eval.tasks": 200}
    return update(new_config("levels", learner), settings)
