"""A benchmark's own published test, whose tasks have any number of queries."""

import collections
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from ebml_jax.columns.schema import unpack_bits
from ebml_jax.data.base import Figure, Predict
from ebml_jax.energy.method import Method
from ebml_jax.energy.params import Params
from ebml_jax.energy.solution import Solution
from ebml_jax.evaluation.metrics import mean_metric
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Points

QUERIES_AT_ONCE = 160


def plain_predictor(method: Method, params: Params, bits: int) -> Predict:
    """The learner's answer, with nothing adapted. The support sets share the work on their queries."""

    @jax.jit
    def solve(params: Params, supports: Points) -> Solution:
        supports = supports._replace(x=unpack_bits(supports.x, bits))
        return jax.vmap(lambda support: method.solve(params, new_key(0), support))(supports)

    @jax.jit
    def expected(params: Params, solutions: Solution, sizes: Array, x: Array) -> Array:
        def one(solution: Solution, size: Array) -> Array:
            moments = method.moments(params, solution, size, unpack_bits(x, bits))
            return method.learner.likelihood.expected(*moments).mean(0)

        return jax.vmap(one)(solutions, sizes)

    params = jax.device_put(params)

    def predict(supports: Points, x: np.ndarray) -> np.ndarray:
        solutions, blocks = solve(params, supports), -(-len(x) // QUERIES_AT_ONCE)
        padded = np.resize(x, (blocks, QUERIES_AT_ONCE, x.shape[-1]))
        parts = [expected(params, solutions, supports.mask.sum(-1), block) for block in padded]
        return np.concatenate(parts, axis=1)[:, : len(x)]

    return predict


def means_over_tasks(figures: Sequence[Figure]) -> dict[str, float]:
    by_metric, means = collections.defaultdict(list), dict[str, float]()
    for figure in figures:
        by_metric[figure.metric].append(figure.value)
    for name, values in by_metric.items():
        means |= mean_metric(name, np.array(values), np.arange(len(values)))
    return means
