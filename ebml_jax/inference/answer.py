"""From a support set to a calibrated answer, as pure functions of one task."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ebml_jax.distributions import mixture_std
from ebml_jax.energy.adaptation import Solution
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.method import Method, Trained
from ebml_jax.inference.selection import Selection
from ebml_jax.task import Points, Scalar

ALPHA = 0.05
LEVEL = 0.9
ONE_SIGMA = 0.6827
MODES = ("auto", "never", "always")


class Calibrated(NamedTuple):
    trained: Trained
    calibration: Calibration


class Assessment(NamedTuple):
    """How strange a task is, and why."""

    score: Scalar
    p_value: Scalar
    smallest_p_value: Scalar
    prior_share: Scalar
    """Of the energy above a usual task's, the share that is the prior's. The rest is the data's."""
    row_energies: Float[Array, " points"]
    """Each support row's data energy above a usual row's."""
    may_adapt: Bool[Array, ""]


class Decision(NamedTuple):
    adaptation: Int[Array, ""]
    """An index into `ADAPTATIONS`."""
    widening: Scalar
    """How much wider than usual the intervals must be, by the support rows that were left out."""


class Forecast(NamedTuple):
    """In encoded units."""

    samples: Float[Array, "solutions queries targets"]
    std: Float[Array, "queries targets"]


@dataclasses.dataclass(frozen=True)
class Inference:
    method: Method
    selection: Selection = Selection()

    def assess(
        self, model: Calibrated, key: PRNGKeyArray, support: Points, scored: Array | None = None
    ) -> Assessment:
        """The p-value is that of the rows `scored`: by default a random subset of a calibrated size."""
        if scored is None:
            scored = support.subset(model.calibration.at(support.size).sizes)
        usual = model.calibration.at(scored.sum())
        both = jax.vmap(lambda mask: self.method.energies(model.trained, key, support._replace(mask=mask)))
        (score, subset_score), (rows, _), (prior, _) = both(jnp.stack([support.mask, scored]))
        p_value, smallest = usual.p_value(subset_score), usual.p_value(jnp.array(jnp.inf))
        excess = jax.nn.relu(jnp.stack([prior - usual.usual_prior, support.sum(rows - usual.usual_row)]))
        prior_share = excess[0] / jnp.maximum(excess.sum(), 1e-12)
        may_adapt = self.selection.considers(p_value, smallest)
        return Assessment(score, p_value, smallest, prior_share, rows - usual.usual_row, may_adapt)

    def select(self, model: Calibrated, key: PRNGKeyArray, support: Points) -> tuple[Decision, Solution]:
        """What adapt="auto" does with a task that may adapt."""
        choice, solution = self.selection.choose(self.method, model.trained, key, support)
        usual = model.calibration.at(support.size).width(ONE_SIGMA).mean()
        return Decision(choice.adaptation, jnp.fmax(choice.typical_residual / usual, 1)), solution

    def forecast(self, trained: Trained, solution: Solution, x: Array) -> Forecast:
        predicted = solution.predict(self.method.learner, trained.params, x)
        return Forecast(predicted.mean, mixture_std(predicted))
