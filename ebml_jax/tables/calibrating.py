"""Calibrates intervals and alarms on tasks that the fit never saw, cut to every support size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.inference.calibration import Calibration, LearningCurve, Survey, plan_sizes
from ebml_jax.inference.far_off import Limits, Span
from ebml_jax.inference.replies import finite
from ebml_jax.inference.task_models import input_relevance
from ebml_jax.numerics.arrays import joined, masked_mean, stacked, taken
from ebml_jax.tables.alarm.evidence import Observed, combined, observe
from ebml_jax.tables.alarm.examples import Examples
from ebml_jax.tables.alarm.statistics import Statistics
from ebml_jax.tables.alarm.training import AlarmTrainer
from ebml_jax.tables.calibration import TableCalibration
from ebml_jax.tables.cross_fitting import CrossFit
from ebml_jax.tables.episodes import draw_episodes, with_labels
from ebml_jax.tables.error_shape import ErrorShape, Misses
from ebml_jax.tables.errors import Errors
from ebml_jax.tables.rows import Episodes, SplitTable

QUERIES = 8
"""Residuals from each task at each size. More tasks add more than more queries would."""


DRAWS_OF_A_TASK = 4
"""A p-value counts each task once, so more support sets of the same few tasks would add little."""


class Calibrated(NamedTuple):
    calibration: TableCalibration
    curve: LearningCurve
    faults: Callable[[int], dict[str, float]]
    """For a support size, the shares of faults that the alarm flags. Only a report asks for them."""


def calibrate(table: SplitTable, fit: CrossFit, settings: Evaluation, step: int = 0) -> Calibrated:
    """`step` is that of the checkpoint, if the predictor was trained."""
    schema, train, random = table.schema, table.parts["train"], np.random.default_rng(settings.seed)
    held_out = table.parts["calibration"]
    count = min(settings.calibration_tasks, DRAWS_OF_A_TASK * max(len(held_out.starts), 100))
    tasks = draw_episodes(random, held_out, count, table.most_shots, QUERIES)
    sizes, weights = plan_sizes(tasks.support.size, tasks.group)
    sizes, weights = np.append(0, sizes), np.vstack([weights[0], weights])
    examples, errors = Examples(Statistics(schema), train, table.families()), Errors.of(table)

    def survey(member: int, own: Episodes) -> tuple[Survey, Observed | None, Misses]:
        predictor, (support, query, _) = fit.member(member), own
        (means, std), left_out = taken((predictor.predict(support, query.x), predictor.left_out(support)), 0)
        total, prior, rows = finite((left_out.total, left_out.prior, left_out.energies))
        residuals = schema.labels.residuals(means.mean(0), std, *query)
        error = errors.headline(schema.labels.expected(means, std).mean(0), query)
        observed = (
            observe(examples.statistics, examples.profile, support, left_out)
            if settings.task_energy
            else None
        )
        misses = Misses.of(schema.labels, means.mean(0), std, query)
        return Survey(total, prior, masked_mean(rows, support.mask, -1), residuals, error), observed, misses

    progress = tqdm(sizes, "Calibrating", delay=3, disable=None, leave=False)
    cuts = (with_labels(tasks, size, QUERIES) for size in progress)
    surveys, observed, misses = zip(*(fit.out_of_fold(survey, cut, tasks.group) for cut in cuts), strict=True)
    surveyed = stacked(list(surveys))
    limits = Limits.fit(joined([tasks.support, tasks.query], axis=1).dense(schema.layout))
    by_size = Calibration.fit(sizes, weights, surveyed, step, limits)
    by_size = by_size._replace(relevance=input_relevance(schema.layout, tasks.support))
    span = np.array(Span.around(schema.layout.dense(train.x)), np.float32)
    shape = None if schema.labels.classes else ErrorShape.fit(schema.labels, misses, weights, tasks.group)
    calibration = TableCalibration(by_size, fit.members_of(tasks.group), span, errors=shape)
    curve = LearningCurve.of(sizes, weights, surveyed.errors)
    if not settings.task_energy:
        return Calibrated(calibration, curve, lambda _: {})

    trainer = AlarmTrainer(examples, fit, settings.seed)
    alarm, parts = trainer.calibrate(by_size, list(observed[1:]), tasks.group)
    by_size = by_size._replace(scores=combined(parts).astype(np.float32))
    faults = functools.partial(trainer.faults, alarm, by_size, parts, table.parts["test"])
    return Calibrated(calibration._replace(by_size=by_size, alarm=alarm), curve, faults)
