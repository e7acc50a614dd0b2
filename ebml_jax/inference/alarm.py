"""How unfamiliar a task is, and why."""

from typing import Any, NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ebml_jax.data.columns import numpy_for
from ebml_jax.data.schema import Schema, unpack_bits
from ebml_jax.energy.ebml import EnergySum
from ebml_jax.energy.tasks.statistics import LeftOut, Statistics
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.evidence import HIGHEST_ENERGY, Evidence, Reading, TaskAlarm, in_tails, weigh
from ebml_jax.inference.far_off import SURELY_FAR
from ebml_jax.inference.method import Method, Trained
from ebml_jax.task import Points, Scalar

FAR_ROW_ENERGY = 100.0
"""The energy of a row that is out of range is this times the logarithm of its excess."""
UNLABELLED_ROWS = 16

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
    evidence: Evidence | None = None
    """If there is a task energy. Of a large support set, it is that of the least familiar subset."""


def assess(
    method: Method,
    statistics: Statistics,
    trained: Trained,
    calibration: Calibration,
    key: PRNGKeyArray,
    support: Points,
    subsets: Subsets | None = None,
    time: int | None = None,
) -> Verdict:
    """A support set above the calibrated sizes gets its p-value from `subsets`, by default random ones."""
    most, alarm = method.learner.traits.most_support, calibration.alarm

    def energies(points: Points) -> EnergySum:
        return _finite(trained.over_members(lambda member: method.energies(member, key, points)))

    def scored(points: Points, own: EnergySum) -> tuple[Array, Evidence | None]:
        """Each member's score, and their mean evidence."""
        if alarm is None:
            return own.total, None

        def of_member(member: Trained, energy_sum: Scalar) -> Evidence:
            vector = statistics(alarm.profile, points, method.left_out(member, key, points))
            reading = Reading(vector, energy_sum, points.size, np.True_)
            return weighed(statistics, member, calibration, reading)

        evidence = trained.over_members(of_member, own.total)
        return evidence.score, jax.tree.map(lambda part: part.mean(0), evidence)

    whole = energies(support.at_most(most))
    total, rows, prior = (part.mean(0) for part in whole)
    if subsets is None and len(support.x) <= min(calibration.every_size_up_to, most):
        usual, (scores, evidence) = calibration.at(support.size), scored(support, whole)
        total, p_value = scores.mean(), usual.p_value(scores)
    else:
        subsets = random_subsets(support, calibration, time) if subsets is None else subsets
        usual = calibration.at((subsets[0] >= 0).sum())
        parts = support.take(subsets)._replace(mask=subsets >= 0)
        each, real = jax.vmap(energies)(parts), parts.mask.any(-1)
        scores, evidence = jax.vmap(scored)(parts, each)
        p_value = usual.p_value_of_subsets(scores, real)
        if evidence is not None:
            of_subsets = jnp.where(real, scores.mean(-1), -jnp.inf)
            total = jax.nn.logsumexp(of_subsets) - jnp.log(real.sum())
            evidence = jax.tree.map(lambda part: part[of_subsets.argmax()], evidence)
        if len(support.x) > most:
            places = jnp.where(parts.mask, subsets, len(support.x))
            rows = jnp.zeros(len(support.x)).at[places].set(each.data.mean(1), mode="drop")
    chex.assert_equal_shape([rows, support.mask])
    rows -= usual.usual_row
    above_usual = jax.nn.relu(jnp.stack([prior - usual.usual_prior, support.sum(rows)]))
    prior_share = above_usual[0] / jnp.maximum(above_usual.sum(), 1e-12)
    verdict = Verdict(total, p_value, usual.p_value(jnp.inf), prior_share, rows, jnp.array(False), evidence)
    # An empty support set gives no reason for an alarm.
    nothing = verdict._replace(score=jnp.zeros(()), p_value=jnp.ones(()), prior_share=jnp.zeros(()))
    return optax.tree.where(support.size == 0, nothing, _unless_far_off(verdict, usual, support))


def weighed(statistics: Statistics, member: Trained, calibration: Calibration, reading: Reading) -> Evidence:
    alarm = cast(TaskAlarm, calibration.alarm)
    tails = jnp.asarray(alarm.tails)[calibration.row(reading.size), 1 - reading.labelled.astype(int)]
    evidence = weigh(statistics, member.task_energy, reading)
    return evidence._replace(parts=in_tails(evidence.parts, *tails))


def assess_inputs(
    statistics: Statistics, trained: Trained, calibration: Calibration, x: Array, size: Array
) -> Verdict:
    """For a task without labels, from the first `size` of its `representative` rows."""
    alarm, zeros = cast(TaskAlarm, calibration.alarm), jnp.zeros((len(x), statistics.schema.target_width))
    unknown = LeftOut(zeros, 1 + zeros, zeros[:, 0], zeros[0, 0])
    vector = statistics(alarm.profile, Points(x, zeros, jnp.arange(len(x)) < size), unknown)
    reading = Reading(vector, zeros[0, 0], size, jnp.array(False))
    evidence = trained.over_members(lambda member: weighed(statistics, member, calibration, reading))
    usual = calibration._replace(scores=alarm.unlabelled_scores).at(size)
    figures = evidence.score.mean(), usual.p_value(evidence.score), usual.p_value(jnp.inf), zeros[0, 0]
    mean_evidence = jax.tree.map(lambda part: part.mean(0), evidence)
    return Verdict(*figures, row_energies=zeros[:0, 0], far_off=jnp.array(False), evidence=mean_evidence)


def representative(x: Any, calibration: Calibration, schema: Schema) -> tuple[Any, Any]:
    """A fixed number of these encoded rows, whichever way they are listed, and how many of those count.

    They are the earliest in time, as in calibration, or else evenly spaced along one direction.
    """
    xp, most = numpy_for(x), min(UNLABELLED_ROWS, calibration.every_size_up_to)
    count, places = xp.asarray(x.shape[0]), np.arange(most)
    dense, levels, _ = schema.layout.split(x)
    size, time = xp.minimum(count, most), schema.layout.time
    along = (xp.arcsinh(dense) * np.sqrt(2.0 + np.arange(dense.shape[1]))).sum(-1) + 1e-3 * levels.sum(-1)
    order = xp.argsort(along) if time is None else xp.lexsort((along, x[:, time]))
    places = (2 * places + 1) * count // (2 * size) if time is None else places
    return unpack_bits(x[order[xp.minimum(places, count - 1)]], schema.bits), size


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
