"""Measures the calibration tasks at every support size."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ebml_jax.inference.calibration import Calibration, LearningCurve, Survey, plan_sizes
from ebml_jax.inference.far_off import Limits
from ebml_jax.task import Points, Task

QUERIES = 8
"""Residuals from each task at each size. More tasks add more than more queries would."""
NARROW = 16
"""Small sizes are measured with less padding, which is worth one more compilation."""


class Surveyed(NamedTuple):
    """The calibration tasks at each size, which begins with 0 unless they are of images."""

    sizes: np.ndarray
    weights: np.ndarray
    survey: Survey
    limits: Limits

    @property
    def curve(self) -> LearningCurve:
        return LearningCurve.of(self.sizes, self.weights, self.survey.errors)

    def calibration(self, step: int) -> Calibration:
        return Calibration.fit(self.sizes, self.weights, self.survey, step, self.limits)


def survey_every_size(survey: Callable[[Task], Survey], tasks: Task, of_images: bool) -> Surveyed:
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
        width = padded_width(size, support.mask.shape[1])
        if not support.mask[:, width:].any():
            support = jax.tree.map(lambda part: part[:, :width], support)
        return tasks._replace(support=support, query=points._replace(mask=spare).take(chosen))

    surveys = jax.tree.map(lambda *rows: np.stack(rows), *(survey(cut(size)) for size in sizes))
    # Pixels cannot leave their range.
    limits = Limits.fit(points)._replace(**{"inputs": np.float32(np.inf)} if of_images else {})
    return Surveyed(sizes, weights, surveys, limits)


def padded_width(size: int, most: int) -> int:
    return NARROW if size <= NARROW and most > 2 * NARROW else most


def first_points(support: Points, count: int) -> Points:
    """A batch of support sets, each with only its first `count` points."""
    return support._replace(mask=support.mask & (np.cumsum(support.mask, axis=-1) <= count))
