"""Expectation propagation (Minka, 2001), for labels that give only an interval of z."""

from typing import NamedTuple

from ebml_jax.numerics.arrays import Array, namespace
from ebml_jax.numerics.truncation import stand_in
from ebml_jax.tables.process.systems import Signal

SWEEPS = 3


class Evidence(NamedTuple):
    """For each label a value of z and a variance, its blur, that act on other rows as the label does."""

    values: Array
    blur: Array

    def deviations(self, signal: Signal) -> Array:
        """Of the values from the shared mean, and zero at padding."""
        return (self.values - signal.rows.mean[..., 0]) * signal.mask


def evidence_of(signal: Signal, lower: Array, upper: Array, exact: bool) -> Evidence:
    """All labels are updated at once, each against its prediction from the others."""
    if exact:
        return Evidence(lower, 0 * lower)
    xp, rows = namespace(lower), signal.rows
    mean, noise = rows.mean[..., 0], rows.noise[..., 0]
    values, blur = stand_in(mean, rows.variance + noise, lower, upper)
    for _ in range(SWEEPS):
        system = signal.plus(noise + blur)
        variance = 1 / system.precisions
        residual = system.solve(Evidence(values, blur).deviations(signal)[..., None])[..., 0] * variance
        values, blur = stand_in(values - residual, xp.maximum(variance - blur, noise), lower, upper)
    return Evidence(values, blur)
