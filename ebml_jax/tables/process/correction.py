"""A second stage on the process's own prediction, for what no Gaussian can say.

It learns floors and ceilings, and that only the tasks that last have late rows. It is a multiple of the
posterior std of f, so it fades as a task's labels pin f down.
"""

import math
from typing import NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import Array, namespace
from ebml_jax.tables.process.kernel import SHAPES, Rows
from ebml_jax.tables.process.network import Network

HEIGHTS = np.linspace(-2, 2, 6)
"""The centres of bumps along the predicted z."""
MOST_FEATURES = 126
"""So many of the broad features enter the regression: all bumps, and as many lines as there is room for."""
STATES = 5
TRAITS = SHAPES + 1
SUMMARIES = STATES + TRAITS + 3
"""The network's inputs, apart from the lines."""


class Belief(NamedTuple):
    """Of z at some rows."""

    mean: Array
    variance: Array
    unknown: Array
    """The share of the prior variance of f that the labels leave."""
    traits: Array
    """(..., TRAITS): the task's coefficients of the shapes and of the intercept."""


class Predicted(NamedTuple):
    """Rows and the belief about them, from which come the correction's features."""

    rows: Rows
    belief: Belief

    @property
    def std(self) -> Array:
        """The posterior std of f."""
        return (self.rows.variance * self.belief.unknown) ** 0.5

    def places(self) -> Array:
        """Features of where a row lies, along its inputs and along z."""
        xp, mean = namespace(self.belief.mean), self.belief.mean[..., None].clip(-9, 9)
        distances = (mean - HEIGHTS.astype(mean.dtype)) / (HEIGHTS[1] - HEIGHTS[0]).item()
        features = self.rows.features[..., -MOST_FEATURES:].clip(-2, 2)
        return xp.concatenate([features, xp.exp(-0.5 * distances**2)], -1)

    def states(self) -> Array:
        """Bounded features, roughly centred, of what the task's labels say there."""
        xp, (mean, _, unknown, _) = namespace(self.belief.mean), self.belief
        lead = 2 * xp.tanh((mean - self.rows.mean[..., 0]) / self.rows.variance**0.5 / 2)
        return xp.stack([xp.ones_like(mean), lead, (lead**2 - 0.5) / 2, xp.tanh(mean), 2 * unknown - 0.6], -1)

    def inputs(self, network: Network) -> Array:
        xp, rows, (mean, variance, _, traits) = namespace(self.belief.mean), self.rows, self.belief
        lines = rows.features[..., 1 : 1 + network.first.shape[-2] - SUMMARIES]
        more = xp.stack([mean, rows.mean[..., 0], xp.log(variance / rows.variance)], -1)
        return xp.concatenate([lines, self.states(), traits, more], -1).clip(-5, 5)


class Correction(NamedTuple):
    weights: Array
    """(places, states), of the regression on their products."""
    bend: Array
    """(): how sharply `tempered` bends. It is next to zero unless the label is exponential in z."""

    @staticmethod
    def none(broad: int, bend: float) -> "Correction":
        places = min(broad, MOST_FEATURES) + len(HEIGHTS)
        return Correction(np.zeros((places, STATES)), np.array(max(bend, 1e-12)))

    def tempered(self, rows: Rows, belief: Belief, record: Array) -> Predicted:
        """Beyond the `record`, z grows only as a logarithm, so that an exponential label cannot run away.

        The record is the farthest that a label of the task lies above the shared mean, or zero.
        """
        xp, bend = namespace(belief.mean), self.bend[..., None, None]
        ceiling = rows.mean[..., 0] + record
        beyond = xp.log1p(bend * (belief.mean - ceiling).clip(0)) / bend
        return Predicted(rows, belief._replace(mean=xp.minimum(belief.mean, ceiling) + beyond))

    def applied(self, predicted: Predicted, network: Network) -> Array:
        """The corrected mean."""
        xp, mean = namespace(predicted.belief.mean), predicted.belief.mean
        if network.last.size:
            multiples = network.of(_flat(predicted.inputs(network)))
        else:
            multiples = xp.einsum(
                "...i,...i", _flat(predicted.places()) @ self.weights, _flat(predicted.states())
            )
        return mean + predicted.std * multiples.reshape(mean.shape)


def record_of(deviations: Array) -> Array:
    """Of labels' deviations from the shared mean, (..., rows), which are zero at padding."""
    return deviations.max(-1, keepdims=True).clip(0)


def record_of_others(deviations: Array) -> Array:
    """For each row, the record without it."""
    xp = namespace(deviations)
    holds = xp.arange(deviations.shape[-1]) == deviations.argmax(-1, keepdims=True)
    return xp.where(holds, record_of(deviations * ~holds), record_of(deviations))


def _flat(values: Array) -> Array:
    """With the rows of all tasks along one axis, which makes products faster."""
    return values.reshape(*values.shape[:-3], math.prod(values.shape[-3:-1]), values.shape[-1])
