"""The public functions, with users' own networks and tasks in their raw units."""

import functools
import pickle

import chex
import flax.linen as nn
import jax
import jax.export
import numpy as np
import optax
import pytest
from flax import nnx

import ebml_jax
from ebml_jax import EBML, MAML, STMAML, Adaptation, InnerLoop, Method, Task, UserError, unpadded
from ebml_jax.energy.units import as_warp, measured_units
from ebml_jax.learners import LEARNERS
from ebml_jax.networks.own import OwnNetwork
from tests.small import assert_close, norm, random_task, row, stacked, with_junk

KEY, TASK = jax.random.key(0), random_task(inputs=16, targets=2)
FEW_STEPS = Adaptation(steps=3)


class Dense(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(self.width)(x))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.LayerNorm()(nn.Conv(3, (3, 3))(x.reshape(len(x), 4, 4, 1)))
        return nn.Dropout(0.5, deterministic=not train)(x)


class Attention(nn.Module):
    """Its dropout has no switch, and it would attend across the points."""

    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x))
        return nn.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=False)(x)


def from_nnx():
    graph, weights = nnx.split(nnx.Linear(16, 5, rngs=nnx.Rngs(0)))
    return lambda key, x: weights, lambda weights, x: nnx.merge(graph, weights)(x)


def test_the_package_lists_what_it_has():
    names = {"EBML", "SGLD", "InnerLoop", "calibrate", "fit", *(kind.__name__ for kind in LEARNERS.values())}
    assert names <= set(dir(ebml_jax)) and all(hasattr(ebml_jax, name) for name in ebml_jax.__all__)
    assert ebml_jax.energy.EBML is EBML


@pytest.mark.parametrize("kind", [kind for kind in LEARNERS.values() if issubclass(kind, MAML)])
def test_every_relative_of_maml_takes_a_network_of_any_width(kind):
    method = EBML(kind(network=Dense(200)), adaptation=FEW_STEPS)

    def run():
        params = method.init(KEY, TASK)
        return method.loss(params, KEY, TASK), method.predict(params, KEY, TASK.support, TASK.query.x, True)

    (loss, parts), predicted = jax.eval_shape(run)
    assert loss.shape == () and set(parts) == {"learner", "data_energy", "prior_energy"}
    assert predicted.mean.shape == predicted.std.shape == (7, 2)


@pytest.mark.parametrize(
    "learner",
    [MAML(network=Convolutional()), MAML(network=from_nnx()), STMAML(network=Attention())],
    ids=["convolution", "nnx", "attention"],
)
def test_a_network_learns_and_no_point_sees_padding_or_other_queries(learner):
    method = Method(learner, samples=2)
    params = method.init(KEY, TASK)

    @jax.jit
    def run(params):
        gradient = jax.grad(lambda params: method.loss(params, KEY, TASK)[0])(params)
        given = (TASK.support, TASK.query.x), (with_junk(TASK.support), TASK.query.x[:1])
        return gradient, [method.predict(params, KEY, *each).mean[0] for each in given]

    gradient, (among_others, alone) = run(params)
    assert norm(gradient.learner["start"]["network"]) > 1e-4 and norm(gradient.learner["units"]) == 0
    assert_close(alone, among_others)


@pytest.mark.parametrize("network", [Convolutional(), Attention()], ids=["flag", "no flag"])
def test_dropout_acts_in_training_alone(network):
    x = TASK.support.x[[0, 0]]
    weights = jax.jit(OwnNetwork(network).init)(KEY, x)
    testing, training = (jax.jit(OwnNetwork(network, key).__call__)(weights, x) for key in (None, KEY))
    assert np.allclose(*testing, atol=1e-5) and not np.allclose(*training)


def test_batch_norm_and_wrong_arguments_are_told_what_to_use():
    method = EBML(MAML(network=Dense()))
    flat = Task(*(unpadded(part.x, part.y[:, 0]) for part in TASK[:2]))
    mistakes = {
        "nn.LayerNorm": lambda: EBML(MAML(network=nn.BatchNorm(False))).init(KEY, TASK),
        "a pair": lambda: EBML(MAML(network=Dense)).init(KEY, TASK),
        "takes a learner": lambda: EBML(Dense()),
        r"y\[:, None\]": lambda: method.init(KEY, flat),
        "unpadded": lambda: method.score(None, KEY, TASK.support[:2]),
        "queries have the shape": lambda: method.predict(None, KEY, TASK.support, TASK.query.x[0]),
    }
    for cure, mistake in mistakes.items():
        with pytest.raises(UserError, match=cure):
            mistake()


def test_a_plain_inner_step_is_that_of_least_squares():
    identity = (lambda key, x: {}, lambda weights, x: x)
    method, task = (
        Method(MAML(network=identity, inner=InnerLoop(steps=1, rate=0.1), head_rate=0)),
        random_task(),
    )
    params, (x, y, _) = method.init(KEY, task), task.support
    kernel, bias = (np.asarray(params.learner["start"]["head"][name])[..., :1] for name in ("kernel", "bias"))
    errors = 2 * (x @ kernel + bias - y) / len(x)
    expected = task.query.x @ (kernel - 0.1 * x.T @ errors) + bias - 0.1 * errors.sum()
    assert_close(method.predict(params, jax.random.PRNGKey(0), task.support, task.query.x).mean, expected)


def test_adapted_predictions_have_gradients_in_the_queries_and_the_parameters():
    method, task = EBML(MAML(network=Dense(3)), adaptation=FEW_STEPS), random_task(queries=2)
    params = method.init(KEY, task)
    chex.clear_trace_counter()

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def total(params, x):
        return method.predict(params, KEY, task.support, x, adapt=True).mean.sum()

    _, (of_params, of_queries) = total(params, task.query.x)
    assert np.isfinite(norm(of_params))
    nudges = 0.01 * np.eye(4, dtype=np.float32).reshape(4, 2, 2)
    rises = [total(params, task.query.x + each)[0] - total(params, task.query.x - each)[0] for each in nudges]
    assert_close(of_queries.ravel(), np.array(rises) / 0.02, 0.01)


def test_units_leave_workable_columns_alone_and_outlast_weight_decay():
    x, y, _ = random_task(shots=50, inputs=4).support
    raw = unpadded(x * np.float32([1, 1e-4, 30, 0]) + np.float32([0, 0, 2000, 70]), 1e5 * y)
    stored = measured_units(raw, True)
    standard = as_warp(optax.tree.scale(0.3, stored)).points(raw)
    assert np.array_equal(standard.x[:, 0], x[:, 0])
    assert np.abs(standard.x).max() < 4 and np.all(np.std(standard.x[:, :3], 0) > 0.9)
    assert 0.2 < np.std(standard.y) <= 1 and abs(np.mean(standard.y)) < 1e-3


def test_an_unmeasured_margin_is_the_mean_energy_of_the_priors_own_gaussian():
    prior, generator = ebml_jax.ResidualPrior(form="gaussian"), np.random.default_rng(0)
    params = prior.init(KEY, np.zeros(3, np.float32)) | {"log_scale": np.float32([-0.2, 0.1, 0.0])}
    latents = generator.normal(size=(20_000, 3)) * np.exp(prior.log_scale(params))
    assert_close(prior.expected_energy(params), jax.vmap(prior, (None, 0))(params, latents).mean(), 0.02)


GENERATOR = np.random.default_rng(0)


def patient(key=None, level=0.0, visits=12):
    """A blood pressure against the year. It ignores its key, as a sampler of real data might."""
    x = GENERATOR.uniform(1990, 2020, (visits, 1))
    y = 120 + level + GENERATOR.normal(0, 10) + GENERATOR.normal(0.8, 0.3) * (x - 2005)
    y += GENERATOR.normal(0, 2, x.shape)
    points = ebml_jax.Points(np.float32(x), np.float32(y), np.ones(visits, bool))
    return Task(points.take(slice(-6)), points.take(slice(-6, None)))


@pytest.fixture(scope="module")
def trained():
    """With all the defaults, and the usual rate of Adam."""
    method, optimizer = EBML(MAML(network=Dense(16))), optax.adamw(3e-3, weight_decay=0.1)
    params = method.init(KEY, patient())

    @jax.jit
    def step(params, state, keys, tasks):
        gradient = jax.grad(lambda params: jax.vmap(method.loss, (None, 0, 0))(params, keys, tasks)[0].mean())
        updates, state = optimizer.update(gradient(params), state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(optimizer.init)(params)
    for keys in np.asarray(jax.random.split(jax.random.PRNGKey(0), (800, 8))):
        params, state = step(params, state, keys, stacked([patient() for _ in keys]))
    return method, params


@pytest.fixture(scope="module")
def model(trained):
    return ebml_jax.calibrate(*trained, lambda key: patient(visits=GENERATOR.integers(11, 13)), tasks=400)


def test_a_calibrated_model_covers_flags_and_predicts_as_its_method(trained, model):
    (support, query, *_), strange = (stacked([patient(level=each) for _ in range(200)]) for each in (0, 90))
    result = model.predict(support.x, support.y, query.x, adapt="never")
    assert ((result.mean - query.y) ** 2).mean() < 20  # The noise alone gives 4, and a task's mean 65.
    assert 0.86 < ((result.lower <= query.y) & (query.y <= result.upper)).mean() < 0.94
    assert result.is_ood.mean() < 0.1
    assert model.predict(*strange.support[:2], strange.query.x, adapt="never").is_ood.mean() > 0.9
    method, params = trained
    assert_close(result.mean[0], method.predict(params, KEY, row(support, 0), query.x[0]).mean)
    assert_close(result.ood_score[0], method.score(params, KEY, row(support, 0)), 0.01)


def test_a_calibrated_model_is_exported_and_not_saved(model, tmp_path):
    (x, y, _), query, *_ = patient()
    model.export(tmp_path / "model", adapt="never")
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes())).call(x, y, query.x)
    result = model.predict(x, y, query.x, adapt="never")
    for name in "mean", "lower", "ood_p_value":
        assert_close(exported[name], getattr(result, name), 0.003)
    for keep in functools.partial(model.save, tmp_path / "run"), functools.partial(pickle.dumps, model):
        with pytest.raises(UserError, match="export"):
            keep()
