"""Fits a classifier's temperatures on held-out tasks."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Array

from ebml_jax.energy.method import Method
from ebml_jax.energy.params import Params
from ebml_jax.inference.temperature import Temperatures, best_temperature
from ebml_jax.numerics.arrays import joined, taken
from ebml_jax.task import Key, Task

MOST_TASKS = 256
QUERIES_OF_A_CLASS = 2
"""A task's other queries become examples, since users often bring more of them than training had."""


def probabilities(method: Method, params: Params, key: Key, task: Task) -> Array:
    return method.predict(params, key, task.support, task.query.x).mean


def fit_temperatures(
    predict: Callable[[Params, Task], np.ndarray], params: Params, tasks: Task
) -> Temperatures:
    """`predict` gives the `probabilities` of a batch. The points of each task go round its classes."""
    tasks = taken(tasks, slice(MOST_TASKS))
    points, ways = joined([tasks.support, tasks.query], axis=1), tasks.support.y.shape[-1]
    most = max(points.mask.shape[1] // ways - QUERIES_OF_A_CLASS, tasks.support.mask.shape[1] // ways)
    examples, query = taken(points, np.s_[:, : most * ways]), taken(points, np.s_[:, most * ways :])
    shots, values = np.unique(np.minimum(2 ** np.arange(most.bit_length() + 1), most)), []
    for count in shots:
        support = examples._replace(mask=examples.mask & (np.arange(most * ways) < count * ways))
        predicted = predict(params, tasks._replace(support=support, query=query))
        usable = query.mask & np.isfinite(predicted).all(-1)
        values.append(best_temperature(predicted[usable], np.asarray(query.y[usable])))
    return Temperatures(shots, np.array(values))
