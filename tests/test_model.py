import shutil

import numpy as np
import pytest

import ebml_jax
from ebml_jax import experiment
from tests.small import assert_close, small_config

X = np.linspace(-4, 4, 5)[:, None]
QUERIES = np.linspace(-5, 5, 11)[:, None]


def wave(x, amplitude=3.0):
    return amplitude * np.sin(x + 0.5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Trained for a few seconds, then moved."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"learner.hidden": (32, 32), "learner.point_hidden": (32,), "learner.latent_size": 2}
    budget = {
        "train.steps": 1500,
        "train.validate_every": 1500,
        "train.checkpoint_every": 1500,
        "adapt.steps": 60,
    }
    experiment.train(small_config("sine", sizes | budget | {"train.batch_size": 16}), folder / "first")
    return ebml_jax.load(shutil.move(folder / "first", folder / "second"))


def test_predicts_in_the_datas_own_units(model):
    result = model.predict(X, wave(X), QUERIES)
    assert (model.inputs, model.targets) == (("x",), ("y",))
    assert result.mean.shape == result.std.shape == (11, 1) and not result.adapted
    assert np.mean((result.mean - wave(QUERIES)) ** 2) < 0.3


def test_a_strange_task_scores_higher_and_adaptation_helps_it(model):
    familiar = model.predict(X, wave(X), QUERIES)
    plain, adapted = (model.predict(X, wave(X, 7), QUERIES, adapt=when) for when in ("never", "always"))
    assert plain.ood_score > familiar.ood_score + 5
    assert adapted.adapted and adapted.ood_score == pytest.approx(plain.ood_score, rel=1e-4)
    before, after = (np.mean((result.mean - wave(QUERIES, 7)) ** 2) for result in (plain, adapted))
    assert after < before / 2


def test_a_task_axis_gives_what_single_calls_give(model):
    targets = np.stack([wave(X, amplitude) for amplitude in (1, 2, 3)])
    together = model.predict(np.stack([X] * 3), targets, np.stack([QUERIES] * 3))
    alone = model.predict(X.tolist(), targets[2], QUERIES)
    assert together.mean.shape == (3, 11, 1)
    assert_close((together.mean[2], together.ood_score[2]), (alone.mean, alone.ood_score))


def test_a_task_without_queries_is_still_scored(model):
    result = model.predict(X, wave(X), QUERIES[:0])
    assert result.mean.shape == (0, 1) and np.isfinite(result.ood_score)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:, 0], wave(X), r"values\[:, None\]"),
        (X, wave(X)[:3], "same number of points"),
        (X[:0], wave(X)[:0], "support set is empty"),
        (np.hstack([X, X]), wave(X), "has 2 columns; the model needs 1"),
        (X, np.where(X > 3, np.nan, X), r"y_support\[4, 0\] is nan"),
        ([["a"]], [[1]], "array of numbers"),
        (np.zeros((70_000, 1)), np.zeros((70_000, 1)), "above the limit"),
    ],
)
def test_bad_arrays_are_named(model, x, y, message):
    with pytest.raises(ebml_jax.UserError, match=message):
        model.predict(x, y, QUERIES)
