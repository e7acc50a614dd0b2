"""A set of rows of any size as one vector of plain statistics, each of which belongs to a column."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ebml_jax.data.columns import SQUASH_FROM, Date, Numeric
from ebml_jax.data.schema import Schema, is_choice
from ebml_jax.numerics.linear_systems import product
from ebml_jax.task import Points, Scalar

LEAST_SPREAD = 0.02
"""In encoded units. It is added to each spread, whose logarithm then stays finite."""
SAME = 1e-3
"""Encoded values this close are equal, also after single precision has rounded them."""
COMMON_VALUES = 64
FEWEST_TASKS_WITH_VALUE = 8
"""A value that fewer tasks share may be one task's own, which a new task would not have."""
MOST_PAIRED = 10
"""The correlations of so many numbers with each other count, since pairs grow as the square."""
MOST_RELATED = 24
LARGEST = 50.0

BY_NUMBER = ("mean", "spread", "lowest", "highest", "low_outlier", "high_outlier", "uncommon")
OF_RELATION = ("relation_mean", "relation_spread", "relation_outlier")
OF_FIT = ("fit_bias", "fit_error", "fit_outlier", "fit_others", "fit_share", "fit_std", "fit_energy")
OF_LEVEL = ("mean", "lowest", "highest", "uncommon", *OF_RELATION)
SHARES = ("uncommon", "blank", "ties", "share")
"""These move in steps of one row."""


class Profile(NamedTuple):
    """What the statistics need to know of the training rows."""

    common: Float[Array | np.ndarray, "numbers values"]
    """Each number's commonest values. NaN fills the rest."""
    relations: Float[Array | np.ndarray, "features+1 numbers"]
    """Gives what a linear model of the other inputs leaves of each number, in standard deviations."""


class LeftOut(NamedTuple):
    """The learner on a support set, each row predicted from the others."""

    residuals: Float[Array, "rows targets"]
    std: Float[Array, "rows targets"]
    energies: Float[Array, " rows"]
    prior: Scalar


class Places(NamedTuple):
    """For each entry of the vector."""

    names: np.ndarray
    columns: np.ndarray
    """An index into the inputs and then the targets."""
    partners: np.ndarray
    """The other column of a correlation, or the same one again."""


@dataclasses.dataclass(frozen=True)
class Statistics:
    """A feature is a dense encoded input or an encoded target. A number is one that varies smoothly."""

    schema: Schema

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """Each feature's column."""
        widths = [*self.schema.dense_widths, *(target.width for target in self.schema.targets)]
        return np.repeat(np.arange(len(widths)), widths)

    @functools.cached_property
    def targets(self) -> np.ndarray:
        return np.flatnonzero(self.owners >= len(self.schema.inputs))

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        columns = self.schema.columns
        amounts = [feature for feature in self.targets if not is_choice(columns[self.owners[feature]])]
        return np.array([*self.schema.layout.numbers, *amounts], int)

    @functools.cached_property
    def indicators(self) -> np.ndarray:
        """Flags, levels and the phases of cycles."""
        return np.setdiff1d(np.arange(len(self.owners)), [*self.numbers, *self.flags])

    @functools.cached_property
    def flags(self) -> np.ndarray:
        """The features that say that a number is missing."""
        optional = [isinstance(column, Numeric) and column.optional for column in self.schema.columns]
        return np.bincount(self.owners).cumsum()[optional] - 1

    @functools.cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Of features: the first target with all others but rare levels, and some numbers with each other."""
        narrow = np.bincount(self.owners)[self.owners[self.indicators]] <= MOST_PAIRED
        others = np.setdiff1d([*self.numbers, *self.indicators[narrow]], self.targets[:1])
        inputs = np.setdiff1d(self.numbers, self.targets)[:MOST_PAIRED]
        first, second = (inputs[side] for side in np.triu_indices(len(inputs), 1))
        return np.append(0 * others + self.targets[0], first).astype(int), np.append(others, second).astype(
            int
        )

    @functools.cached_property
    def places(self) -> Places:
        every, of_targets = np.arange(len(self.schema.columns)), self.owners[self.targets]
        columns = {
            **dict.fromkeys(BY_NUMBER + OF_RELATION, self.owners[self.numbers]),
            **dict.fromkeys(("blank", "ties"), every),
            "share": self.owners[self.indicators],
            **dict.fromkeys(OF_FIT, of_targets),
            "prior": of_targets[:1],
            "correlation": self.owners[self.pairs[0]],
        }
        partners = columns | {"correlation": self.owners[self.pairs[1]]}
        names = np.repeat(list(columns), list(map(len, columns.values())))
        return Places(names, *(np.concatenate(list(each.values())) for each in (columns, partners)))

    @functools.cached_property
    def of_calendar(self) -> np.ndarray:
        """Which entries say only when a task took place. They stay zero, as new tasks come later."""
        dates = np.array([isinstance(column, Date) for column in self.schema.columns])
        return dates[self.places.columns] & np.isin(self.places.names, OF_LEVEL)

    @functools.cached_property
    def without_labels(self) -> np.ndarray:
        """Which entries a task without labels has. Its rows may be any stretch of the time."""
        inputs = [column.name != self.schema.time for column in self.schema.inputs]
        known = np.pad(inputs, (0, len(self.schema.targets)))
        return known[self.places.columns] & known[self.places.partners]

    def features(self, x: Array, y: Array) -> Float[Array, "rows features"]:
        squashed = SQUASH_FROM * jnp.arcsinh(y / SQUASH_FROM)
        return jnp.hstack([x[:, : self.targets[0]], squashed]).clip(-LARGEST, LARGEST)

    def blanks(self, features: Array) -> Bool[Array, "rows columns"]:
        """A missing number has its flag. Any other missing value, or an unknown level, is all zeros."""
        members = self.owners[:, None] == np.arange(len(self.schema.columns))
        flags = members & np.isin(np.arange(len(members)), self.flags)[:, None]
        is_flag = [isinstance(column, Numeric) and is_choice(column) for column in self.schema.columns]
        zeros = (product(jnp.abs(features), 1.0 * members) < SAME / 10) & ~np.array(is_flag)
        return zeros | (product(features, 1.0 * flags) > 0.5)

    def profile(self, x: Any, y: Any, tasks: np.ndarray) -> Profile:
        """From a sample of encoded training rows, and their tasks."""
        features, blanks = jax.device_get(jax.jit(self._features_and_blanks)(x[:, : self.targets[0]], y))
        common = np.full((len(self.numbers), COMMON_VALUES), np.nan, np.float32)
        relations = np.zeros((len(self.owners) + 1, len(self.numbers)), np.float32)
        design = np.pad(features.astype(float), ((0, 0), (0, 1)), constant_values=1)
        covariance = np.cov(features.T)
        trends = [n for n in self.numbers if isinstance(self.schema.columns[self.owners[n]], Date)]
        for place, number in enumerate(self.numbers):
            known = ~blanks[:, self.owners[number]]
            values = _common_values(features[known, number], tasks[known])
            common[place, : len(values)] = values
            others = np.setdiff1d([*self.numbers, *self.flags], [*self.targets, *trends, number]).astype(int)
            related = np.sort(others[np.argsort(-np.abs(covariance[number, others]))[:MOST_RELATED]])
            used = [*related, len(self.owners), number]
            relations[used, place] = _relation(design[:, used][known], tasks)
        return Profile(common, relations)

    def _features_and_blanks(self, x: Array, y: Array) -> tuple[Array, Array]:
        return (features := self.features(x, y)), self.blanks(features)

    def __call__(self, profile: Profile, rows: Points, fit: LeftOut) -> Float[Array, " statistics"]:
        features, blanks = self._features_and_blanks(rows.x, rows.y)
        known = rows.mask[:, None] & ~blanks[:, self.owners]
        centred, means, spreads = _standardised(features, known)
        numbers, has_number = features[:, self.numbers], known[:, self.numbers]
        lowest, highest = _extremes(numbers, has_number)
        low_outlier, high_outlier = _extremes(centred[:, self.numbers], has_number)
        is_common = (jnp.abs(numbers[..., None] - profile.common) < SAME).any(-1)
        left = product(features, jnp.asarray(profile.relations[:-1])) + profile.relations[-1]
        _, left_means, left_spreads = _standardised(left, has_number)
        first, second = self.pairs
        entries = {
            "mean": means[self.numbers],
            "spread": jnp.log(spreads[self.numbers]),
            **{
                "lowest": lowest,
                "highest": highest,
                "low_outlier": low_outlier,
                "high_outlier": high_outlier,
            },
            "uncommon": _mean(~is_common, has_number),
            "relation_mean": left_means,
            "relation_spread": jnp.log(left_spreads),
            "relation_outlier": _extremes(jnp.abs(left), has_number)[1],
            "blank": rows.mean(blanks),
            "ties": self._ties(rows, features, blanks),
            "share": rows.mean(features[:, self.indicators]),
            **_of_fit(fit, rows.mask[:, None], spreads[self.targets]),
            "correlation": rows.mean(centred[:, first] * centred[:, second]),
        }
        vector = jnp.concatenate([entries[name] for name in dict.fromkeys(self.places.names)])
        return jnp.nan_to_num(vector, nan=LARGEST).clip(-LARGEST, LARGEST) * ~self.of_calendar

    def _ties(self, rows: Points, features: Array, blanks: Array) -> Float[Array, " columns"]:
        """The root of the share of pairs of rows that have the same value."""
        members = self.owners[:, None] == np.arange(len(self.schema.columns))
        # Equal sums under these weights are equal values.
        keys = product(features, members * np.sqrt(2.0 + np.arange(len(members)))[:, None])
        keys = keys.at[:, self.schema.with_codes].add(self.schema.layout.split(rows.x)[1])
        known = rows.mask[:, None] & ~blanks
        pairs = known[:, None] & known & ~np.eye(len(keys), dtype=bool)[..., None]
        equal = jnp.abs(keys[:, None] - keys) < SAME / 10
        return jnp.sqrt((equal & pairs).sum((0, 1)) / jnp.maximum(pairs.sum((0, 1)), 1))


def _of_fit(fit: LeftOut, real: Array, spreads: Array) -> dict[str, Array]:
    residuals = fit.residuals.clip(-1e4, 1e4)
    white = jnp.arcsinh(residuals / fit.std)
    worst = _extremes(jnp.abs(white), real)[1]
    error = jnp.sqrt(_mean(residuals**2, real)) + LEAST_SPREAD
    return {
        "fit_bias": _mean(white, real),
        "fit_error": jnp.log(error),
        "fit_outlier": worst,
        "fit_others": jnp.sqrt(_mean(white**2, real & (jnp.abs(white) < worst))),
        "fit_share": jnp.log(error / spreads),
        "fit_std": _mean(jnp.log(fit.std), real),
        "fit_energy": jnp.arcsinh(_mean(fit.energies[:, None], real)) + 0 * spreads,
        "prior": jnp.arcsinh(fit.prior)[None],
    }


def _mean(values: Array, known: Array) -> Array:
    return jnp.where(known, values, 0).sum(0) / jnp.maximum(known.sum(0), 1)


def _standardised(values: Array, known: Array) -> tuple[Array, Array, Array]:
    """Within the set, with zeros for what is not known; the means; and the spreads."""
    means = _mean(values, known)
    spreads = jnp.sqrt(_mean((values - means) ** 2, known)) + LEAST_SPREAD
    return jnp.where(known, (values - means) / spreads, 0), means, spreads


def _extremes(values: Array, known: Array) -> tuple[Array, Array]:
    ends = jnp.where(known, values, jnp.inf).min(0), jnp.where(known, values, -jnp.inf).max(0)
    return jnp.where(known.any(0), ends[0], 0), jnp.where(known.any(0), ends[1], 0)


def _common_values(values: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """None, unless they hold most of the rows, as for a rating or a reading in whole units."""
    distinct, codes, rows = np.unique(values, return_inverse=True, return_counts=True)
    sharing = np.bincount(np.unique(codes * (tasks.max(initial=0) + 1) + tasks) // (tasks.max(initial=0) + 1))
    chosen = np.argsort(-sharing, stable=True)[:COMMON_VALUES]
    chosen = chosen[sharing[chosen] >= FEWEST_TASKS_WITH_VALUE]
    return distinct[chosen if 2 * rows[chosen].sum() > len(values) else []]


def _relation(design: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """The weights that give the last column's residual. The ridge keeps it from recalling single tasks."""
    moments = design.T @ design / max(len(design), 1)
    ridge = np.eye(len(moments) - 1) * len(moments) / len(np.unique(tasks)) / 4
    weights = np.append(-np.linalg.solve(moments[:-1, :-1] + ridge, moments[:-1, -1]), 1)
    return weights / (np.sqrt(max(weights @ moments @ weights, 0)) + LEAST_SPREAD)
