"""Safe answers for a flagged task: without its one wrong label, or from its own rows alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ebml_jax.distributions import Likelihood, mixture_std
from ebml_jax.energy.method import Method
from ebml_jax.energy.params import Params
from ebml_jax.inference.selection import cross_validation_masks, label_error
from ebml_jax.inference.task_models import TaskModels
from ebml_jax.task import Key, Points, Scalar

SUSPECTS = 3
FEWEST_ROWS = 4
WRONG = 4.0
"""A label is wrong if it lies so many standard deviations from what the others predict, and twice as far as
any of those does."""
AGREEING = 1.5
"""The root mean square of the others' residuals must be below this."""
MARGIN_WITHOUT_OUTLIERS = 2.0
"""Once wrong rows are left out, the learner answers until it has so many times its own models' error."""


def without_outlier(method: Method, params: Params, key: Key, support: Points) -> Bool[Array, " points"]:
    """The mask of the support set, less one row if that is wrong and the others agree.

    A wrong label also sways the task's latent, and so makes its neighbours look wrong. So the task is solved
    anew without each of the likeliest suspects.
    """
    rows, learner = jnp.arange(len(support.x)), method.learner

    def without(row: Array) -> tuple[Scalar, Array]:
        rest = support._replace(mask=support.mask & (rows != row))
        solution = method.infer(params, key, rest)
        x, places = solution.warp.inputs(support.x), jnp.where(rows == row, len(rows), rows)
        each = jax.vmap(lambda state: learner.predict_left_out(params.learner, state, x, places))
        predicted = solution.warp.restore_distribution(each(solution.states))
        residuals = learner.likelihood.residuals(predicted.mean.mean(0), mixture_std(predicted), support)
        return rest.sum(predicted.nll(support.y).mean(0)), jnp.nan_to_num(residuals).max(-1)

    surprises = method.support_nll(params, method.infer(params, key, support), support)
    suspects = jnp.argsort(jnp.where(support.mask, -surprises, jnp.inf))[:SUSPECTS]
    nll, residuals = jax.vmap(without)(suspects)
    best = jnp.nan_to_num(nll, nan=jnp.inf).argmin()
    own, others = residuals[best, suspects[best]], jnp.where(rows == suspects[best], 0, residuals[best])
    wrong = (support.size >= FEWEST_ROWS) & (own > jnp.maximum(WRONG, 2 * others.max()))
    wrong &= (others**2).sum() < AGREEING**2 * (support.size - 1)
    return support.mask & ~(wrong & (rows == suspects[best]))


def own_errors(models: TaskModels, likelihood: Likelihood, support: Points, folds: int) -> Array:
    """The cross-validated errors of the task's mean and of its Gaussian process."""
    fold, masks = cross_validation_masks(likelihood, support, folds)
    both = jax.vmap(lambda mask: models.moments(support._replace(mask=mask), support.x))(masks[:-1])
    means, variances = (part[fold, :, jnp.arange(len(fold))].swapaxes(0, 1) for part in both)
    return jax.vmap(lambda mean, variance: label_error(likelihood, mean, jnp.sqrt(variance), support))(
        means, variances
    )
