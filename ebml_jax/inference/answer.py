"""One task's calibrated answer. Prediction, the export and evaluation all get theirs here."""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ebml_jax.data import Schema
from ebml_jax.distributions import Likelihood, mixture_std
from ebml_jax.energy.adaptation import Solution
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


class Answer(NamedTuple):
    verdict: Verdict
    doubtful: Bool[Array, ""]
    """Whether adapt="auto" considers adapting it. If not, "auto" gives what "never" gives."""
    adaptation: Int[Array, ""]
    """An index into `ADAPTATIONS`."""
    solution: Solution
    size: Int[Array, ""]
    """The support rows that the solution stands on."""
    widening: Scalar
    """How much wider than usual the intervals must be, by the support rows that were left out."""


class Forecast(NamedTuple):
    """In encoded units."""

    samples: Float[Array, "solutions queries targets"]
    std: Float[Array, "queries targets"]
    half_width: Float[Array, "queries targets"]

    def decoded(self, schema: Schema, likelihood: Likelihood) -> dict[str, Any]:
        """In the data's own units, as NumPy or JAX arrays like these."""
        samples = schema.decode_targets(self.samples)
        mean = samples.mean(0)
        lower, upper = likelihood.interval(mean, self.half_width * schema.target_scale)
        return {
            "mean": mean,
            "lower": lower,
            "upper": upper,
            "std": self.std * schema.target_scale,
            "samples": samples,
        }


@dataclasses.dataclass(frozen=True)
class Inference:
    method: Method
    selection: Selection = Selection()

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
        verdict = assess(method, trained, calibration, key, support, subsets)
        doubtful = self.selection.considers(verdict)
        support, units = calibration.limits.into_range(
            support, verdict.far_off, learner.likelihood.continuous
        )
        support = support.at_most(learner.traits.most_support)

        def plain() -> tuple[Any, Solution, Any]:
            return 0, method.solve(trained.params, key, support, like_adapted=adapt == "auto"), 0.0

        if adapt == "auto":
            way, solution, residual = jax.lax.cond(
                doubtful, lambda: self.selection.choose(method, trained, key, support), plain
            )
        else:
            way, solution, residual = (
                (1, method.adapt(trained, key, support), 0.0) if adapt == "always" else plain()
            )
        ways = jnp.array([ADAPTATIONS.index(name) for name in ("none", *method.margins(trained))])
        adaptation = jnp.where(verdict.far_off & (way == 0), ADAPTATIONS.index("into range"), ways[way])
        usual_residual = calibration.at(support.size).width(ONE_SIGMA).mean()
        widening = jnp.fmax(residual / usual_residual, 1).clip(max=FURTHEST)
        solution = solution._replace(warp=solution.warp.within(units))
        return Answer(verdict, doubtful, adaptation, solution, support.size, widening)

    def queries(self, model: Calibrated, answer: Answer, x: Array) -> Array:
        """A far-off task's are clipped as its support set was."""
        return clipped(x, jnp.where(answer.verdict.far_off, model.calibration.limits.inputs, FURTHEST))

    def forecast(
        self, model: Calibrated, answer: Answer, x: Array, level: Scalar | float = LEVEL
    ) -> Forecast:
        """Finite, whatever the learner gives: where that is not, the mean of all targets and their range."""
        learner, (trained, calibration), warp = self.method.learner, model, answer.solution.warp
        predicted = answer.solution.predict_warped(learner, trained.params, self.queries(model, answer, x))
        samples = clipped(jnp.where(jnp.isfinite(predicted.mean), predicted.mean, 0), FURTHEST)
        widest = jnp.maximum(calibration.limits.targets, jnp.abs(samples).max(0))
        std = jnp.fmin(mixture_std(predicted), widest) * jnp.exp(warp.y_log_scale)
        chex.assert_equal_shape_suffix([samples, std], 2)
        width = 1 if learner.likelihood.categorical else calibration.at(answer.size).width(level)
        half_width = answer.widening * width * std
        return jax.tree.map(jnp.nan_to_num, Forecast(warp.restore(samples), std, half_width))
