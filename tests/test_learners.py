"""The suite that every learner of real targets passes. test_classifiers.py has its counterpart."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import optax
import pytest

from ebml_jax.distributions import LIKELIHOODS, Likelihood
from ebml_jax.inference.method import EnergyMethod, Trained
from ebml_jax.learners import LEARNERS
from ebml_jax.learners.inner_loop import InnerLoop
from ebml_jax.task import Task
from tests.small import Lines, assert_close, query_error, random_task, small_ebml, small_learner, with_junk

KEY = jax.random.key(0)
RECURRENT = ("mmaml", "hsml")
VARIANTS = {name: (name, {}) for name, kind in LEARNERS.items() if not kind().traits.latent_is_set} | {
    # h adds to the inner loss's curvature, so the other learners' rate would overshoot.
    "st_maml": ("st_maml", {"inner": InnerLoop(steps=1, rate=0.02), "head_rate": 1.0}),
}
TASK = random_task(inputs=1)


class Subject:
    """A learner under the energies, compiled once for all tests."""

    def __init__(self, name, settings):
        self.name, self.learner = name, small_learner(name, **settings)
        self.method = EnergyMethod(self.learner, ebml=small_ebml(), samples=2)
        self.params = jax.jit(self.method.init)(KEY, TASK)
        self.answer = jax.jit(self.answer_once)

    def answer_once(self, params, support, x):
        predicted = self.method.solve(params, KEY, support).predict(self.learner, params, x)
        return predicted, self.method.scores(Trained(params, 0.0), KEY, support)

    @functools.cached_property
    def expected(self):
        return self.answer(self.params, TASK.support, TASK.query.x)


@pytest.fixture(scope="module", params=VARIANTS)
def subject(request):
    return Subject(*VARIANTS[request.param])


def test_padding_changes_no_prediction_score_or_loss(subject):
    padded = Task(with_junk(TASK.support), with_junk(TASK.query))
    assert_close(subject.answer(subject.params, padded.support, TASK.query.x), subject.expected)
    loss = jax.jit(lambda task: subject.learner.loss(subject.params.learner, KEY, task)[0])
    assert_close(loss(padded), loss(TASK))


def test_the_order_of_support_points_changes_nothing(subject):
    if subject.name in RECURRENT:
        pytest.skip("a recurrent encoder reads the support set in order")
    shuffled = TASK.support.take(np.array([3, 0, 4, 2, 1]))
    assert_close(subject.answer(subject.params, shuffled, TASK.query.x), subject.expected)


def test_other_queries_change_nothing(subject):
    x = np.concatenate([TASK.query.x[:1], 5 + TASK.query.x[1:]])
    predicted, _ = subject.answer(subject.params, TASK.support, x)
    assert_close(predicted.mean[:, 0], subject.expected[0].mean[:, 0])


def test_other_tasks_change_nothing_and_a_second_call_does_not_retrace(subject):
    chex.clear_trace_counter()
    batched = jax.jit(jax.vmap(chex.assert_max_traces(subject.answer_once, n=1), (None, 0, 0)))
    for seed in (1, 2):
        tasks = jax.tree.map(lambda *parts: np.stack(parts), TASK, random_task(seed, inputs=1))
        answers = batched(subject.params, tasks.support, tasks.query.x)
        assert_close(jax.tree.map(lambda leaf: leaf[0], answers), subject.expected)


def test_evaluation_changes_no_state(subject):
    before, expected = jax.tree.map(np.array, subject.params), subject.expected
    other, _ = subject.answer(subject.params, random_task(1, inputs=1).support, TASK.query.x)
    assert np.abs(other.mean - expected[0].mean).max() > 1e-4
    chex.assert_trees_all_equal(subject.params, before)
    chex.assert_trees_all_equal(subject.answer(subject.params, TASK.support, TASK.query.x), expected)


def test_zero_offsets_change_nothing_and_others_move_the_latent(subject):
    params = subject.params.learner
    zeros = subject.learner.zero_offsets(params, TASK.support)

    @jax.jit
    def solve(offsets):
        states = subject.learner.solutions(params, KEY, TASK.support, 2, offsets)
        return jax.vmap(subject.learner.predict, (None, 0, None))(params, states, TASK.query.x), states.latent

    predicted, latent = solve(zeros)
    assert_close(predicted, subject.expected[0])
    moved, moved_latent = solve(zeros._replace(latent=optax.tree.ones_like(zeros.latent)))
    assert_close(moved_latent, latent + 1)
    assert np.abs(moved.mean - predicted.mean).max() > 1e-3


def test_all_parameters_get_a_gradient_and_a_small_problem_is_learned(subject):
    method, optimizer = subject.method, optax.flatten(optax.adam(0.01))

    def losses(params, key):
        task = Lines().sample(key)
        error = query_error(method, params, method.solve(params, key, task.support), task.query)
        return sum(method.losses(params, key, task)[0].values()), error

    @jax.jit
    def step(params, state, number):
        keys = jax.random.split(jax.random.key(number), 16)
        mean = jax.grad(lambda p: [x.mean() for x in jax.vmap(losses, (None, 0))(p, keys)], has_aux=True)
        gradient, error = mean(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, gradient, error

    params, state, errors = subject.params, jax.jit(optimizer.init)(subject.params), []
    for number in range(400):
        params, state, gradient, error = step(params, state, number)
        errors.append(error)
    dead = [path for path, leaf in jax.tree.leaves_with_path(gradient) if not np.any(np.asarray(leaf))]
    assert not dead
    assert np.mean(errors[-30:]) < min(0.5, 0.7 * np.mean(errors[:5]))


@pytest.mark.parametrize("likelihood", [Likelihood(kind, targets=3) for kind in LIKELIHOODS])
def test_takes_several_targets_of_any_kind(subject, likelihood):
    method = dataclasses.replace(
        subject.method, learner=dataclasses.replace(subject.learner, likelihood=likelihood)
    )

    def run(task):
        params = method.init(KEY, task)
        predicted = method.solve(params, KEY, task.support).predict(method.learner, params, task.query.x)
        return predicted.mean, method.losses(params, KEY, task)[0]

    mean, losses = jax.eval_shape(run, random_task(targets=3))
    assert mean.shape[1:] == (7, 3)
    assert {loss.shape for loss in losses.values()} == {()}
