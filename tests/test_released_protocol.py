"""Programs that were written against version 0.1."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebml_jax
from ebml_jax.columns.inputs import Molecule, Numeric, Picture
from ebml_jax.config import build_method, flatten, new_config
from ebml_jax.data import Schema
from ebml_jax.distributions import Bernoulli, Likelihood
from ebml_jax.learners import LEARNERS, Learner, Offsets, TaskState
from ebml_jax.task import Task, unpadded
from tests.small import assert_close, random_task

KEY = jax.random.key(0)
NAMES = {
    "": "Classification Classifier Model Prediction UserError fit load register_data register_learner",
    ".config": "base_learner flatten new_config paper_detection read_config tuned_config update",
    ".config_help": "page",
    ".data": "DATA Data Schema Source Splits register_data static",
    ".data.molecules": "DESCRIPTORS",
    ".distributions": "Bernoulli Categorical Distribution Gaussian Likelihood mixture_nll mixture_std",
    ".errors": "Stopped UserError require_choice require_range",
    ".experiment": "evaluate train",
    ".learners": "LEARNERS Learner Offsets TaskState register_learner",
    ".main": "main run",
    ".task": "Points Task unpadded",
}


@pytest.mark.parametrize("module", NAMES)
def test_released_names_can_be_imported(module):
    imported = importlib.import_module(f"ebml_jax{module}")
    assert not [name for name in NAMES[module].split() if not hasattr(imported, name)]


def test_a_likelihood_is_made_from_its_kind():
    assert isinstance(Likelihood("bernoulli", targets=2).distribution(np.zeros(2)), Bernoulli)
    assert (Likelihood().outputs, Likelihood(kind="categorical").continuous) == (2, False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Old(Learner):
    """It uses the members that the protocol no longer has."""

    shift: float = 0.5

    unread_keys = ("likelihood.beta",)

    @property
    def most_support(self):
        return 7

    @property
    def reads_pixels(self):
        return self.frozen is None and self.conv.channels == 3

    def init(self, key, task):
        return {"outputs": jnp.zeros(self.likelihood.outputs)}

    def infer(self, params, key, support, offsets=None):
        return TaskState(support.mean(support.y))

    def predict(self, params, state, x):
        return self.likelihood.distribution(jnp.tile(params["outputs"] + self.shift, (len(x), 1)))

    def zero_offsets(self, params, support):
        return Offsets(jnp.zeros(1))

    def loss(self, params, key, task):
        state = self.infer(params, key, task.support)
        return self.fit_loss(params, state, task.points), state

    def view(self, params, state, x):
        return 2 * super().view(params, state, x)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(LEARNERS, "old", None)
    ebml_jax.register_learner("old", Old)


def test_an_older_learner_keeps_its_keys_and_members(registered):
    config, task = new_config("table", "ebml_old"), random_task(inputs=10)
    assert [key for key in flatten(config) if key.startswith("learner.")] == ["learner.name", "learner.shift"]
    assert "beta" not in config.likelihood
    method = build_method(config, Schema((Molecule("smiles", (0, 0), (1, 1), 8),), (Numeric("y"),)))
    assert isinstance(method.learner, Old) and method.learner.traits.most_support == 7
    assert_close(method.ebml.view(method.learner, {}, None, task.query.x), 2 * task.query.x[:, :2])
    losses, _ = jax.eval_shape(lambda: method.losses(method.init(KEY, task), KEY, task))
    assert set(losses) == {"learner", "data_energy", "prior_energy"}


@pytest.mark.parametrize(("channels", "parts"), [(3, {"outputs"}), (4, {"backbone", "inner"})])
def test_an_older_learner_gets_a_backbone_unless_it_reads_pixels(registered, channels, parts):
    schema = Schema((Picture("image", 16, "conv4", channels, True, False, 1),), (Numeric("a"), Numeric("b")))
    method, points = (
        build_method(new_config("images", "old"), schema),
        unpadded(np.zeros((2, 16, 16, 3)), np.eye(2)),
    )
    assert set(jax.eval_shape(method.init, KEY, Task(points, points)).learner) == parts


def test_a_subclass_of_maml_keeps_whole_adapted_kernels(monkeypatch):
    class Mine(LEARNERS["maml"]):
        pass

    monkeypatch.setitem(LEARNERS, "mine", None)
    ebml_jax.register_learner("mine", Mine)
    bundled, mine, task = LEARNERS["maml"](hidden=(96, 96)), LEARNERS["mine"](hidden=(96, 96)), random_task()
    params = jax.eval_shape(bundled.init, KEY, task)
    assert bundled.quicker_form(params, KEY, task) and not mine.quicker_form(params, KEY, task)
