"""Selective adaptation: whether a task adapts, and whether under the prior, decided from its support set."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ebml_jax.distributions import mixture_std
from ebml_jax.energy.adaptation import Solution
from ebml_jax.errors import require_range
from ebml_jax.inference.calibration import at_most
from ebml_jax.inference.method import Method, Trained
from ebml_jax.task import Points, Scalar

ADAPTATIONS = ("none", "with prior", "without prior")


class Choice(NamedTuple):
    adaptation: Int[Array, ""]
    """An index into `ADAPTATIONS`."""
    typical_residual: Scalar
    """The root mean square, in predicted standard deviations, of its residuals on rows that were left out."""


@dataclasses.dataclass(frozen=True)
class Selection:
    """How `adapt="auto"` chooses (config section `auto`).

    A task adapts if it looks strange, if adaptation explains its support set much better, and if
    cross-validation does not speak against it. Cross-validation also decides on the prior.

    Attributes:
        gate: Only a task whose p-value is at most this may adapt.
        min_gain: Adaptation must lower the support set's NLL by this many nats. A false alarm seldom gains so
            much.
        folds: Folds of the cross-validation. With 0, every task that passes the gate adapts under the prior,
            which suits classes of one example.
        tolerance: Adaptation is refused if its cross-validated error is over this many times the unadapted
            one.
    """

    gate: float = 0.05
    min_gain: float = 2.5
    folds: int = 5
    tolerance: float = 3.0

    def __post_init__(self) -> None:
        require_range("auto", 0, 1, gate=self.gate)
        require_range("auto", 2 if self.folds else 0, 64, folds=self.folds)
        require_range("auto", 0, tolerance=self.tolerance, min_gain=self.min_gain)

    def considers(self, p_value: Array, smallest_p_value: Array) -> Array:
        """With too few calibration tasks to reach the gate, a score above all of theirs passes it."""
        return jnp.isnan(p_value) | at_most(p_value, jnp.maximum(self.gate, smallest_p_value))

    def choose(
        self, method: Method, trained: Trained, key: PRNGKeyArray, support: Points
    ) -> tuple[Choice, Solution]:
        """For a task that passed the gate: the choice, and the adapted solution that it names, if any."""
        if not self.folds:
            return Choice(jnp.array(1), jnp.zeros(())), method.adapt(trained, key, support)
        fold = support.ranks() % self.folds
        # The last mask leaves nothing out.
        masks = support.mask & (fold != jnp.arange(self.folds + 1)[:, None])

        def trial(solve: Callable[[Points], Solution]) -> tuple[Array, Solution]:
            solutions = jax.vmap(lambda mask: solve(support._replace(mask=mask)))(masks)
            whole = jax.tree.map(lambda part: part[-1], solutions)
            nll = whole.predict_support(method.learner, trained.params, support).nll(support.y).mean(0)
            return jnp.stack([*_held_out(method, trained, solutions, fold, support), support.sum(nll)]), whole

        def adapted_trial(margin: Array) -> tuple[Array, Solution]:
            return trial(functools.partial(method.adapt, trained._replace(margin=margin), key))

        plain, _ = trial(functools.partial(method.solve, trained.params, key))
        # No energy exceeds an infinite margin, so that one drops the prior.
        adapted, solutions = jax.vmap(adapted_trial)(jnp.array([trained.margin, jnp.inf]))
        errors, residuals, nll = jnp.vstack([plain, adapted]).T
        worthwhile = (nll[0] - nll[1:].min() > self.min_gain) & (support.size > 1)
        chosen = jnp.where(worthwhile, jnp.nanargmin(errors.at[0].mul(self.tolerance)).clip(0), 0)
        solution = jax.tree.map(lambda part: part[jnp.maximum(chosen - 1, 0)], solutions)
        return Choice(chosen, jnp.where(support.size > 1, residuals[chosen], 0)), solution


def _held_out(
    method: Method, trained: Trained, solutions: Solution, fold: Array, support: Points
) -> tuple[Scalar, Scalar]:
    """The error and the typical residual of the rows, each under the solution that lacked its fold."""
    predicted = jax.vmap(lambda each: each.predict(method.learner, trained.params, support.x))(solutions)
    own = jax.tree.map(lambda part: jnp.moveaxis(part, 1, 0)[:, fold, jnp.arange(len(fold))], predicted)
    mean = own.mean.mean(0)
    squares = (((support.y - mean) / mixture_std(own)) ** 2).mean(-1)
    return support.mean(method.learner.likelihood.error_of_mean(mean, support.y)), jnp.sqrt(
        support.mean(squares)
    )
