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
    worth: Array
    """The share of its variance that the label removes: one if it is exact, and zero if it says nothing."""

    def deviations(self, signal: Signal) -> Array:
        """Of the values from the shared mean, and zero at padding."""
        return (self.values - signal.rows.mean[..., 0]) * signal.mask


def evidence_of(signal: Signal, lower: Array, upper: Array, exact: bool) -> Evidence:
    """All labels are updated at once, each against its prediction from the others."""
    if exact:
        return Evidence(lower, 0 * lower, 0 * lower + 1)
    xp, noise = namespace(lower), signal.rows.noise[..., 0]

    def against(mean: Array, variance: Array) -> Evidence:
        values, blur = stand_in(mean, variance, lower, upper)
        return Evidence(values, blur, variance / (variance + blur))

    evidence = against(signal.rows.mean[..., 0], signal.rows.variance + noise)
    for _ in range(SWEEPS):
        system = signal.plus(noise + evidence.blur)
        variance = 1 / system.precisions
        residual = system.solve(evidence.deviations(signal)[..., None])[..., 0] * variance
        evidence = against(evidence.values - residual, xp.maximum(variance - evidence.blur, noise))
    return evidence
