"""The default learner for tables, the linear mixed model beside it, and the tasks that they train on."""

import jax
import numpy as np
import pandas as pd
import pytest
from ebml_jax.tables.linear_mixed_model import LinearMixedModel
from scipy import optimize, stats

from ebml_jax.columns.layout import LEVEL_UNIT, Layout
from ebml_jax.data.table import Table
from ebml_jax.evaluation.evaluator import draw_task
from ebml_jax.learners.deep_mixed import SPEED, covariance
from ebml_jax.learners.mixed_model import MixedModel
from ebml_jax.task import Points, Task
from tests.small import assert_close, draw, random_task, small_learner

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(30, 6, 1))
DESIGN = np.concatenate([np.ones_like(X), X], -1)
Y = (DESIGN * GENERATOR.normal([1, 2], [1, 0.6], (30, 1, 2))).sum(-1) + 0.5 * GENERATOR.normal(size=(30, 6))
ROWS = pd.DataFrame({"task": np.arange(180) // 6, "x": X.ravel(), "y": Y.ravel()})
CROSS_FITTED = {"task": "task", "target": "y", "shots": 3} | dict.fromkeys(
    ("validation_share", "calibration_share", "test_share"), -1
)


def test_the_linear_mixed_model_has_the_greatest_likelihood_and_predicts_by_conditioning():
    def parts(vector):
        root = np.array([[vector[2], 0], [vector[3], vector[4]]])
        return vector[:2], root @ root.T, vector[5] ** 2

    def nll(vector):
        fixed, between, noise = parts(vector)
        marginal, residuals = (
            DESIGN @ between @ DESIGN.mT + noise * np.eye(6),
            (Y - DESIGN @ fixed)[..., None],
        )
        return np.linalg.slogdet(marginal)[1].sum() + (residuals * np.linalg.solve(marginal, residuals)).sum()

    fixed, between, noise = parts(optimize.minimize(nll, [0, 0, 1, 0, 1, 1]).x)
    model = LinearMixedModel.fit(X.reshape(-1, 1), np.zeros((180, 0), int), Y.ravel(), np.arange(30) * 6, [0])
    assert_close((model.fixed, model.covariance, model.noise), (fixed, between, noise), 2e-3)
    joint, mean = DESIGN[0] @ between @ DESIGN[0].T, DESIGN[0] @ fixed
    expected = mean + joint[:, :2] @ np.linalg.solve(joint[:2, :2] + noise * np.eye(2), (Y[0] - mean)[:2])
    none = np.zeros((1, 6, 0), int)
    predicted = model.predict(Points(X[:1], Y[:1], np.arange(6)[None] < 2), none, X[:1], none)
    assert_close(predicted[0], expected, 2e-3)


@pytest.fixture(scope="module")
def learner():
    return small_learner("deep_mixed", layout=Layout((0, 1), (0, 1), levels=(3,)), tasks=7)


@pytest.fixture(scope="module")
def task():
    def with_levels(points):
        return points._replace(x=np.column_stack([points.x, LEVEL_UNIT * (np.arange(len(points.x)) % 4)]))

    return Task(*map(with_levels, random_task()[:2]))


@pytest.fixture(scope="module")
def params(learner, task):
    first = jax.jit(learner.init)(jax.random.key(0), task)
    return first | {
        "mixed": jax.tree.map(lambda leaf: 0.01 * GENERATOR.normal(size=leaf.shape), first["mixed"])
    }


def hierarchical(learner, params, x):
    """The mixed model alone: itself, its parameters, its rows and its kernel."""
    model, own = learner.model(x), jax.tree.map(lambda leaf: SPEED * leaf[0], params["mixed"])
    rows = jax.device_get(jax.jit(model.rows)(own, x))
    return model, own, rows, np.asarray(jax.jit(covariance)(model.weights(own), rows, rows), float)


def test_without_trust_the_learner_is_the_mixed_model_alone(learner, params, task):
    @jax.jit
    def predict(params):
        return learner.predict(params, learner.infer(params, jax.random.key(0), task.support), task.query.x)

    model, own, rows, kernel = hierarchical(learner, params, task.points.x)
    kernel = kernel + np.diag(rows.noise + model.level_variance(own, rows.levels))
    gain = np.linalg.solve(kernel[:5, :5], kernel[:5, 5:]).T
    mean = rows.mean[5:] + gain @ (task.support.y[:, 0] - rows.mean[:5])
    variance = np.diag(kernel[5:, 5:] - gain @ kernel[:5, 5:])
    variance = (
        variance + (rows.amplitude**2 * model.weights(own)[3] * (rows.levels[:, 0] < 0))[5:]
    )  # New levels.
    alone, *_, whole = map(predict, learner.variants(params))
    assert_close((alone.mean[:, 0], alone.std[:, 0] ** 2), (mean, variance), 2e-3)
    assert np.abs(whole.mean - alone.mean).max() > 0.01


def test_the_mixed_models_loss_is_the_evidence_bound_by_sampling(learner, params, task):
    x, y, _ = task.support
    model, own, rows, kernel = hierarchical(learner, params, x)
    variances, of_groups = map(np.asarray, model.effect_variances(own))
    means = np.asarray(own["effects"][0])
    shifts = np.sqrt(variances) * GENERATOR.normal(size=(20_000, len(means)))
    design = np.column_stack([model.basis(x), rows.levels == np.arange(3)])
    marginal = stats.multivariate_normal(rows.mean, kernel + np.diag(rows.noise))
    residuals = y[:, 0] - np.concatenate([shifts, -shifts]) @ design.T
    loss, penalty = jax.jit(learner.mixed_loss)(params, task.support), model.penalty(own)
    assert_close(loss - penalty / 7, -marginal.logpdf(residuals).mean(), 2e-3)
    prior = of_groups[model.groups]
    kl = 0.5 * (np.log(prior / variances) + (variances + means**2) / prior - 1).sum()
    only_effects = jax.tree.map(np.zeros_like, own) | {"effects": own["effects"]}
    assert_close(MixedModel.penalty(model, only_effects), kl, 1e-3)


def test_every_task_trains_all_members_but_the_one_that_judges_it():
    splits = Table(**CROSS_FITTED).split(ROWS)
    series = jax.jit(jax.vmap(lambda number: draw_task(splits.calibration, 0, 0, number)))(np.arange(30))
    assert sorted(series.group) == list(range(30))
    assert len(set(splits.folds[series.group[:10]])) > 3
    for member in range(5):
        seen = set(draw(splits.train.for_member(np.int32(member)), 600).group)
        assert seen == set(np.flatnonzero(splits.folds != member)) and len(seen) == 24


@pytest.mark.parametrize("split", ["train", "calibration", "test"])
def test_with_a_time_every_query_is_later_than_the_support_set(split):
    support, query, *_ = draw(getattr(Table(**CROSS_FITTED, time="x").split(ROWS), split), 100)
    latest = support.x[..., 0].max(1, where=support.mask, initial=-np.inf)
    assert (
        query.mask.any(1).all() and (latest < query.x[..., 0].min(1, where=query.mask, initial=np.inf)).all()
    )
