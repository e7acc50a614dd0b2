"""Weak priors, which keep the kernel's parameters near their usual values when tasks are few."""

from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.tables.process import basis, kernel
from ebml_jax.tables.process.kernel import Kernel

H = dict(
    shape=0.15,
    shape_bump=0.1,
    shape_mean=0.15,
    mod=0.2,
    mod_bump=0.2,
    mod_mean=0.3,
    floor=0.1,
    std=1.5,
    slope=1.5,
    rate=1.0,
    slope0=0.1,
    amp0=0.15,
    rate0=0.7,
    rough0=0.3,
    p_shape=0.1,
    p_mod=0.3,
    shape1=0.5,
)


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
        lines = basis.line_blocks(layout)
        groups, curves = max(lines.max(), 1), max(basis.curve_count(layout), 1)
        kinds = np.repeat([0, 1, 2, 3], [1, len(lines) - 1, len(within) - len(lines) - 1, 1])
        trust = np.sqrt(H["floor"] + (1 - H["floor"]) * within)
        trust[0] = 1
        shapes = (
            np.array([H["shape1"], H["shape"] / groups**0.5, H["shape_bump"] / curves**0.5, H["shape_mean"]])[
                kinds
            ]
            * trust
            * spread
            * 2
        )
        modulations = (
            np.array([1e-3, H["mod"] / groups**0.5, H["mod_bump"] / curves**0.5, H["mod_mean"]])[kinds]
            * trust
        )
        std = Kernel(
            shapes=np.tile(shapes[:, None], kernel.SHAPES),
            modulations=np.tile(modulations[:, None], 3),
            log_stds=np.full(3 + len(layout.levels), H["std"]),
            log_slopes=np.full(lines.max() + 2, H["slope"]),
            log_rates=np.full((2, lines.max() + 2), H["rate"]),
        )
        slopes = np.append(0.3, np.full(lines.max() + 1, H["slope0"] / groups**0.5))
        centre = Kernel(
            shapes=0 * std.shapes,
            modulations=0 * std.modulations,
            log_stds=np.log(spread * np.array([0.4, *[H["amp0"]] * (2 + len(layout.levels))])),
            log_slopes=np.log(spread * slopes),
            log_rates=np.log(np.array([[H["rate0"]], [H["rough0"]]]) / groups**0.5) + 0 * std.log_rates,
        )
        unit = Kernel(
            std.shapes,
            std.modulations,
            *(
                0 * part + u
                for part, u in zip(
                    std[2:], (H.get("u1", 0.7), H.get("u2", 1.0), H.get("u3", 1.0)), strict=True
                )
            ),
        )
        return Hyperprior(centre, std, unit._replace(shapes=unit.shapes * H.get("u0", 0.5)))


def shares_within(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The share of each column's variance that lies within tasks. The rows lie task by task."""
    means = np.add.reduceat(values, np.cumsum(lengths) - lengths) / lengths[:, None]
    return (values - means.repeat(lengths, 0)).var(0) / (values.var(0) + 1e-12)
