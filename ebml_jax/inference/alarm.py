"""How unfamiliar a task is, by its method's main score."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ebml_jax.energy.method import EnergySum, Method
from ebml_jax.energy.params import Params
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.replies import Verdict, finite
from ebml_jax.task import Key, Points

Subsets = Int[Array, "subsets rows"]
"""Rows of a support set, in parts of a calibrated size that together hold them all. -1 is padding."""


def assess(
    method: Method,
    params: Params,
    calibration: Calibration,
    key: Key,
    support: Points,
    subsets: Subsets | None = None,
) -> Verdict:
    """A support set above the calibrated sizes gets its p-value from `subsets`, by default random ones."""
    most = method.learner.traits.most_support

    def energies(points: Points) -> EnergySum:
        return finite(method.energies(params, key, points))

    total, rows, prior = energies(support.at_most(most))
    if subsets is None and len(support.x) <= min(calibration.every_size_up_to, most):
        usual = calibration.at(support.size)
        p_value = usual.p_value(total[None])
    else:
        subsets = calibration.subsets(support.ranks(), support.size) if subsets is None else subsets
        usual = calibration.at((subsets[0] >= 0).sum())
        parts = support.take(subsets)._replace(mask=subsets >= 0)
        each = jax.vmap(energies)(parts)
        p_value = usual.p_value_of_subsets(each.total[:, None], parts.mask.any(-1))
        if len(support.x) > most:
            places = jnp.where(parts.mask, subsets, len(support.x))
            rows = jnp.zeros(len(support.x)).at[places].set(each.data, mode="drop")
    chex.assert_equal_shape([rows, support.mask])
    return Verdict.of(usual, support, total, p_value, rows, prior)
