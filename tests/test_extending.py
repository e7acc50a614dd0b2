"""A learner and a kind of data from a user's own config file."""

import json

import numpy as np

from tests.small import finish, start_program

CONFIG = """
import dataclasses

import jax
import jax.numpy as jnp

import ebml_jax
from ebml_jax.config import new_config, update
from ebml_jax.data import Data, Schema, Source, Splits
from ebml_jax.learners import Learner, Offsets, TaskState
from ebml_jax.task import Task, unpadded


class Levels(Source):
    def sample(self, key):
        noise = jax.random.normal(key, (9, 2))
        points = unpadded(noise[1:, :1], noise[0, 0] + 0.1 * noise[1:, 1:])
        return Task(points.take(slice(4)), points.take(slice(4, None)))


class LevelData(Data):
    def load(self):
        return Splits(Levels(), Levels(), Levels(), Schema.plain(1, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mean(Learner):
    def init(self, key, task):
        return {"width": jnp.zeros(1)}

    def infer(self, params, key, support, offsets=None):
        return TaskState(support.mean(support.y) + (0 if offsets is None else offsets.latent))

    def predict(self, params, state, x):
        return self.likelihood.distribution(jnp.tile(jnp.append(state.latent, params["width"]), (len(x), 1)))

    def zero_offsets(self, params):
        return Offsets(jnp.zeros(1))


ebml_jax.register_learner("mean", Mean)
ebml_jax.register_data("levels", LevelData)


def get_config(learner="ebml_mean"):
    return update(new_config("levels", learner), {"train.steps": 10, "eval.tasks": 200, "eval.adapt": False})
"""


def test_a_users_learner_and_data_train_under_the_energies(tmp_path):
    (tmp_path / "mine.py").write_text(CONFIG)
    finish(start_program([f"--config={tmp_path / 'mine.py'}", f"--workdir={tmp_path / 'run'}"]))
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    np.testing.assert_allclose(metrics["id/mse"], 0.01 * (1 + 1 / 4), rtol=0.15)
    assert "mse_energy_minimum" in (tmp_path / "run" / "tasks.csv").read_text()
