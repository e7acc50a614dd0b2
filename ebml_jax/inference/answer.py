"""One task's calibrated answer by a trained method. Prediction, the export and evaluation all call it."""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ebml_jax.columns.schema import Schema
from ebml_jax.energy.method import Method
from ebml_jax.energy.params import Params
from ebml_jax.energy.solution import Solution, Warp
from ebml_jax.inference.alarm import Subsets, assess
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.fallback import MARGIN_WITHOUT_OUTLIERS, own_errors, without_outlier
from ebml_jax.inference.far_off import FURTHEST, Span, clipped, half_width, ignorance
from ebml_jax.inference.replies import ADAPTATIONS, LEVEL, ONE_SIGMA, WIDEST_EXPONENT, Forecast, Verdict
from ebml_jax.inference.selection import Selection
from ebml_jax.inference.task_models import MOST_ROWS, TaskModels
from ebml_jax.task import Key, Points, Scalar

TASK_MEAN = ADAPTATIONS.index("task mean")


class Calibrated(NamedTuple):
    params: Params
    calibration: Calibration


class Choice(NamedTuple):
    """How a task is solved. The fields are `Answer`'s, and the mask of the support rows that count."""

    adaptation: Any
    solution: Solution
    widening: Any
    mask: Bool[Array, " points"]


class Answer(NamedTuple):
    verdict: Verdict
    doubtful: Bool[Array, ""]
    """Whether adapt="auto" considers adapting it. If not, "auto" gives what "never" gives."""
    adaptation: Int[Array, ""]
    """An index into `ADAPTATIONS`."""
    solution: Solution
    """In the units of the support set after `units`."""
    units: Warp
    size: Int[Array, ""]
    """The support rows that the solution stands on."""
    widening: Scalar
    """How much wider than usual the intervals must be, by the support rows that were left out."""
    span: Span
    """The inputs at which the solution holds: those of training, and of the support set."""
    largest_label: Scalar
    """In size, over training and the support set."""
    support: Points | None = None
    """What the task's own mean and Gaussian process stand on, if they may answer."""


@dataclasses.dataclass(frozen=True)
class Inference:
    method: Method
    selection: Selection = Selection()
    schema: Schema = Schema.plain(1, 1)

    def task_models(self, model: Calibrated) -> TaskModels:
        scalable = self.method.learner.likelihood.scalable
        return TaskModels(self.schema.layout, model.calibration.relevance, scalable)

    def answer(
        self, adapt: str, model: Calibrated, key: Key, support: Points, subsets: Subsets | None = None
    ) -> Answer:
        """Scores the task, and solves it as `adapt` says.

        Under `vmap`, "auto" does all its work for every task. So a batch is first answered with "never", and
        only its doubtful tasks again, with `selection.mode`.
        """
        return self.solve(adapt, model, key, support, assess(self.method, *model, key, support, subsets))

    def solve(self, adapt: str, model: Calibrated, key: Key, support: Points, verdict: Verdict) -> Answer:
        """`answer` for a task that has been scored."""
        method, learner, (params, calibration) = self.method, self.method.learner, model
        limits, given = calibration.limits, support.size
        doubtful = verdict.passes(self.selection.gate) & (given > 0)
        units = limits.units(support, verdict.far_off, learner.likelihood.scalable)
        support = limits.into_range(support, verdict.far_off, units).at_most(learner.traits.most_support)

        def plain() -> Choice:
            solution = method.solve(params, key, support, like_adapted=adapt == "auto")
            return Choice(0, solution, 1.0, support.mask)

        if adapt == "auto":
            choice = jax.lax.cond(doubtful, lambda: self.choose(model, key, support, given), plain)
        elif adapt == "always":
            usual_way, *_ = method.margins(params)
            choice = Choice(
                ADAPTATIONS.index(usual_way), method.adapt(params, key, support), 1.0, support.mask
            )
        else:
            choice = plain()
        only_moved = verdict.far_off & (choice.adaptation == 0)
        support = support._replace(mask=choice.mask)
        return Answer(
            verdict=verdict,
            doubtful=doubtful,
            adaptation=jnp.where(only_moved, ADAPTATIONS.index("into range"), choice.adaptation),
            solution=choice.solution,
            units=Warp.identity(support)._replace(
                y_shift=units.shift[0], y_log_scale=jnp.log(units.scale[0])
            ),
            size=support.size,
            widening=jnp.fmax(choice.widening, 1).clip(max=FURTHEST),
            span=limits.span.stretched(support, limits.inputs),
            largest_label=jnp.abs(support.y).max(where=support.mask[:, None], initial=limits.targets),
            support=support.at_most(MOST_ROWS) if adapt == "auto" and self.selection.falls_back else None,
        )

    def choose(self, model: Calibrated, key: Key, support: Points, given: Array) -> Choice:
        """What "auto" does with a doubtful task, which had `given` rows before far-off ones were left out."""
        method, selection, (params, calibration) = self.method, self.selection, model
        likelihood, rows = method.learner.likelihood, support.size
        if selection.falls_back:
            support = support._replace(mask=without_outlier(method, params, key, support))
        way, trial = selection.choose(method, params, key, support)
        names = jnp.array([ADAPTATIONS.index(name) for name in ("none", *method.margins(params))])
        usual_residual = calibration.at(support.size).width(ONE_SIGMA).mean()
        if likelihood.has_intervals and not likelihood.continuous:
            usual_residual = jnp.maximum(usual_residual, 0.5)  # Most whole numbers may have none.
        adaptation, widening = names[way], trial.residual / usual_residual
        if selection.falls_back:
            only_dropped = (adaptation == 0) & (support.size < rows)
            adaptation = jnp.where(only_dropped, ADAPTATIONS.index("without outlier"), adaptation)
            some = support.at_most(MOST_ROWS)
            errors = own_errors(self.task_models(model), likelihood, some, selection.folds)
            margin = jnp.where(support.size < given, MARGIN_WITHOUT_OUTLIERS, 1)
            # The task's own models would take a bound for a label.
            exact = support.sum(jnp.abs(self.schema.layout.relation(support.x))).sum() == 0
            falls_back = exact & (support.size > 1) & ~(trial.error < margin * errors.min())
            adaptation = jnp.where(falls_back, TASK_MEAN + errors.argmin(), adaptation)
            # About the ratio of Student's quantiles to a Gaussian's.
            widening = jnp.where(falls_back, 1 + 1.5 / support.size, widening)
        return Choice(adaptation, trial.solution, widening, support.mask)

    def moments(self, model: Calibrated, answer: Answer, x: Array) -> tuple[Array, Array]:
        """The mean of each solution, and the standard deviation of them all, in encoded units.

        Where the learner's are not finite, the mean of all targets and their range stand in.
        """
        x = answer.span.clip(x)
        means, std = self.method.moments(model.params, answer.solution, answer.size, x)
        if answer.support is not None:
            own = self.task_models(model).moments(answer.support, x)
            mean, variance = (part[(answer.adaptation - TASK_MEAN).clip(0)] for part in own)
            falls_back = answer.adaptation >= TASK_MEAN
            means, std = jnp.where(falls_back, mean, means), jnp.where(falls_back, jnp.sqrt(variance), std)
        means = clipped(jnp.where(jnp.isfinite(means), means, 0), FURTHEST)
        std = jnp.fmin(std, jnp.maximum(model.calibration.limits.targets, jnp.abs(means).max(0)))
        if (exponential := self.method.learner.likelihood.exponential).any():
            means = clipped(means, answer.largest_label, exponential)
            std = clipped(std, WIDEST_EXPONENT, exponential)
        chex.assert_equal_shape_suffix([means, std], 2)
        return answer.units.restore(means), std * jnp.exp(answer.units.y_log_scale)

    def ignorance(self, answer: Answer, x: Array) -> Array:
        return ignorance(distances(answer.span, x)) * jnp.exp(answer.units.y_log_scale)

    def forecast(
        self, model: Calibrated, answer: Answer, x: Array, level: Scalar | float = LEVEL
    ) -> Forecast:
        likelihood, (means, std) = self.method.learner.likelihood, self.moments(model, answer, x)
        multiple = 1 if likelihood.categorical else model.calibration.at(answer.size).width(level)
        ends = likelihood.interval(
            means.mean(0), half_width(multiple, answer.widening * std, self.ignorance(answer, x))
        )
        numbers = likelihood.expected(means, std), likelihood.label_std(means.mean(0), std), *ends
        in_range = distances(model.calibration.limits.span, x) == 0
        return Forecast._make([*map(jnp.nan_to_num, numbers), in_range])


def distances(span: Span, x: Array) -> Array:
    """(queries, 1): how far outside the span each query lies, whether it is a vector or an image."""
    return span.distance(x).reshape(len(x), -1).max(-1, keepdims=True)
