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
from ebml_jax.inference.alarm import Subsets, Verdict, assess
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.far_off import clipped
from ebml_jax.inference.method import Method, Trained
from ebml_jax.inference.selection import Selection
from ebml_jax.task import Points, Scalar

ALPHA = 0.05
LEVEL = 0.9
ONE_SIGMA = 0.6827
MODES = ("auto", "never", "always")
ADAPTATIONS = ("none", "with prior", "without prior", "into range")
FURTHEST = 1e6
"""Queries and predictions are clipped to this, in a learner's units, so that their squares stay finite."""


class Calibrated(NamedTuple):
    trained: Trained
    calibration: Calibration

    def member(self, number: int) -> "Calibrated":
        return self._replace(trained=self.trained.member(number))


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


class Forecast(NamedTuple):
    """In the units of `Likelihood.expected`."""

    samples: Float[Array, "solutions queries targets"]
    std: Float[Array, "queries targets"]
    lower: Float[Array, "queries targets"]
    upper: Float[Array, "queries targets"]

    def decoded(self, schema: Schema) -> dict[str, Any]:
        """In the data's own units, as NumPy or JAX arrays like these."""
        samples, lower, upper = map(schema.decode_targets, (self.samples, self.lower, self.upper))
        mean = samples.mean(0)
        # The mean of a skewed or whole-numbered label may lie outside its likely values.
        ends = {"lower": lower.clip(max=mean), "upper": upper.clip(min=mean)}
        return {"mean": mean, **ends, "std": self.std * schema.target_scale, "samples": samples}


@dataclasses.dataclass(frozen=True)
class Inference:
    method: Method
    selection: Selection = Selection()
    time: int | None = None
    """The encoded input that orders a task's rows, if one does."""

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
        method, learner, (trained, calibration) = self.method, self.method.learner, model
        verdict = assess(method, trained, calibration, key, support, subsets, self.time)
        doubtful = self.selection.considers(verdict) & (support.size > 0)
        support, units = calibration.limits.into_range(support, verdict.far_off, learner.likelihood.scalable)
        support = support.at_most(learner.traits.most_support)

        def plain(member: Trained) -> tuple[Any, Solution, Any]:
            return 0, method.solve(member.params, key, support, like_adapted=adapt == "auto"), 0.0

        def adapted(member: Trained) -> tuple[Any, Solution, Any]:
            if adapt == "always":
                return 1, method.adapt(member, key, support), 0.0
            return self.selection.choose(method, member, key, support)

        unless, then = (functools.partial(trained.over_members, each) for each in (plain, adapted))
        if adapt == "auto":
            ways, solutions, residuals = jax.lax.cond(doubtful, then, unless)
        else:
            ways, solutions, residuals = then() if adapt == "always" else unless()
        names = jnp.array([ADAPTATIONS.index(name) for name in ("none", *method.margins(trained))])
        adaptation = jnp.where(
            verdict.far_off & ~ways.any(), ADAPTATIONS.index("into range"), names[ways.max()]
        )
        usual_residual = calibration.at(support.size).width(ONE_SIGMA).mean()
        if learner.likelihood.has_intervals and not learner.likelihood.continuous:
            usual_residual = jnp.maximum(usual_residual, 0.5)  # Most whole numbers may have none.
        widening = jnp.fmax(residuals.mean() / usual_residual, 1).clip(max=FURTHEST)
        return Answer(verdict, doubtful, adaptation, solutions, units, support.size, widening)

    def queries(self, model: Calibrated, answer: Answer, x: Array) -> Array:
        """A far-off task's are clipped as its support set was."""
        return clipped(x, jnp.where(answer.verdict.far_off, model.calibration.limits.inputs, FURTHEST))

    def moments(self, model: Calibrated, answer: Answer, x: Array) -> tuple[Array, Array]:
        """The mean of each member's each solution, and the standard deviation of them all, in encoded units.

        Where the learner's are not finite, the mean of all targets and their range stand in.
        """
        x = self.queries(model, answer, x)
        means, stds = model.trained.over_members(
            lambda member, solution: self.method.moments(member.params, solution, answer.size, x),
            answer.solutions,
        )
        means = clipped(jnp.where(jnp.isfinite(means), means, 0), FURTHEST)
        std, means = jnp.sqrt((stds**2).mean(0) + means.mean(1).var(0)), means.reshape(-1, *means.shape[2:])
        std = jnp.fmin(std, jnp.maximum(model.calibration.limits.targets, jnp.abs(means).max(0)))
        chex.assert_equal_shape_suffix([means, std], 2)
        return answer.units.restore(means), std * jnp.exp(answer.units.y_log_scale)

    def forecast(
        self, model: Calibrated, answer: Answer, x: Array, level: Scalar | float = LEVEL
    ) -> Forecast:
        likelihood, (means, std) = self.method.learner.likelihood, self.moments(model, answer, x)
        width = 1 if likelihood.categorical else model.calibration.at(answer.size).width(level)
        half_width = answer.widening * width * std
        samples, ends = likelihood.expected(means, std), likelihood.interval(means.mean(0), half_width)
        return jax.tree.map(
            jnp.nan_to_num, Forecast(samples, likelihood.label_std(means.mean(0), std), *ends)
        )
