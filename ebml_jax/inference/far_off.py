"""Tasks with values far outside anything seen in training, on which a model's output means nothing.

Such a task is flagged without the model's help, and is brought into range before the model solves it.
`points` are anything with x, y and a mask, of one task or of several, in NumPy's arrays or JAX's.
"""

import warnings
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ebml_jax.numerics.arrays import Array, namespace

NARROWEST_LIMIT = 6.0
"""In encoded units, which are standard deviations."""
SURELY_FAR = 3.0
"""So many times a limit is far off whatever the task's score. A smaller excess needs the score to agree."""
SPAN_MARGIN = 1.0
STD_PER_MAD = 1.4826
FURTHEST = 1e6
"""Queries and predictions are clipped to this, in a model's units, so that their squares stay finite."""

AnyPoints = TypeVar("AnyPoints", bound=Any)


class Units(NamedTuple):
    """A task's targets are `shift + scale · y`, where the model is given y. Each is (..., 1, width)."""

    shift: Array
    scale: Array


class Span(NamedTuple):
    """The range of each encoded input in which a model's answer holds."""

    low: Array
    high: Array

    @staticmethod
    def around(x: np.ndarray) -> "Span":
        return Span(x.min(0) - SPAN_MARGIN, x.max(0) + SPAN_MARGIN)

    def stretched(self, points: Any, limit: Array) -> "Span":
        """To hold these points' inputs too, with a margin as far as the `limit` allows."""
        xp, x, mask = namespace(points.x), points.x.astype(np.float32), points.mask
        real, rows = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), mask.ndim - 1
        least = x.min(rows, where=real, initial=np.inf, keepdims=True)
        most = x.max(rows, where=real, initial=-np.inf, keepdims=True)
        least = xp.maximum(least - SPAN_MARGIN, xp.minimum(least, -limit))
        most = xp.minimum(most + SPAN_MARGIN, xp.maximum(most, limit))
        return Span(xp.minimum(self.low, least), xp.maximum(self.high, most))

    def clip(self, x: Array) -> Array:
        """A model's output means nothing far from its data, so it is asked at the edge instead."""
        return clipped(namespace(x, self.low).clip(x, *self).astype(x.dtype), FURTHEST)

    def distance(self, x: Array) -> Array:
        """How far outside the span the furthest input along the last axis lies."""
        return namespace(x, self.low).maximum(self.low - x, x - self.high).max(-1, initial=0)


class Limits(NamedTuple):
    """The largest magnitudes, in encoded units, that are in range."""

    inputs: Any
    targets: Any

    @staticmethod
    def fit(points: Any) -> "Limits":
        """Twice what 95% of these tasks stay within, so that one wild task does not set them."""

        def limit(values: Array) -> np.float32:
            largest = np.where(points.mask, _largest_of_rows(values, points.mask), 0).max(-1)
            return np.float32(max(2 * np.quantile(largest, 0.95), NARROWEST_LIMIT))

        return Limits(limit(points.x), limit(points.y))

    @property
    def span(self) -> Span:
        return Span(-self.inputs, self.inputs)

    def excess(self, points: Any) -> Array:
        """Each row's largest value as a multiple of its limit. Up to 1 is in range."""
        xp = namespace(points.x, points.y, points.mask, self.inputs)
        x, y = _largest_of_rows(points.x, points.mask), _largest_of_rows(points.y, points.mask)
        return xp.where(points.mask, xp.maximum(x / self.inputs, y / self.targets), 0)

    def chebyshev_p_value(self, points: Any) -> Array:
        """A bound on the chance that a familiar task holds so large a value, whatever its distribution."""
        standard_deviations = NARROWEST_LIMIT * self.excess(points).max(-1).clip(1e-3, 1e15)
        return (points.mask.sum(-1) / standard_deviations**2).clip(1e-6)

    def units(self, support: Any, far_off: Array, scalable: np.ndarray) -> Units:
        """A far-off target that is mostly large, as in other units, is standardised by its median and MAD."""
        xp, unmoved = namespace(support.y, far_off), 0 * support.y[..., :1, :]
        if not scalable.any() or (xp is np and not far_off.any()):
            return Units(unmoved, 1 + unmoved)
        y, over_rows = xp.where(support.mask[..., None], support.y, np.nan), {"axis": -2, "keepdims": True}
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A task may have no label.
            centre = xp.nanmedian(y, **over_rows)
            spread = xp.maximum(STD_PER_MAD * xp.nanmedian(abs(y - centre), **over_rows), 1)
            is_large = xp.nanquantile(abs(y), 0.5, method="lower", **over_rows) > self.targets / 2
        moves = far_off[..., None, None] & scalable & is_large
        return Units(xp.where(moves, centre, 0), xp.where(moves, spread, 1))

    def into_range(self, support: AnyPoints, far_off: Array, units: Units) -> AnyPoints:
        """The support set that the model is given, in these units. Only a far-off one changes.

        Rows that are still out of range are left out, or clipped if they are the most.
        """
        xp = namespace(support.y, far_off)
        x, y, mask = moved = support._replace(y=(support.y - units.shift) / units.scale)
        kept = mask & (self.excess(moved) <= 1)
        leaves_out = far_off & (2 * kept.sum(-1) >= mask.sum(-1))
        x = clipped(x, self.inputs, far_off.reshape(far_off.shape + (1,) * (x.ndim - far_off.ndim)))
        y = clipped(y, self.targets, far_off[..., None, None])
        return support._replace(x=x, y=y, mask=xp.where(leaves_out[..., None], kept, mask))


def ignorance(distance: Array) -> Array:
    """So far outside its span, a model knows no more than the spread of all targets, which is about 1."""
    xp = namespace(distance)
    return xp.where(distance > 0, 1 + xp.log1p(distance.clip(max=FURTHEST)), 0)


def half_width(multiple: Array, std: Array, unknown: Array) -> Array:
    """Of an interval of this `multiple` of `std`, which grows by the model's `ignorance`, if it has any."""
    xp = namespace(multiple, std, unknown)
    return xp.maximum(multiple * xp.hypot(std, unknown), unknown)


def clipped(values: Array, limit: Any, where: Any = True) -> Array:
    xp = namespace(values, limit, where)
    return xp.where(where, xp.clip(values, -limit, limit).astype(values.dtype), values)


def _largest_of_rows(values: Array, mask: Array) -> Array:
    return abs(values).reshape(*mask.shape, -1).max(-1)
