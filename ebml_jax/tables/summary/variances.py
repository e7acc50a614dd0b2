"""What the shared mean leaves of the labels' variance: between tasks, within them, and noise."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ebml_jax.columns.inputs import Categorical, Levels, Numeric
from ebml_jax.columns.schema import Schema
from ebml_jax.numerics.arrays import masked_mean
from ebml_jax.tables.process.kernel import LEAST_NOISE, Rows, covariance
from ebml_jax.tables.process.prior import Prior
from ebml_jax.tables.process.training import ANCHORS, Batch
from ebml_jax.tables.summary.posterior import SharedPosterior

MOST_TASKS = 200
FEWEST_LEVELS = 3
"""A category with fewer has an effect, but hardly a variance."""
MOST_SLOPES = 3
"""Of the inputs that matter most."""


class Variance(NamedTuple):
    source: str
    variance: float
    """In the units of z."""
    is_part: bool = True
    """Whether it is part of the labels' variance. That of a slope has other units."""


def variances(
    schema: Schema,
    posterior: SharedPosterior,
    priors: Sequence[Prior],
    outer: Sequence[str],
    ranked: Sequence[int],
) -> list[Variance]:
    """The mean of the members' `priors`. `outer` names the outer groups, and `ranked` orders the inputs."""
    tasks = [rows[:ANCHORS] for rows in posterior.tasks[:MOST_TASKS]]
    batch = posterior.training.batch(tasks, max(map(len, tasks)))
    values = schema.decode(batch.x, np.zeros((*batch.mask.shape, schema.target_width)))
    slopes = {
        schema.inputs[place].name: _slope_weights(schema.inputs[place], values[..., place], batch.mask)
        for place in ranked
    }
    slopes = dict([item for item in slopes.items() if item[1].any()][:MOST_SLOPES])
    found = collections.defaultdict(list)
    for prior in priors:
        for source, variance, is_part in _of_member(schema, prior, batch, outer, slopes):
            found[source, is_part].append(variance)
    own = [Variance(source, float(np.mean(each)), is_part) for (source, is_part), each in found.items()]
    return sorted([*_of_small_categories(schema, posterior), *own], key=lambda each: not each.is_part)


def _of_member(
    schema: Schema, prior: Prior, batch: Batch, outer: Sequence[str], slopes: dict[str, np.ndarray]
) -> Iterator[Variance]:
    layout, mixture, mask = schema.layout, prior.mixture, batch.mask
    for column, place in zip(schema.with_codes, np.cumsum([0, *np.add(layout.levels, 1)]), strict=False):
        yield Variance(f"between levels of {schema.inputs[column].name}", prior.shared.doubts[int(place)])

    # The doubt about a level's effect is no noise.
    rows = prior._replace(shared=prior.shared._replace(doubts=0 * prior.shared.doubts)).rows(layout, batch.x)
    scales = (np.exp(mixture.log_weights) * mixture.scales)[:, 0]
    linear, stds = rows.linear * scales.sum() ** 0.5, rows.stds * (scales @ mixture.freedoms) ** 0.5
    rows = rows._replace(linear=linear, stds=stds)
    parts, unforeseeable = _by_level(prior, rows, outer), _unforeseeable(rows, mask)
    parts["between tasks"] -= unforeseeable[..., None] * np.eye(mask.shape[1])
    noise = rows.noise[..., 0] * (scales @ mixture.noises) + unforeseeable
    means = mask / mask.sum(-1, keepdims=True)
    between = {source: _variance_of_sum(matrices, means) for source, matrices in parts.items()}
    yield from (Variance(source, variance) for source, variance in between.items())
    yield Variance(
        "within tasks",
        max(masked_mean(rows.variance - unforeseeable, mask, -1).mean() - sum(between.values()), 0),
    )
    yield Variance("noise", masked_mean(noise, mask, -1).mean())
    for name, weights in slopes.items():
        for source, matrices in parts.items():
            yield Variance(f"slope of {name}, {source}", _variance_of_slope(matrices, weights), is_part=False)


def _unforeseeable(rows: Rows, mask: np.ndarray) -> np.ndarray:
    """The variance of each row's curve that no other row of its task shares, and so is noise."""
    curves = rows._replace(linear=0 * rows.linear, stds=rows.stds * mask[..., None])
    matrices = covariance(curves, curves) + LEAST_NOISE * rows.variance.mean() * np.eye(mask.shape[1])
    return 1 / np.linalg.inv(matrices).diagonal(axis1=1, axis2=2)


def _by_level(prior: Prior, rows: Rows, outer: Sequence[str]) -> dict[str, np.ndarray]:
    """The covariance matrix of each task's rows, split among its outer groups and itself."""
    along = rows.linear @ prior.nesting.directions
    shared = zip(outer, prior.nesting.covariances[:-1], strict=True)
    parts = {f"between groups of {name}": along @ part @ along.mT for name, part in shared}
    return parts | {"between tasks": covariance(rows, rows) - sum(parts.values())}


def _variance_of_sum(matrices: np.ndarray, weights: np.ndarray) -> float:
    return float(np.einsum("ti,tij,tj->t", weights, matrices, weights).mean())


def _variance_of_slope(matrices: np.ndarray, centred: np.ndarray) -> float:
    """Of each task's least-squares slope. A task counts for as much as its rows say of that."""
    return _variance_of_sum(matrices, centred) / float(((centred**2).sum(-1) ** 2).mean())


def _slope_weights(column: object, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A number less its mean in each task. It is zero where the input is no number, or does not vary."""
    if not isinstance(column, Numeric):
        return np.zeros(mask.shape)
    real = mask & ~np.isnan(values)
    centred = np.where(real, values - masked_mean(values, real, -1)[:, None], 0)
    return centred * (abs(centred) > 1e-5 * abs(np.nan_to_num(values)).max())


def _of_small_categories(schema: Schema, posterior: SharedPosterior) -> Iterator[Variance]:
    """The expected variance among the effects of the levels."""
    # The first effect is the intercept.
    firsts = 1 + np.cumsum([0, *schema.dense_widths])
    for column, first in zip(schema.inputs, firsts, strict=False):
        if (
            isinstance(column, Categorical)
            and not isinstance(column, Levels)
            and len(column.levels) >= FEWEST_LEVELS
        ):
            own = slice(first, first + len(column.levels))
            spread = (
                posterior.effects.means[own].var(ddof=1) + posterior.effects.root[:, own].var(1, ddof=1).sum()
            )
            yield Variance(f"between levels of {column.name}", float(spread))
