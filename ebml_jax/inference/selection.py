"""Selective adaptation: whether a task adapts, and whether under the prior, decided from its support set."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ebml_jax.distributions import Distribution, Likelihood, mixture_std
from ebml_jax.energy.method import Method
from ebml_jax.energy.params import Params
from ebml_jax.energy.solution import Solution
from ebml_jax.errors import require_range
from ebml_jax.settings import NonNegative, Share
from ebml_jax.task import Key, Points, Scalar


class Trial(NamedTuple):
    """How one way of solving a task does on its support set."""

    error: Scalar
    """Cross-validated."""
    residual: Scalar
    """The root mean square, in predicted standard deviations, of the residuals of rows that were left out."""
    nll: Scalar
    solution: Solution


@dataclasses.dataclass(frozen=True)
class Selection:
    """How `adapt="auto"` chooses (config section `auto`).

    A task adapts if it looks unfamiliar, if adaptation explains its support set much better, and if
    cross-validation does not speak against it. Cross-validation also decides on the prior.

    Attributes:
        gate: Only a task whose p-value is at most this may adapt.
        min_gain: Adaptation must lower the support set's NLL by this many nats. A false alarm seldom gains so
            much.
        folds: Folds of the cross-validation. With 0, every task that passes the gate adapts under the prior,
            which suits classes of one example.
        tolerance: Adaptation is refused if its cross-validated error is over this many times the unadapted
            one.
        fallback: A task that passes the gate may also lose one wrong label, or be answered by its own mean or
            its own Gaussian process. It needs `folds`.
    """

    gate: Share = 0.05
    min_gain: NonNegative = 2.5
    folds: int = 5
    tolerance: NonNegative = 3.0
    fallback: bool = False

    def __post_init__(self) -> None:
        require_range("auto", 2 if self.folds else 0, 64, folds=self.folds)

    @property
    def mode(self) -> str:
        """What "auto" comes to for a task that passed the gate."""
        return "auto" if self.folds else "always"

    @property
    def falls_back(self) -> bool:
        return self.fallback and self.folds > 0

    def choose(self, method: Method, params: Params, key: Key, support: Points) -> tuple[Any, Trial]:
        """For a task that passed the gate. Way 0 is not to adapt, and the others are `method.margins`."""
        if self.mode == "always":
            return 1, Trial(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()), method.adapt(params, key, support))

        def adapted_under(margin: Array) -> Trial:
            return trial(partial(method.adapt, params.with_margin(margin), key))

        trial = partial(self.trial, method, params, support)
        plain = trial(partial(method.solve, params, key, like_adapted=True))
        adapted = jax.vmap(adapted_under)(jnp.array([*method.margins(params).values()]))
        can_leave_out = support.size > 1
        gains_enough = plain.nll - adapted.nll.min() > self.min_gain
        errors = jnp.append(self.tolerance * plain.error, adapted.error)
        lowest_error = jnp.nan_to_num(errors, nan=jnp.inf).argmin()
        way = jnp.where(can_leave_out & gains_enough, lowest_error, 0)
        chosen = jax.tree.map(lambda first, rest: jnp.where(way == 0, first, rest[way - 1]), plain, adapted)
        return way, chosen._replace(residual=jnp.where(can_leave_out, chosen.residual, 0))

    def trial(
        self, method: Method, params: Params, support: Points, solve: Callable[[Points], Solution]
    ) -> Trial:
        """Solves the task without each fold, and last with all its rows."""
        likelihood = method.learner.likelihood
        fold, masks = cross_validation_masks(likelihood, support, self.folds)

        def solved(mask: Array) -> tuple[Solution, Distribution, Scalar]:
            solution = solve(support._replace(mask=mask))
            nll = support.sum(method.support_nll(params, solution, support))
            return solution, solution.predict(method.learner, params, support.x), nll

        solutions, predicted, nll = jax.vmap(solved)(masks)
        left_out = jax.tree.map(lambda part: part[fold, :, jnp.arange(len(fold))].swapaxes(0, 1), predicted)
        mean, std = left_out.mean.mean(0), mixture_std(left_out)
        squares = jnp.nan_to_num(likelihood.residuals(mean, std, support) ** 2).mean(-1)
        return Trial(
            error=label_error(likelihood, mean, std, support),
            residual=jnp.sqrt(support.mean(squares)),
            nll=nll[-1],
            solution=jax.tree.map(lambda part: part[-1], solutions),
        )


def cross_validation_masks(likelihood: Likelihood, support: Points, folds: int) -> tuple[Array, Array]:
    """Each row's fold, and the masks: mask i leaves fold i out, and the last one nothing.

    A row entered twice is left out with its copy, or a model that merely recalls rows would win. Equal
    classes or counts are no sign of a copy.
    """
    rows = jnp.arange(len(support.x))
    originals = support.originals() if likelihood.continuous else rows
    all_alike = support.sum(originals == rows) < 2
    originals = jnp.where(all_alike, rows, originals)
    fold = support._replace(mask=support.mask & (originals == rows)).ranks()[originals] % folds
    return fold, support.mask & (fold != jnp.arange(folds + 1)[:, None])


def label_error(likelihood: Likelihood, mean: Array, std: Array, points: Points) -> Scalar:
    labels = likelihood.known(points)
    expected = likelihood.within_bounds(likelihood.expected(mean, std), labels)
    return points.mean(likelihood.error_of_mean(expected, labels.y))
