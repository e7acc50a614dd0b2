"""How unfamiliar a task is, and why."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ebml_jax.energy.ebml import EnergySum
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.far_off import SURELY_FAR
from ebml_jax.inference.method import Method, Trained
from ebml_jax.task import Points, Scalar

HIGHEST_ENERGY = 1e12
"""It stands in for one that overflows."""
FAR_ROW_ENERGY = 100.0
"""The energy of a row that is out of range is this times the logarithm of its excess."""

Subsets = Int[Array, "subsets rows"]
"""Rows of a support set, in parts of a calibrated size that together hold them all. -1 is padding."""


class Verdict(NamedTuple):
    score: Scalar
    p_value: Scalar
    smallest_p_value: Scalar
    """The least that the calibration tasks can give. Only a far-off task's is below it."""
    prior_share: Scalar
    """Of the energy above a usual task's, the share that is the prior's. The rest is the data's."""
    row_energies: Float[Array, " points"]
    """Each support row's data energy above a usual row's."""
    far_off: Bool[Array, ""]


def assess(
    method: Method,
    trained: Trained,
    calibration: Calibration,
    key: PRNGKeyArray,
    support: Points,
    subsets: Subsets | None = None,
    time: int | None = None,
) -> Verdict:
    """A support set above the calibrated sizes gets its p-value from `subsets`, by default random ones."""
    most = method.learner.traits.most_support

    def energies(points: Points) -> EnergySum:
        return _finite(trained.over_members(lambda member: method.energies(member, key, points)))

    whole = energies(support.at_most(most))
    total, rows, prior = (part.mean(0) for part in whole)
    if subsets is None and len(support.x) <= min(calibration.every_size_up_to, most):
        usual = calibration.at(support.size)
        p_value = usual.p_value(whole.total)
    else:
        subsets = random_subsets(support, calibration, time) if subsets is None else subsets
        usual = calibration.at((subsets[0] >= 0).sum())
        parts = support.take(subsets)._replace(mask=subsets >= 0)
        each = jax.vmap(energies)(parts)
        p_value = usual.p_value_of_subsets(each.total, parts.mask.any(-1))
        if len(support.x) > most:
            places = jnp.where(parts.mask, subsets, len(support.x))
            rows = jnp.zeros(len(support.x)).at[places].set(each.data.mean(1), mode="drop")
    chex.assert_equal_shape([rows, support.mask])
    rows -= usual.usual_row
    above_usual = jax.nn.relu(jnp.stack([prior - usual.usual_prior, support.sum(rows)]))
    prior_share = above_usual[0] / jnp.maximum(above_usual.sum(), 1e-12)
    verdict = Verdict(total, p_value, usual.p_value(jnp.inf), prior_share, rows, jnp.array(False))
    # A task without labels gives no reason for an alarm.
    nothing = verdict._replace(score=jnp.zeros(()), p_value=jnp.ones(()), prior_share=jnp.zeros(()))
    return optax.tree.where(support.size == 0, nothing, _unless_far_off(verdict, usual, support))


def random_subsets(support: Points, calibration: Calibration, time: int | None = None) -> Subsets:
    """They do not depend on the order of the rows. The last overlaps the one before.

    If an input is the `time`, they are runs of neighbours in time, as the calibration tasks were.
    """
    fewest, most = calibration.largest_size_bounds
    count, width = max(-(-len(support.x) // fewest), 2), min(len(support.x), most)
    order = support.ranks() if time is None else jnp.where(support.mask, support.x[:, time], jnp.inf)
    size, shuffled = calibration.at(support.size).sizes, jnp.argsort(order)
    starts, places = size * jnp.arange(count)[:, None], jnp.arange(width)
    rows = shuffled[jnp.minimum(starts, support.size - size) + places]
    # In the order given, as a recurrent encoder met the calibration tasks.
    return jnp.sort(jnp.where((starts < support.size) & (places < size), rows, -1))


def _unless_far_off(verdict: Verdict, usual: Calibration, support: Points) -> Verdict:
    excess = usual.limits.excess(support)
    some_task_scored_higher = verdict.p_value > verdict.smallest_p_value
    far_off = excess.max() > jnp.where(some_task_scored_higher, SURELY_FAR, 1)
    rows = FAR_ROW_ENERGY * jnp.log(jnp.maximum(excess, 1))
    overruled = verdict._replace(
        score=jnp.fmax(verdict.score, jnp.nanmax(usual.scores) + rows.sum()),
        p_value=jnp.fmin(verdict.smallest_p_value, usual.limits.chebyshev_p_value(support)).clip(max=1),
        prior_share=jnp.zeros(()),
        row_energies=rows,
        far_off=far_off,
    )
    return optax.tree.where(far_off, overruled, verdict)


def _finite(energies: EnergySum) -> EnergySum:
    return jax.tree.map(
        lambda part: jnp.where(jnp.isfinite(part), part, HIGHEST_ENERGY).clip(max=HIGHEST_ENERGY), energies
    )
