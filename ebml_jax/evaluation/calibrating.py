"""Measures the calibration tasks at every support size."""

import jax
import jax.numpy as jnp
import numpy as np

from ebml_jax.distributions import mixture_std
from ebml_jax.inference.calibration import Calibration, Survey, plan_sizes
from ebml_jax.inference.far_off import Limits
from ebml_jax.inference.method import Method, Trained
from ebml_jax.task import Key, Points, Task
from ebml_jax.training.mesh import KeyedMap

QUERIES = 8
"""Residuals from each task at each size. More tasks add more than more queries would."""
NARROW = 16
"""Small sizes are measured with less padding, which is worth one more compilation."""


def survey_task(method: Method, trained: Trained, key: Key, task: Task) -> Survey:
    support, query = task[:2]
    total, rows, prior = method.energies(trained, key, support)
    predicted = method.infer(trained.params, key, support).predict(method.learner, trained.params, query.x)
    residuals = jnp.abs(query.y - predicted.mean.mean(0)) / mixture_std(predicted)
    return Survey(total, prior, support.mean(rows), jnp.where(query.mask[:, None], residuals, jnp.nan))


def calibrate(survey: KeyedMap, trained: Trained, tasks: Task, step: int, of_images: bool) -> Calibration:
    """`survey` maps `survey_task`. `tasks` are NumPy arrays, with support rows in random order."""
    sizes, weights = plan_sizes(np.asarray(tasks.support.mask).sum(-1), np.asarray(tasks.group))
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

    surveys = [survey(trained, cut(size)) for size in sizes]
    # Pixels cannot leave their range.
    limits = Limits.fit(points)._replace(**{"inputs": np.float32(np.inf)} if of_images else {})
    return Calibration.fit(sizes, weights, jax.tree.map(lambda *rows: np.stack(rows), *surveys), step, limits)


def first_points(support: Points, count: int) -> Points:
    """A batch of support sets, each with only its first `count` points."""
    return support._replace(mask=support.mask & (np.cumsum(support.mask, axis=-1) <= count))
