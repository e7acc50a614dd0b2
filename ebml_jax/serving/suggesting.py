"""Which of a task's unlabelled rows to label next.

By the law of total variance, a label y lowers the expected squared error at another row by the variance, over
y, of the prediction there. So each candidate is tried with two labels that it might get, and the one that
removes the most error is chosen. It then joins the support set with its likeliest label, so that the next
choice is not its neighbour. For a Gaussian process this is exact (Cohn, Ghahramani and Jordan, 1996).
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.data.columns import Numeric
from ebml_jax.data.schema import unpack_bits
from ebml_jax.data.targets import YesNo
from ebml_jax.inference.answer import Calibrated, Inference
from ebml_jax.inference.far_off import SURELY_FAR, clipped
from ebml_jax.inference.method import Trained
from ebml_jax.numerics.keys import new_key
from ebml_jax.serving.batching import SMALLEST_BUCKET, Question, bucket, padded
from ebml_jax.serving.programs import Programs
from ebml_jax.task import Points
from ebml_jax.training.runtime import float32_products

MOST_CANDIDATES = 64
"""Each choice is among so many random rows, which also stand in for all the others."""
MOST_SUPPORT = 128
CANDIDATES_AT_ONCE = 4


class Outlook(NamedTuple):
    """What labelling each candidate would do, in the units of `Likelihood.expected`."""

    errors: Float[Array, "candidates targets"]
    """The expected squared error now."""
    falls: Float[Array, "labelled candidates targets"]
    """By how much a label of the first lowers that of the second."""
    likeliest: Float[Array, "candidates width"]
    """Encoded labels."""


class Suggester:
    def __init__(self, inference: Inference, model: Calibrated, programs: Programs) -> None:
        self._outlook: Callable = programs.jit(functools.partial(outlook, inference), "outlook")
        self._model, self._most = model, min(MOST_SUPPORT, inference.method.learner.traits.most_support)

    def __call__(self, question: Question, count: int, seed: int) -> Iterator[tuple[int, float]]:
        """Places among the queries, each with the share of the squared error that its label should remove."""
        generator = np.random.default_rng(seed)
        rows = np.arange(len(question.x))
        rows = generator.permutation(rows) if len(rows) >= self._most else rows
        x, y, left = question.x[rows], question.y[rows], np.arange(len(question.queries))
        width = min(bucket(len(left), SMALLEST_BUCKET), MOST_CANDIDATES)
        for _ in range(min(count, len(left))):
            x, y = x[1 - self._most :], y[1 - self._most :]
            pool = np.sort(generator.permutation(left)[:MOST_CANDIDATES])
            room = min(bucket(len(x) + 1, SMALLEST_BUCKET), self._most)
            support = Points._make(padded(part, room) for part in (x, y, np.ones(len(x), bool)))
            candidates = padded(question.queries[pool], width)
            ahead = jax.device_get(self._outlook(self._model, np.int32(seed), support, candidates))
            shares = gains(ahead, len(pool), len(left))
            best = int(shares.argmax())
            yield int(pool[best]), float(shares[best])
            x, y = np.vstack([x, candidates[best]]), np.vstack([y, ahead.likeliest[best]])
            left = left[left != pool[best]]


def gains(ahead: Outlook, candidates: int, rows: int) -> np.ndarray:
    """The share of the error over all `rows` that a label removes: its own, and some of the rest."""
    errors, falls = np.float64(ahead.errors[:candidates]), np.float64(ahead.falls[:candidates, :candidates])
    others = (1 - np.eye(candidates))[..., None] * (rows - 1) / max(candidates - 1, 1)
    removed = (others * np.minimum(falls, errors)).sum(1) + errors
    return (removed / np.maximum((others * errors).sum(1) + errors, 1e-300)).mean(-1)


@float32_products()
def outlook(inference: Inference, model: Calibrated, seed: Array, support: Points, x: Array) -> Outlook:
    """The last row of `support` must be padding."""
    method, schema, (trained, calibration) = inference.method, inference.schema, model
    likelihood, limits = method.learner.likelihood, calibration.limits
    support = support._replace(x=unpack_bits(support.x, schema.bits))
    support, _ = limits.into_range(support, limits.excess(support).max() > SURELY_FAR, likelihood.scalable)
    x = clipped(unpack_bits(x, schema.bits), limits.inputs)

    def moments(points: Points) -> tuple[Array, Array]:
        def of_member(member: Trained) -> tuple[Array, Array]:
            solution = method.solve(member.params, new_key(seed), points)
            return method.moments(member.params, solution, points.size, x)

        means, stds = trained.over_members(of_member)
        return means.mean((0, 1)), jnp.sqrt((stds**2).mean(0) + means.mean(1).var(0))

    def predictions(row: Array, label: Array) -> Array:
        more = jax.tree.map(
            lambda old, new: old.at[-1].set(new), support, Points(row, label, jnp.array(True))
        )
        return likelihood.expected(*moments(more))

    def change(candidate: tuple[Array, Array]) -> Array:
        first, second = jax.vmap(predictions, (None, 0))(*candidate)
        return first - second

    mean, std = moments(support)
    ends = np.cumsum([target.width for target in schema.targets])[:-1]
    each = map(_possible_labels, schema.targets, *(jnp.split(part, ends, -1) for part in (mean, std)))
    labels, chances, likeliest = (jnp.concatenate(parts, -1) for parts in zip(*each, strict=True))
    changes = jax.lax.map(change, (x, labels), batch_size=CANDIDATES_AT_ONCE)
    errors, falls = likelihood.label_std(mean, std) ** 2, (chances * (1 - chances))[:, None] * changes**2
    if getattr(likelihood, "classes", ()):
        errors, falls = errors.sum(-1, keepdims=True), falls.sum(-1, keepdims=True)
    return Outlook(*map(jnp.nan_to_num, (errors, falls, likeliest)))


def _possible_labels(target: Numeric, mean: Array, std: Array) -> tuple[Array, Array, Array]:
    """Two encoded labels for each row, the chance of the first, and the likeliest label."""
    if not isinstance(target, YesNo):
        return jnp.stack([mean + std, mean - std], 1), jnp.full_like(mean, 0.5), mean
    chances: Any = target.expected(mean, std)
    chances = jnp.hstack([1 - chances, chances]) if chances.shape[-1] == 1 else chances
    top, classes = jax.lax.top_k(chances, 2)
    labels = target.encode(cast(Any, classes.astype(mean.dtype)))
    return labels, top[:, :1] / top.sum(-1, keepdims=True), labels[:, 0]
