"""One task's calibrated answer. Prediction, the export and evaluation all get theirs here."""

import dataclasses
import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ebml_jax.data import Schema
from ebml_jax.energy.adaptation import Solution, Warp
from ebml_jax.energy.tasks.statistics import Statistics
from ebml_jax.inference.alarm import Subsets, Verdict, assess, assess_inputs
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.fallback import FORECAST_STRICTNESS, learners_margin, own_errors, without_outlier
from ebml_jax.inference.far_off import Limits, beyond, clipped, stretched
from ebml_jax.inference.method import Method, Trained
from ebml_jax.inference.selection import Selection
from ebml_jax.inference.task_models import MOST_ROWS, TaskModels
from ebml_jax.task import Points, Scalar

ALPHA = 0.05
LEVEL = 0.9
ONE_SIGMA = 0.6827
MODES = ("auto", "never", "always")
ADAPTATIONS = ("none", "with prior", "without prior", "into range", "without outlier", "task mean", "task GP")
TASK_MEAN = ADAPTATIONS.index("task mean")
FURTHEST = 1e6
"""Queries and predictions are clipped to this, in a learner's units, so that their squares stay finite."""
WIDEST_EXPONENT = 2.0
"""A count's or an amount's mean explodes with its spread. That is held to this, in encoded units."""


class Calibrated(NamedTuple):
    trained: Trained
    calibration: Calibration

    def member(self, number: int) -> "Calibrated":
        return self._replace(trained=self.trained.member(number))

    def to_bytes(self) -> bytes:
        """All that the checkpoint lacks."""
        return self.calibration.to_bytes(self.calibration.alarm and self.trained.task_energy)

    @staticmethod
    def from_bytes(trained: Trained, stored: bytes, limits: Limits) -> "Calibrated":
        calibration, task_energy = Calibration.from_bytes(stored, limits)
        return Calibrated(trained.with_task_energy(task_energy) if task_energy else trained, calibration)


class Choice(NamedTuple):
    """How a task is solved. The fields are `Answer`'s, and the mask of the support rows that count."""

    adaptation: Any
    solutions: Solution
    widening: Any
    mask: Bool[Array, " points"]


class Answer(NamedTuple):
    verdict: Verdict
    doubtful: Bool[Array, ""]
    """Whether adapt="auto" considers adapting it. If not, "auto" gives what "never" gives."""
    adaptation: Int[Array, ""]
    """An index into `ADAPTATIONS`."""
    solutions: Solution
    """One for each member, in the units of the support set after `units`."""
    units: Warp
    size: Int[Array, ""]
    """The support rows that the solution stands on."""
    widening: Scalar
    """How much wider than usual the intervals must be, by the support rows that were left out."""
    span: Float[Array, "2 *inputs"]
    """The inputs at which the solution holds: those of training, and of the support set."""
    largest_label: Scalar
    """In size, over training and the support set."""
    support: Points | None = None
    """What the task's own mean and Gaussian process stand on, if they may answer."""


class Forecast(NamedTuple):
    """In the units of `Likelihood.expected`."""

    samples: Float[Array, "solutions queries targets"]
    std: Float[Array, "queries targets"]
    lower: Float[Array, "queries targets"]
    upper: Float[Array, "queries targets"]
    in_range: Bool[Array, "queries 1"]

    def decoded(self, schema: Schema) -> dict[str, Any]:
        """In the data's own units, as NumPy or JAX arrays like these."""
        samples, lower, upper = map(schema.decode_targets, (self.samples, self.lower, self.upper))
        mean = samples.mean(0)
        # The mean of a skewed or whole-numbered label may lie outside its likely values.
        ends = {"lower": lower.clip(max=mean), "upper": upper.clip(min=mean)}
        return {
            "mean": mean,
            **ends,
            "std": self.std * schema.target_scale,
            "samples": samples,
            "in_range": self.in_range[:, 0] > 0,
        }


@dataclasses.dataclass(frozen=True)
class Inference:
    method: Method
    selection: Selection = Selection()
    schema: Schema = Schema.plain(1, 1)

    @property
    def time(self) -> int | None:
        """The encoded input that orders a task's rows, if one does."""
        return self.schema.layout.time if self.schema.time else None

    @functools.cached_property
    def statistics(self) -> Statistics:
        return Statistics(self.schema)

    def task_models(self, model: Calibrated) -> TaskModels:
        scalable = self.method.learner.likelihood.scalable
        return TaskModels(self.schema.layout, model.calibration.relevance, scalable)  # type: ignore[arg-type]

    def answer(
        self,
        adapt: str,
        model: Calibrated,
        key: PRNGKeyArray,
        support: Points,
        subsets: Subsets | None = None,
    ) -> Answer:
        """Scores the task, and solves it as `adapt` says.

        Under `vmap`, "auto" does all its work for every task. So a batch is first answered with "never", and
        only its doubtful tasks again, with `selection.mode`.
        """
        verdict = assess(self.method, self.statistics, *model, key, support, subsets, self.time)
        return self.solve(adapt, model, key, support, verdict)

    def solve(
        self, adapt: str, model: Calibrated, key: PRNGKeyArray, support: Points, verdict: Verdict
    ) -> Answer:
        """`answer` for a task that has been scored."""
        method, learner, (trained, calibration) = self.method, self.method.learner, model
        doubtful, given = self.selection.considers(verdict) & (support.size > 0), support.size
        support, units = calibration.limits.into_range(support, verdict.far_off, learner.likelihood.scalable)
        support = support.at_most(learner.traits.most_support)

        def plain() -> Choice:
            solve = functools.partial(method.solve, key=key, support=support, like_adapted=adapt == "auto")
            return Choice(0, trained.over_members(lambda member: solve(member.params)), 1.0, support.mask)

        if adapt == "auto":
            choice = jax.lax.cond(doubtful, lambda: self.choose(model, key, support, verdict, given), plain)
        elif adapt == "always":
            solutions = trained.over_members(lambda member: method.adapt(member, key, support))
            usual_way, *_ = method.margins(trained)
            choice = Choice(ADAPTATIONS.index(usual_way), solutions, 1.0, support.mask)
        else:
            choice = plain()
        only_moved = verdict.far_off & (choice.adaptation == 0)
        adaptation = jnp.where(only_moved, ADAPTATIONS.index("into range"), choice.adaptation)
        support = support._replace(mask=choice.mask)
        own = support.at_most(MOST_ROWS) if adapt == "auto" and self.selection.falls_back else None
        widening = jnp.fmax(choice.widening, 1).clip(max=FURTHEST)
        span = stretched(calibration.query_span, support, calibration.limits.inputs)
        largest = jnp.abs(support.y).max(where=support.mask[:, None], initial=calibration.limits.targets)
        solved = choice.solutions, units, support.size, widening, span, largest, own
        return Answer(verdict, doubtful, adaptation, *solved)

    def choose(
        self, model: Calibrated, key: PRNGKeyArray, support: Points, verdict: Verdict, given: Array
    ) -> Choice:
        """What "auto" does with a doubtful task, which had `given` rows before far-off ones were left out."""
        method, selection, (trained, calibration) = self.method, self.selection, model
        likelihood, rows = method.learner.likelihood, support.size
        if selection.falls_back:
            support = support._replace(mask=without_outlier(method, trained.member(0), key, support))
        if selection.falls_back and self.time is not None:
            selection = dataclasses.replace(selection, tolerance=selection.tolerance / FORECAST_STRICTNESS)
        way, trial = selection.choose(method, trained, key, support)
        names = jnp.array([ADAPTATIONS.index(name) for name in ("none", *method.margins(trained))])
        usual_residual = calibration.at(support.size).width(ONE_SIGMA).mean()
        if likelihood.has_intervals and not likelihood.continuous:
            usual_residual = jnp.maximum(usual_residual, 0.5)  # Most whole numbers may have none.
        adaptation, widening = names[way], trial.residual / usual_residual
        if selection.falls_back:
            only_dropped = (adaptation == 0) & (support.size < rows)
            adaptation = jnp.where(only_dropped, ADAPTATIONS.index("without outlier"), adaptation)
            some = support.at_most(MOST_ROWS)
            errors = own_errors(self.task_models(model), likelihood, some, selection.folds)
            lost_rows, forecasts = support.size < given, self.time is not None
            margin = learners_margin(verdict.evidence, len(self.schema.inputs), lost_rows, forecasts)
            errors = errors[:1] if forecasts else errors  # Past its last row, the process knows no trend.
            # The task's own models would take a bound for a label.
            exact = support.sum(jnp.abs(self.schema.layout.relation(support.x))).sum() == 0
            falls_back = exact & (support.size > 1) & ~(trial.error < margin * errors.min())
            adaptation = jnp.where(falls_back, TASK_MEAN + errors.argmin(), adaptation)
            # About the ratio of Student's quantiles to a Gaussian's.
            widening = jnp.where(falls_back, 1 + 1.5 / support.size, widening)
        return Choice(adaptation, trial.solution, widening, support.mask)

    def assess_inputs(self, model: Calibrated, x: Array, size: Array) -> Verdict:
        return assess_inputs(self.statistics, *model, x, size)

    def queries(self, answer: Answer, x: Array) -> Array:
        """A network's output means nothing far from its data, so it is asked at the edge instead."""
        return clipped(jnp.clip(x, *answer.span).astype(x.dtype), FURTHEST)

    def moments(self, model: Calibrated, answer: Answer, x: Array) -> tuple[Array, Array]:
        """The mean of each member's each solution, and the standard deviation of them all, in encoded units.

        Where the learner's are not finite, the mean of all targets and their range stand in.
        """
        x = self.queries(answer, x)
        means, stds = model.trained.over_members(
            lambda member, solution: self.method.moments(member.params, solution, answer.size, x),
            answer.solutions,
        )
        if answer.support is not None:
            own = self.task_models(model).moments(answer.support, x)
            mean, variance = (part[(answer.adaptation - TASK_MEAN).clip(0)] for part in own)
            falls_back = answer.adaptation >= TASK_MEAN
            means, stds = jnp.where(falls_back, mean, means), jnp.where(falls_back, jnp.sqrt(variance), stds)
        means = clipped(jnp.where(jnp.isfinite(means), means, 0), FURTHEST)
        std, means = jnp.sqrt((stds**2).mean(0) + means.mean(1).var(0)), means.reshape(-1, *means.shape[2:])
        std = jnp.fmin(std, jnp.maximum(model.calibration.limits.targets, jnp.abs(means).max(0)))
        if (exponential := self.method.learner.likelihood.exponential).any():
            means = clipped(means, answer.largest_label, exponential)
            std = clipped(std, WIDEST_EXPONENT, exponential)
        chex.assert_equal_shape_suffix([means, std], 2)
        return answer.units.restore(means), std * jnp.exp(answer.units.y_log_scale)

    def ignorance(self, answer: Answer, x: Array) -> Array:
        """Outside its span the model knows no more than the spread of all targets, which is about 1."""
        distance = beyond(x, answer.span)[:, None].clip(max=FURTHEST)
        return jnp.where(distance > 0, 1 + jnp.log1p(distance), 0) * jnp.exp(answer.units.y_log_scale)

    def forecast(
        self, model: Calibrated, answer: Answer, x: Array, level: Scalar | float = LEVEL
    ) -> Forecast:
        likelihood, (means, std) = self.method.learner.likelihood, self.moments(model, answer, x)
        width = 1 if likelihood.categorical else model.calibration.at(answer.size).width(level)
        ignorance = self.ignorance(answer, x)
        half_width = width * jnp.hypot(answer.widening * std, ignorance)
        half_width = jnp.where(ignorance > 0, jnp.maximum(half_width, ignorance), half_width)
        in_range = beyond(x, model.calibration.query_span)[:, None] == 0
        samples, ends = likelihood.expected(means, std), likelihood.interval(means.mean(0), half_width)
        numbers = samples, likelihood.label_std(means.mean(0), std), *ends
        return Forecast._make([*map(jnp.nan_to_num, numbers), in_range])
