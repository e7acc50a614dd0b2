"""The features of a row, of which the shared mean and the kernel are made."""

from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, namespace

BROAD_BUMPS = 6
NARROW_BUMPS = 14
MOST_CURVES = 20
"""So many numbers get bumps. Any others act through their lines and the kernel alone."""
FARTHEST = 100.0
"""Inputs are clipped to so many standard deviations."""


class Features(NamedTuple):
    broad: Array
    """(rows, features): a one, the dense inputs, and the broad bumps of each curve."""
    narrow: Array
    """(rows, features): the narrow bumps of each curve."""
    levels: Array
    """(rows, categories): the place of each row's level, or -1."""
    log_weights: Array
    """(rows, 1): the logarithm of each row's weight over a usual row's."""

    @property
    def every(self) -> Array:
        return namespace(self.broad).concatenate([self.broad, self.narrow], -1)


class Basis(NamedTuple):
    """Gaussian bumps along the inputs that get a curve. Each field may have leading axes."""

    choice: Array
    """(dense, curves): ones that pick those inputs."""
    centres: Array
    """(bumps, curves): the broad bumps, and then the narrow ones."""
    widths: Array

    @staticmethod
    def fit(layout: Layout, x: np.ndarray, y: np.ndarray) -> "Basis":
        dense = layout.split(x.astype(float))[0].clip(-FARTHEST, FARTHEST)
        numbers = np.array(layout.numbers, int)
        relevance = sum(_correlations(dense[:, numbers] ** power, y) ** 2 for power in (1, 2))
        curves = np.sort(numbers[np.argsort(-relevance, stable=True)[:MOST_CURVES]])
        grids = [_knots(dense[:, curves], count) for count in (BROAD_BUMPS, NARROW_BUMPS)]
        widths = [np.gradient(knots, axis=0) for knots in grids]
        return Basis(np.eye(dense.shape[1])[:, curves], np.vstack(grids), np.vstack(widths).clip(1e-2))

    def features(self, layout: Layout, x: Array) -> Features:
        """Of the rows x, (rows, inputs)."""
        xp = namespace(x)
        dense, levels, _ = layout.split(x)
        dense = dense.clip(-FARTHEST, FARTHEST)
        # Beyond the inputs of training a curve stays as it ended, and only the line goes on.
        values = (dense @ self.choice).clip(self.centres[..., :1, :], self.centres[..., -1:, :])
        centres, rates = _flat(self.centres)[..., None, :], 0.5**0.5 / _flat(self.widths)[..., None, :]
        copies = xp.tile(xp.eye(values.shape[-1], dtype=values.dtype), self.centres.shape[-2])
        # This is the largest array of a prediction, so NumPy works on it in place.
        distances = values @ (copies * rates)
        distances -= centres * rates
        distances *= -distances
        bumps = xp.exp(distances)
        lines = xp.concatenate([xp.ones_like(x[:, :1]), dense], -1)
        lines = xp.broadcast_to(lines, (*bumps.shape[:-1], lines.shape[-1]))
        broad = BROAD_BUMPS * values.shape[-1]
        return Features(
            xp.concatenate([lines, bumps[..., :broad]], -1), bumps[..., broad:], levels, layout.log_weight(x)
        )


def curve_count(layout: Layout) -> int:
    return min(len(layout.numbers), MOST_CURVES)


def line_blocks(layout: Layout) -> np.ndarray:
    """For the one and each dense input, its block. The features of a block share their variances."""
    return np.append(0, 1 + np.array(layout.columns, int))


def blocks(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The same for all broad features, and for the narrow ones."""
    lines, curves = line_blocks(layout), np.arange(curve_count(layout))
    broad = np.tile(1 + lines.max() + curves, BROAD_BUMPS)
    narrow = np.tile(1 + lines.max() + len(curves) + curves, NARROW_BUMPS)
    return np.append(lines, broad), narrow


def _flat(grid: Array) -> Array:
    return grid.reshape(*grid.shape[:-2], grid.shape[-2] * grid.shape[-1])


def _knots(values: np.ndarray, count: int) -> np.ndarray:
    """Halfway between quantiles, which go where the rows are, and an even grid, which leaves no gap."""
    quantiles = np.quantile(values, np.linspace(0, 1, count), axis=0).reshape(count, -1)
    return (quantiles + np.linspace(quantiles[0], quantiles[-1], count)) / 2


def _correlations(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (y - y.mean()) @ values / len(y) / (values.std(0) * y.std() + 1e-12)
