"""How much each input matters: the rise in the error on held-out tasks when its values are another task's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ebml_jax.columns.inputs import Molecule
from ebml_jax.columns.schema import Schema
from ebml_jax.evaluation.metrics import half_width
from ebml_jax.numerics.arrays import taken
from ebml_jax.numerics.dealing import group_numbers

TASKS_IN_ALL = 640
FEWEST_TASKS, MOST_TASKS = 64, 160
"""For each input."""


class Importance(NamedTuple):
    input: str
    importance: float
    """The rise as a share of the error: 1 says that it doubles."""
    importance_ci95: float


def importances(schema: Schema, tasks: Any, errors_of: Callable[[Any], np.ndarray]) -> list[Importance]:
    """The largest first. `tasks` have a support, a query and a group. `errors_of` gives their errors."""
    count = np.clip(TASKS_IN_ALL // len(schema.inputs), FEWEST_TASKS, MOST_TASKS)
    tasks = taken(tasks, slice(count))
    errors = errors_of(tasks)
    donated, shots = donated_rows(tasks), tasks.support.x.shape[1]
    found = []
    for column, features in zip(schema.inputs, features_of_inputs(schema, donated.shape[-1]), strict=True):
        support, query = tasks.support.x.copy(), tasks.query.x.copy()
        support[..., features], query[..., features] = np.split(donated[..., features], [shots], axis=1)
        changed = tasks._replace(
            support=tasks.support._replace(x=support), query=tasks.query._replace(x=query)
        )
        found.append(Importance(column.name, *_rise(errors, errors_of(changed), tasks.group)))
    return sorted(found, key=lambda each: -each.importance)


def donated_rows(tasks: Any) -> np.ndarray:
    """For each row of a task, a random row of one other task.

    With a single donor, an input that is constant within tasks stays so. Shuffling all rows would make it
    vary, and the model would be blamed for tasks that cannot occur.
    """
    generator, groups = np.random.default_rng(0), group_numbers(np.asarray(tasks.group))
    x = np.concatenate([tasks.support.x, tasks.query.x], axis=1)
    real = np.concatenate([tasks.support.mask, tasks.query.mask], axis=1)
    donors = ((groups[:, None] != groups) + generator.random((len(x), len(x)))).argmax(1)
    return np.stack(
        [x[donor, np.resize(generator.permutation(real[donor].nonzero()[0]), x.shape[1])] for donor in donors]
    )


def features_of_inputs(schema: Schema, width: int) -> list[np.ndarray]:
    """Each input's places in an encoded row of this width, whether or not its fingerprint is packed."""
    ends, layout = np.cumsum(schema.dense_widths), schema.layout
    places = np.split(np.arange(ends[-1]), ends[:-1])
    for code, column in enumerate(schema.with_codes):
        places[column] = np.append(places[column], ends[-1] + code)
    if isinstance(schema.inputs[-1], Molecule):
        places[-1] = np.append(places[-1], np.arange(ends[-1] + len(layout.levels) + layout.relations, width))
    return places


def _rise(before: np.ndarray, after: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    def rise(weights: np.ndarray) -> float:
        return float(weights @ (after - before) / max(weights @ before, 1e-30))

    figures = np.nan_to_num([rise(np.ones(len(before))), half_width(rise, np.asarray(groups))])
    return float(figures[0]), float(figures[1])
