"""The one answer for tables, whichever predictor is behind it.

Prediction, the export and evaluation all get theirs here, for a batch of tasks in NumPy's arrays or JAX's.
"""

import dataclasses
from statistics import NormalDist
from typing import Any, NamedTuple, cast

import numpy as np

from ebml_jax.columns.schema import Schema
from ebml_jax.inference.far_off import SURELY_FAR, Span, half_width, ignorance
from ebml_jax.inference.replies import ADAPTATIONS, Forecast, Verdict
from ebml_jax.numerics.arrays import Array, namespace, taken
from ebml_jax.tables.adapting import OPTIONS, Auto, Belief, Options, Situation
from ebml_jax.tables.alarm.judging import Judge
from ebml_jax.tables.magnitudes import in_usual_magnitude
from ebml_jax.tables.process.model import Process
from ebml_jax.tables.rows import RowSets


class Solved(NamedTuple):
    """What is believed of the queries, in the task's own encoded units."""

    adaptation: Array
    """(tasks,): an index into `ADAPTATIONS`."""
    belief: Belief
    size: Array
    """(tasks,): the support rows that it stands on."""
    ignorance: Array
    """(tasks, queries, width): what is unknown besides, at queries far from all rows seen."""
    magnitude: Array
    """(tasks, 1, width): the task's labels over those that z gives. `belief.samples` include it."""

    def offset(self, residuals: Array, scores: Array) -> Array:
        """From the mean of z to a quantile, given that of the residuals and that of a standard normal."""
        std = self.belief.wide_std
        return residuals * std + scores * (namespace(std).hypot(std, self.ignorance) - std)

    def first(self, queries: int) -> "Solved":
        belief, unknown = taken((self.belief, self.ignorance), np.s_[..., :queries, :])
        return self._replace(belief=belief, ignorance=unknown)


@dataclasses.dataclass(frozen=True)
class TableAnswer:
    judge: Judge
    auto: Auto = Auto()
    adapts_under_prior: bool = True

    @property
    def schema(self) -> Schema:
        return self.judge.schema

    @property
    def span(self) -> Span:
        return self.judge.calibration.query_span(len(self.schema.layout.columns))

    def given(self, kin: Any) -> "TableAnswer":
        """For tasks with these relatives. Only the process has any."""
        if kin is None:
            return self
        predictor = cast(Process, self.judge.predictor).given(kin)
        return dataclasses.replace(self, judge=dataclasses.replace(self.judge, predictor=predictor))

    def doubtful(self, support: RowSets, verdict: Verdict) -> Array:
        """The tasks for which "auto" may differ from "never"."""
        return verdict.passes(self.auto.gate) & (support.size > 0)

    def surely_far(self, support: RowSets) -> Array:
        """The tasks that are far off whatever their score."""
        return self.judge.calibration.limits.excess(support.dense(self.schema.layout)).max(-1) > SURELY_FAR

    def in_usual_magnitude(self, support: RowSets, far_off: Array) -> tuple[RowSets, Array]:
        return in_usual_magnitude(self.schema.labels, support, far_off, self.judge.calibration.limits.targets)

    def situation(self, support: RowSets, far_off: Array) -> Situation:
        limits, layout = self.judge.calibration.limits, self.schema.layout
        dense = support.dense(layout)
        units = limits.units(dense, far_off, self.schema.labels.scalable)
        in_range = limits.into_range(dense, far_off, units)
        span = self.span.stretched(in_range, limits.inputs)
        in_range = in_range._replace(x=layout.with_dense(support.x, in_range.x))
        return Situation(in_range, (support.y - units.shift) / units.scale, units, span)

    def solve(self, support: RowSets, far_off: Array, x: Array, adapt: str) -> Solved:
        """With "auto", every one of these tasks counts as doubtful."""
        support, magnitude = self.in_usual_magnitude(support, far_off)
        xp, layout, situation = namespace(support.x), self.schema.layout, self.situation(support, far_off)
        queries = layout.with_dense(x, situation.span.clip(layout.dense(x)))
        options = Options(self.judge, self.auto)
        if adapt == "auto" and self.auto.folds:
            choice, belief = options.weighed(situation, queries, (magnitude != 1).any((1, 2)))
        else:
            name = "none" if adapt == "never" else "with prior"
            choice, belief = OPTIONS.index(name), options.by_predictor(situation, queries, adapt != "never")
        names = [
            "without prior" if name == "with prior" and not self.adapts_under_prior else name
            for name in OPTIONS
        ]
        adaptation = xp.asarray([ADAPTATIONS.index(name) for name in names])[choice]
        adaptation = xp.where(far_off & (adaptation == 0), ADAPTATIONS.index("into range"), adaptation)
        unknown = ignorance(situation.span.distance(layout.dense(x)))[..., None] * situation.units.scale
        size = situation.support.size
        factors = magnitude * self.judge.calibration.errors_at(size).factors[:, None]
        if not self.schema.labels.classes:
            belief = belief._replace(samples=belief.samples * factors[:, None])
        return Solved(adaptation, belief, size, unknown, magnitude)

    def interval(self, solved: Solved, level: float) -> tuple[Array, Array]:
        """The quantiles that leave half of the rest on each side. A class gets the ends of its indicator."""
        labels, belief = self.schema.labels, solved.belief
        errors, score = self.judge.calibration.errors_at(solved.size), NormalDist().inv_cdf(0.5 + level / 2)
        below, above = (errors.quantile(0.5 + side * level / 2)[:, None] for side in (-1, 1))
        if labels.classes or self.judge.calibration.errors is None:
            lower, upper = labels.interval(belief.mean, half_width(above, belief.wide_std, solved.ignorance))
        else:
            lower, upper = (
                labels.of(belief.mean + solved.offset(*end)) for end in ((below, -score), (above, score))
            )
        return solved.magnitude * lower, solved.magnitude * upper

    def forecast(self, solved: Solved, x: Array, level: float) -> Forecast:
        std = solved.magnitude * self.schema.labels.std(solved.belief.mean, solved.belief.std)
        in_range = self.span.distance(self.schema.layout.dense(x))[..., None] == 0
        return Forecast(solved.belief.samples, std, *self.interval(solved, level), in_range)
