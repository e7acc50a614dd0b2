"""Measures the calibration tasks at every support size."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ebml_jax.inference.calibration import Calibration, Survey, plan_sizes
from ebml_jax.inference.far_off import Limits
from ebml_jax.task import Points, Task

QUERIES = 8
"""Residuals from each task at each size. More tasks add more than more queries would."""
NARROW = 16
"""Small sizes are measured with less padding, which is worth one more compilation."""


class LearningCurve(NamedTuple):
    """The error at each support size, on the tasks that are large enough for all of them."""

    sizes: np.ndarray
    errors: np.ndarray
    tasks: int


def calibrate(
    survey: Callable[[Task], Survey], tasks: Task, step: int, of_images: bool, members: np.ndarray | None
) -> tuple[Calibration, LearningCurve]:
    """`tasks` are NumPy arrays, with support rows in the order in which they would be labelled."""
    sizes, weights = plan_sizes(np.asarray(tasks.support.mask).sum(-1), np.asarray(tasks.group))
    if not of_images:
        sizes, weights = np.append(0, sizes), np.vstack([weights[0], weights])
    points = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), tasks.support, tasks.query)
    shuffled = np.random.default_rng(0).random(points.mask.shape)

    def cut(size: int) -> Task:
        support = first_points(tasks.support, size)
        # Support rows that this size leaves over are queries too: a small task has hardly any others.
        spare = np.concatenate([tasks.support.mask & ~support.mask, tasks.query.mask], axis=1)
        chosen = np.arange(len(spare))[:, None], np.argsort(shuffled - spare)[:, :QUERIES]
        if sizes[-1] > 2 * NARROW and not support.mask[:, NARROW:].any():
            support = jax.tree.map(lambda part: part[:, :NARROW], support)
        return tasks._replace(support=support, query=points._replace(mask=spare).take(chosen))

    surveys = jax.tree.map(lambda *rows: np.stack(rows), *(survey(cut(size)) for size in sizes))
    # Pixels cannot leave their range.
    limits = Limits.fit(points)._replace(**{"inputs": np.float32(np.inf)} if of_images else {})
    curve = LearningCurve(sizes, np.average(surveys.errors, 1, weights[-1]), round(weights[-1].sum()))
    return Calibration.fit(sizes, weights, surveys, step, limits, members), curve


def first_points(support: Points, count: int) -> Points:
    """A batch of support sets, each with only its first `count` points."""
    return support._replace(mask=support.mask & (np.cumsum(support.mask, axis=-1) <= count))
