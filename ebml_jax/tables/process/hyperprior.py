"""Weak priors, which keep the kernel's parameters near their usual values when tasks are few."""

from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import map_fields
from ebml_jax.tables.process.basis import curve_count, line_blocks
from ebml_jax.tables.process.kernel import SHAPES, Kernel

SHAPE_STDS = np.array([1.0, 0.3, 0.2, 0.3])
"""Of a shape's weights on the one, on all lines together, on all curves together, and on the shared mean."""
MODULATION_STDS = np.array([1e-3, 0.2, 0.2, 0.3])
"""The same for the logarithms of the amplitudes and of the noise, whose levels are `log_stds`."""
LEAST_TRUST = 0.1
"""A feature that is constant within tasks has few values, so it keeps this share of its prior variance."""
NOISE, AMPLITUDE, INTERCEPT, SLOPES = 0.4, 0.15, 0.3, 0.1
"""Usual stds, as shares of the labels' spread around the shared mean."""
RATES = np.array([[0.7], [0.3]])
"""Usual for the smooth and the rough term, over all inputs together."""


class Hyperprior(NamedTuple):
    """A Gaussian for each of the kernel's parameters, and the units in which the optimiser moves it."""

    centre: Kernel
    std: Kernel
    unit: Kernel

    @staticmethod
    def of(layout: Layout, within: np.ndarray, spread: float) -> "Hyperprior":
        """
        Args:
            within: For each broad feature and the mean, the share of its variance that lies within tasks.
            spread: The std of the labels around the shared mean.
        """
        lines = line_blocks(layout)
        inputs, curves = max(lines.max(), 1), max(curve_count(layout), 1)
        kinds = np.repeat(np.arange(4), [1, len(lines) - 1, len(within) - len(lines) - 1, 1])
        trust = np.where(kinds == 0, 1, LEAST_TRUST + (1 - LEAST_TRUST) * within)
        shares = np.sqrt(trust / np.array([1, inputs, curves, 1])[kinds])
        std = Kernel(
            shapes=np.outer(spread * shares * SHAPE_STDS[kinds], np.ones(SHAPES)),
            modulations=np.outer(shares * MODULATION_STDS[kinds], np.ones(3)),
            log_stds=np.full(3 + len(layout.levels), 1.5),
            log_slopes=np.full(lines.max() + 2, 1.5),
            log_rates=np.ones((2, lines.max() + 1)),
        )
        centre = map_fields(np.zeros_like, std)._replace(
            log_stds=np.log(spread * np.array([NOISE, *[AMPLITUDE] * (2 + len(layout.levels))])),
            log_slopes=np.log(spread * np.array([INTERCEPT, *[SLOPES / inputs**0.5] * (lines.max() + 1)])),
            log_rates=np.log(RATES / inputs**0.5) * std.log_rates,
        )
        # The data say most of these parameters, so their steps must be shorter.
        unit = std._replace(shapes=std.shapes / 2, log_stds=std.log_stds / 2, log_slopes=std.log_slopes / 1.5)
        return Hyperprior(centre, std, unit)


def shares_within(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The share of each column's variance that lies within tasks. The rows lie task by task."""
    means = np.add.reduceat(values, np.cumsum(lengths) - lengths) / lengths[:, None]
    return (values - means.repeat(lengths, 0)).var(0) / (values.var(0) + 1e-12)
