"""A small regression on the process's own prediction, for what no Gaussian can say.

It learns floors and ceilings, and that only the tasks that last have late rows. It is a multiple of the
posterior std of f, so it fades as a task's labels pin f down.
"""

from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, namespace
from ebml_jax.tables.process.kernel import Rows

HEIGHTS = np.linspace(-2, 2, 6)
"""The centres of bumps along the predicted z."""
STATES = 5
H = dict(lines=0.0, width=0.8)


class Belief(NamedTuple):
    """Of z at some rows."""

    mean: Array
    variance: Array
    unknown: Array
    """The share of the prior variance of f that the labels leave."""


class Correction(NamedTuple):
    weights: Array
    """(places, states): the correction is bilinear in the two results of `factors`."""

    @staticmethod
    def none(bumps: int) -> "Correction":
        return Correction(np.zeros((1 + bumps + len(HEIGHTS), STATES)))

    def of(self, layout: Layout, rows: Rows, belief: Belief) -> Array:
        places, states = factors(layout, rows, belief)
        flat = places.reshape(*places.shape[:-3], -1, places.shape[-1])
        return namespace(states).einsum("...i,...i", (flat @ self.weights).reshape(states.shape), states)


def factors(layout: Layout, rows: Rows, belief: Belief) -> tuple[Array, Array]:
    """Features of where a row lies, and of what its task's labels say there."""
    xp, std = namespace(belief.mean), rows.variance**0.5
    ones = xp.ones_like(belief.mean)
    heights = (belief.mean[..., None].clip(-9, 9) - HEIGHTS.astype(std.dtype)) / H["width"]
    bumps = rows.features[..., 1 + len(layout.columns) :]
    places = xp.concatenate([0.3 * ones[..., None], bumps, xp.exp(-0.5 * heights**2)], -1)
    lead = 2 * xp.tanh((belief.mean - rows.mean[..., 0]) / std / 2)
    states = xp.stack([ones, lead, (lead**2 - 0.5) / 2, xp.tanh(belief.mean), 2 * belief.unknown - 0.6], -1)
    return places, states * (std * belief.unknown**0.5)[..., None]
