"""A small regression on the process's own prediction, for what no Gaussian can say.

It learns floors and ceilings, and that only the tasks that last have late rows. It is a multiple of the
posterior std of f, so it fades as a task's labels pin f down.
"""

import math
from typing import NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import Array, namespace
from ebml_jax.tables.process.kernel import Rows

HEIGHTS = np.linspace(-2, 2, 6)
"""The centres of bumps along the predicted z."""
MOST_FEATURES = 160
"""So many of the broad features count: all bumps, and as many lines as there is room for."""
STATES = 5


class Belief(NamedTuple):
    """Of z at some rows."""

    mean: Array
    variance: Array
    unknown: Array
    """The share of the prior variance of f that the labels leave."""


class Correction(NamedTuple):
    weights: Array
    """(places, states): the correction is bilinear in the two results of `factors`."""
    bend: Array
    """(): how sharply `tempered` bends. It is next to zero unless the label is exponential in z."""

    @staticmethod
    def none(broad: int, bend: float) -> "Correction":
        return Correction(
            np.zeros((min(broad, MOST_FEATURES) + len(HEIGHTS), STATES)), np.array(max(bend, 1e-12))
        )

    def tempered(self, rows: Rows, belief: Belief, record: Array) -> Belief:
        """Beyond the `record`, z grows only as a logarithm, so that an exponential label cannot run away.

        The record is the farthest that a label of the task lies above the shared mean, or zero.
        """
        xp, bend = namespace(belief.mean), self.bend[..., None, None]
        ceiling = rows.mean[..., 0] + record
        beyond = xp.log1p(bend * (belief.mean - ceiling).clip(0)) / bend
        return belief._replace(mean=xp.minimum(belief.mean, ceiling) + beyond)

    def applied(self, rows: Rows, belief: Belief, record: Array) -> Array:
        """The corrected mean."""
        belief = self.tempered(rows, belief, record)
        places, states = factors(rows, belief)
        flat = places.reshape(*places.shape[:-3], math.prod(places.shape[-3:-1]), places.shape[-1])
        slopes = (flat @ self.weights).reshape(states.shape)
        return belief.mean + namespace(states).einsum("...i,...i", slopes, states)


def record_of(deviations: Array) -> Array:
    """Of labels' deviations from the shared mean, (..., rows), which are zero at padding."""
    return deviations.max(-1, keepdims=True).clip(0)


def record_of_others(deviations: Array) -> Array:
    """For each row, the record without it."""
    xp = namespace(deviations)
    holds = xp.arange(deviations.shape[-1]) == deviations.argmax(-1, keepdims=True)
    return xp.where(holds, record_of(deviations * ~holds), record_of(deviations))


def factors(rows: Rows, belief: Belief) -> tuple[Array, Array]:
    """Features of where a row lies, and of what its task's labels say there."""
    xp, std = namespace(belief.mean), rows.variance**0.5
    ones = xp.ones_like(belief.mean)
    heights = (belief.mean[..., None].clip(-9, 9) - HEIGHTS.astype(std.dtype)) / (
        HEIGHTS[1] - HEIGHTS[0]
    ).item()
    features = rows.features[..., -MOST_FEATURES:].clip(-2, 2)
    places = xp.concatenate([features, xp.exp(-0.5 * heights**2)], -1)
    lead = 2 * xp.tanh((belief.mean - rows.mean[..., 0]) / std / 2)
    states = xp.stack([ones, lead, (lead**2 - 0.5) / 2, xp.tanh(belief.mean), 2 * belief.unknown - 0.6], -1)
    return places, states * (std * belief.unknown**0.5)[..., None]
