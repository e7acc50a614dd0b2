"""NumPy in double precision, and a learner in closed form, for tests that work out a result by hand."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from ebml_jax.distributions import Gaussian
from ebml_jax.learners import Learner, Offsets, TaskState
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Task
from tests.small import with_junk

KEY = new_key(0)


def random_params(init, task, scale=0.5):
    """In the shapes that `init` gives. No value is 0 or 1, which would hide a missing term or factor."""
    generator = np.random.default_rng(1)
    shapes = jax.eval_shape(init, KEY, task)
    return jax.tree.map(lambda leaf: np.array(scale * generator.normal(size=leaf.shape)), shapes)


def padded(task):
    return Task(with_junk(task.support, (1,), 3.0), with_junk(task.query, (2,), 3.0))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def uniform(*shape):
    return np.random.default_rng(shape).uniform(size=shape)


def with_known_noise(function, *arguments):
    """Compiles and calls `function`, in which each draw is `normal` or `uniform` of its shape."""

    def draw_normal(key, shape=(), dtype=float):
        return jnp.asarray(normal(*shape), dtype)

    def draw_uniform(key, shape=(), dtype=float, minval=0.0, maxval=1.0):
        return jnp.asarray(minval + (maxval - minval) * uniform(*shape), dtype)

    with mock.patch.multiple(jax.random, normal=draw_normal, uniform=draw_uniform):
        return jax.device_get(jax.jit(lambda *given: function(*given))(*arguments))


def flatten(tree):
    """One vector, in the order of `ravel_pytree`, and the function that gives the tree back."""
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([np.size(leaf) for leaf in leaves])

    def unflatten(vector):
        parts = zip(leaves, ends, strict=True)
        return structure.unflatten(vector[end - np.size(v) : end].reshape(np.shape(v)) for v, end in parts)

    return np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float), unflatten


def slope(function, point, step=1e-5):
    """The gradient, by central differences."""
    vector, unflatten = flatten(point)
    steps = step * np.eye(len(vector))
    rises = [function(unflatten(vector + each)) - function(unflatten(vector - each)) for each in steps]
    return unflatten(np.array(rises) / (2 * step))


def assert_gradient(gradient, function, point, tolerance=2e-3):
    """Along one random direction within each array."""
    leaves, structure = jax.tree.flatten(point)
    for index, (path, ours) in enumerate(jax.tree.leaves_with_path(gradient)):
        direction, values = normal(*ours.shape), []
        for step in (1e-4, -1e-4):
            moved = [*leaves[:index], leaves[index] + step * direction, *leaves[index + 1 :]]
            values.append(function(structure.unflatten(moved)))
        measured = (values[0] - values[1]) / 2e-4
        np.testing.assert_allclose((ours * direction).sum(), measured, tolerance, 1e-4, err_msg=str(path))


def dense(params, x):
    return x @ params["kernel"] + params.get("bias", 0)


def mlp(params, x, context=None, film=None):
    for index in range(sum(name.startswith("layer_") for name in params)):
        x = dense(params[f"layer_{index}"], x)
        if context is not None and index == 0:
            x = x + dense(params["context"], context)
        if film is not None:
            x = x + x * film[index][0] + film[index][1]
        x = x * special.expit(x)
    return dense(params["output"], x) if "output" in params else x


def softplus(x):
    return np.logaddexp(x, 0)


def mean_and_std(outputs, floor=0.01):
    half = outputs.shape[-1] // 2
    return outputs[..., :half], floor + softplus(outputs[..., half:])


def nll(y, mean, std):
    """Of each row, under a diagonal Gaussian."""
    return -stats.norm.logpdf(y, mean, std).sum(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Level(Learner):
    """y ~ N(φ + x·tilt, exp(width)). φ is gain × the support set's mean y, and solutions are φ ∓ spread."""

    def init(self, key, task):
        inputs, targets = task.support.x.shape[-1], task.support.y.shape[-1]
        vectors = dict.fromkeys(("gain", "width", "spread"), jnp.ones(targets))
        return vectors | {"tilt": jnp.ones((inputs, targets))}

    def infer(self, params, key, support, offsets=None):
        moves = self.zero_offsets(params, support) if offsets is None else offsets
        latent = params["gain"] * support.mean(support.y) + moves.latent
        return TaskState(latent, params["tilt"] + moves.weights, params["spread"].sum())

    def solutions(self, params, key, support, count, offsets=None):
        state = self.infer(params, key, support, offsets)
        both = (state._replace(latent=state.latent + side * params["spread"]) for side in (-1, 1))
        return jax.tree.map(lambda *parts: jnp.stack(parts), *both)

    def predict(self, params, state, x):
        mean = state.latent + x @ state.weights
        return Gaussian(mean, jnp.broadcast_to(jnp.exp(params["width"]), mean.shape))

    def zero_offsets(self, params, support):
        return Offsets(jnp.zeros_like(params["gain"]), jnp.zeros_like(params["tilt"]))


def levels(params, y):
    """The latents of `Level`'s two solutions."""
    return params["gain"] * y.mean(0) + np.outer([-1, 1], params["spread"])
