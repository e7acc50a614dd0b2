"""One score from all the evidence: the task energy, the tails of two families of statistics, and Eq. 9.

Each part is put on the scale of −log p, by an exponential tail through two of its quantiles on calibration
tasks. The score is log Σ weight / p, so any one part can raise the alarm. It is then calibrated as a whole.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.data.columns import numpy_for
from ebml_jax.energy.tasks.contrast import column_energies
from ebml_jax.energy.tasks.statistics import SHARES, Profile, Statistics
from ebml_jax.task import PyTree, Scalar

PARTS = {"task_energy": 0.6, "tails": 0.1, "patterns": 0.1, "energy_sum": 0.2}
"""Their weights, which are about their shares of the false alarms."""
TAIL_CHANCES = np.array([0.2, 0.03])
STEEPNESS = 4.0
"""A statistic's −log p, for each unit of its surprise."""
STEEPEST = 0.25
"""The least unit of surprise past 1, as a share of the unit before it."""
LEAST_SCALE = 0.1
HIGHEST_ENERGY = 1e12
"""It stands in for one that overflows."""


class Usual(NamedTuple):
    """Each column in training, in its own units, for the sentence that explains an alarm."""

    low: Any
    high: Any
    """Most tasks have their mean between these two."""
    spread: Any
    """The standard deviation within a typical task."""
    missing: Any


class TaskAlarm(NamedTuple):
    """What all members share. An axis of `kinds` is for tasks with labels, and then for tasks without.

    Attributes:
        tails: The two quantiles of each part.
        unlabelled_scores: Like `Calibration.scores`, from the inputs alone.
    """

    profile: Profile
    usual: Usual
    tails: Float[Array | np.ndarray, "calibrated_sizes kinds 2 parts"]
    unlabelled_scores: Float[Array | np.ndarray, "calibrated_sizes tasks"]


class Reading(NamedTuple):
    """What is measured on a support set."""

    statistics: Float[Array, " statistics"]
    energy_sum: Scalar
    size: Any
    labelled: Any


class Evidence(NamedTuple):
    parts: Float[Array, " parts"]
    columns: Float[Array, " columns"]
    """Each column's term of the task energy."""
    surprises: Float[Array, " statistics"]
    """How far each statistic is above its median. One in fifty familiar tasks passes 1, and one passes −1."""

    @property
    def score(self) -> Scalar:
        return combined(self.parts)


def in_tails(parts: Any, low: Any, high: Any) -> Any:
    """Each part as −log p, given its two quantiles."""
    near, far = -np.log(TAIL_CHANCES)
    return near + (far - near) * (parts - low) / (high - low).clip(LEAST_SCALE)


def combined(parts: Any) -> Any:
    return functools.reduce(
        numpy_for(parts).logaddexp,
        (parts[..., n] + np.log(weight) for n, weight in enumerate(PARTS.values())),
    )


def fit_scales(statistics: Statistics, vectors: np.ndarray, size: int) -> Float[np.ndarray, "5 statistics"]:
    """The medians over real sets of one size; the units of surprise below and above; and those past 1."""
    rarest, rare, median = np.quantile(vectors, [[0.002, 0.998], [0.02, 0.98], [0.5, 0.5]], axis=0)
    least = np.maximum(LEAST_SCALE, np.isin(statistics.places.names, SHARES) * 0.7 / size)
    near = np.maximum(abs(rare - median), least)
    # An exponential tail through the two quantiles. Few tasks would make it seem to end at once.
    far = np.maximum(abs(rarest - rare) * STEEPNESS / np.log(10), np.maximum(STEEPEST * near, least))
    return np.vstack([median[0], near, far], dtype=np.float32)


def surprises(statistics: Statistics, sizes: Array, scales: Array, reading: Reading) -> Array:
    """`scales` are interpolated between the `sizes`, on a log scale."""
    place = jnp.interp(jnp.log(jnp.maximum(reading.size, 1)), jnp.log(sizes), jnp.arange(len(sizes)))
    nearness = jax.nn.relu(1 - jnp.abs(place - jnp.arange(len(sizes))))
    median, *units = jnp.tensordot(nearness, scales, 1, precision="highest")
    side, distance = jnp.sign(reading.statistics - median), jnp.abs(reading.statistics - median)
    near, far = jnp.where(side > 0, jnp.array(units[1::2]), jnp.array(units[::2]))
    surprise = jnp.minimum(distance / near, 1) + jax.nn.relu(distance - near) / far
    return side * surprise * (reading.labelled | statistics.without_labels)


def network_inputs(surprise: Array, reading: Reading) -> Array:
    size = jnp.maximum(reading.size, 1)
    return jnp.append(
        jnp.arcsinh(1.5 * surprise), jnp.array([jnp.log(size) - 2, 3 / size, 2 * ~reading.labelled])
    )


def weigh(statistics: Statistics, task_energy: PyTree, reading: Reading) -> Evidence:
    """By one member. Each part is still on a scale of its own."""
    surprise = surprises(statistics, task_energy["sizes"], task_energy["scales"], reading)
    columns = column_energies(task_energy["network"], network_inputs(surprise, reading))
    # Apart, or the few real tasks with extreme values would hide repeated and missing ones.
    is_share = np.isin(statistics.places.names, SHARES)
    tails = (jax.nn.logsumexp(STEEPNESS * jnp.abs(surprise[own])) for own in (~is_share, is_share))
    energy_sum = jnp.nan_to_num(reading.energy_sum, nan=HIGHEST_ENERGY).clip(max=HIGHEST_ENERGY)
    parts = jnp.array([jax.nn.logsumexp(columns), *tails, energy_sum * reading.labelled])
    return Evidence(parts, columns, surprise)
