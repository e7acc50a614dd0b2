"""Tells users what is unusual in their tasks, by the names of their own rows and columns."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from ebml_jax.inference.calibration import at_most
from ebml_jax.inference.replies import ALPHA, Reply
from ebml_jax.numerics.arrays import special
from ebml_jax.tables.alarm.reasons import far_values, out_of_range, reason
from ebml_jax.tables.alarm.statistics import Statistics
from ebml_jax.tables.arguments import Arrays
from ebml_jax.tables.calibration import TableCalibration

MOST_TASKS_TOLD = 10

Place = Callable[[int, bool, int], str]
"""Names a row, from its task's number, whether it is a query, and its own number."""

_log = logging.getLogger(__name__)


def is_beyond_chance(p_values: np.ndarray, chance: float = ALPHA) -> bool:
    """Whether familiar tasks would have so many alarms with at most this `chance`."""
    flagged = int(at_most(p_values, ALPHA).sum())
    return flagged > 0 and bool(at_most(special().bdtrc(flagged - 1, len(p_values), ALPHA), chance))


@dataclasses.dataclass(frozen=True)
class Explainer:
    statistics: Statistics
    calibration: TableCalibration
    tasks: Sequence[Arrays]
    place: Place

    def reason(self, number: int, reply: Reply) -> str:
        task = self.tasks[number]
        unlabelled = not len(task.support.x)
        rows, place = (
            task.queries if unlabelled else task.support.x,
            functools.partial(self.place, number, unlabelled),
        )
        return reason(
            self.statistics, self.calibration, reply.verdict, reply.evidence, rows, task.support.y, place
        )

    def warn_of_far_values(self, replies: Sequence[Reply]) -> None:
        is_far = (reply.verdict.far_off or not reply.forecast.in_range.all() for reply in replies)
        far = [number for number, each in enumerate(is_far) if each]
        for number in far[:MOST_TASKS_TOLD]:
            self._warn_of_task(number, bool(replies[number].verdict.far_off))
        if len(far) > MOST_TASKS_TOLD:
            _log.warning("Warning: %s more tasks have such values.", f"{len(far) - MOST_TASKS_TOLD:,}")

    def _warn_of_task(self, number: int, far_off: bool) -> None:
        """Names the first such row of each column."""
        schema, task = self.statistics.schema, self.tasks[number]
        of_support = (
            dict(far_values(schema, self.calibration.limits, task.support.x, task.support.y))
            if far_off
            else {}
        )
        for column, rows in (dict(out_of_range(schema, self.calibration, task.queries)) | of_support).items():
            where = self.place(number, column not in of_support, rows[0])
            more = f", as in {len(rows) - 1:,} more rows of this task" if len(rows) > 1 else ""
            message = "Warning: %s: %s is far outside anything seen in training%s."
            _log.warning(message, where, schema.columns[column].name, more)
