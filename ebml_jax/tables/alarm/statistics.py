"""A set of rows of any size as one vector of plain statistics, each of which belongs to a column."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from ebml_jax.columns.inputs import SQUASH_FROM, Date, Numeric
from ebml_jax.columns.schema import Schema, is_choice
from ebml_jax.numerics.arrays import Array, namespace
from ebml_jax.tables.predictor import LeftOut
from ebml_jax.tables.rows import RowSets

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

    common: Array
    """(numbers, values): each number's commonest values. NaN fills the rest."""
    relations: Array
    """(features + 1, numbers): gives what a linear model of the other inputs leaves of each number, in
    standard deviations."""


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

    @functools.cached_property
    def of_patterns(self) -> np.ndarray:
        """Which entries are shares of rows."""
        return np.isin(self.places.names, SHARES)

    @functools.cached_property
    def membership(self) -> np.ndarray:
        """(features, columns): 1 where the feature belongs to the column."""
        return (self.owners[:, None] == np.arange(len(self.schema.columns))).astype(np.float32)

    @functools.cached_property
    def zero_is_blank(self) -> np.ndarray:
        """For each column, whether features that are all zero stand for a missing value. A flag's do not."""
        return ~np.array(
            [isinstance(column, Numeric) and is_choice(column) for column in self.schema.columns]
        )

    def features(self, x: Array, y: Array) -> Array:
        xp = namespace(x, y)
        squashed = SQUASH_FROM * xp.arcsinh(y / SQUASH_FROM)
        return xp.concatenate([x[..., : self.targets[0]], squashed], -1, dtype=np.float32).clip(
            -LARGEST, LARGEST
        )

    def blanks(self, features: Array) -> Array:
        """A missing number has its flag. Any other missing value, or an unknown level, is all zeros."""
        zeros = (abs(features) @ self.membership < SAME / 10) & self.zero_is_blank
        return zeros | (features[..., self.flags] @ self.membership[self.flags] > 0.5)

    def profile(self, x: np.ndarray, y: np.ndarray, tasks: np.ndarray) -> Profile:
        """From a sample of encoded training rows, and their tasks."""
        features = self.features(x, y)
        blanks = self.blanks(features)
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

    def __call__(self, profile: Profile, rows: RowSets, fit: LeftOut) -> Array:
        """(..., sets, statistics), with the axis of members that `fit` has, if it has one."""
        # With the rows first, a sum over them runs along whole contiguous slices, which is far quicker.
        xp, (x, y, mask) = namespace(rows.x, fit.residuals), (part.swapaxes(0, 1) for part in rows)
        features, real = self.features(x, y), mask[..., None]
        blanks = self.blanks(features)
        known = real & ~blanks[..., self.owners]
        centred, means, spreads = _standardised(features, known)
        numbers, has_number = features[..., self.numbers], known[..., self.numbers]
        left = features @ profile.relations[:-1] + profile.relations[-1]
        _, left_means, left_spreads = _standardised(left, has_number)
        first, second = self.pairs
        entries = {
            "mean": means[:, self.numbers],
            "spread": xp.log(spreads[:, self.numbers]),
            "lowest": -_highest(-numbers, has_number),
            "highest": _highest(numbers, has_number),
            "low_outlier": -_highest(-centred[..., self.numbers], has_number),
            "high_outlier": _highest(centred[..., self.numbers], has_number),
            "uncommon": _mean(~_is_common(numbers, profile.common), has_number),
            "relation_mean": left_means,
            "relation_spread": xp.log(left_spreads),
            "relation_outlier": _highest(abs(left), has_number),
            "blank": _mean(blanks, real),
            "ties": self._ties(x, features, real & ~blanks),
            "share": _mean(features[..., self.indicators], real),
            **_of_fit(fit, mask, spreads[:, self.targets]),
            "correlation": _mean(centred[..., first] * centred[..., second], real),
        }
        parts = [
            xp.broadcast_to(entries[name], (*fit.prior.shape, entries[name].shape[-1])) for name in self.order
        ]
        vector = xp.concatenate(parts, -1, dtype=np.float32)
        return xp.where(xp.isnan(vector), LARGEST, vector).clip(-LARGEST, LARGEST) * ~self.of_calendar

    @functools.cached_property
    def order(self) -> list[str]:
        return list(dict.fromkeys(self.places.names.tolist()))

    @functools.cached_property
    def key_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """For the features and for the codes of levels. Equal sums under these weights are equal values."""
        of_features = self.membership * np.sqrt(2 + np.arange(len(self.owners), dtype=np.float32))[:, None]
        return of_features, np.eye(len(self.schema.columns), dtype=np.float32)[self.schema.with_codes]

    def _ties(self, x: Array, features: Array, known: Array) -> Array:
        """For each column, the root of the share of pairs of rows that have the same value."""
        xp, (of_features, of_codes) = namespace(x), self.key_weights
        keys = features @ of_features + self.schema.layout.split(x)[1].astype(np.float32) @ of_codes
        keys, count = xp.where(known, keys, np.nan), known.sum(0)
        first, second = np.triu_indices(len(keys), 1)
        equal = (abs(keys[first] - keys[second]) < SAME / 10).sum(0)
        return xp.sqrt(2 * equal / xp.maximum(count * (count - 1), 1))


def _of_fit(fit: LeftOut, mask: Array, spreads: Array) -> dict[str, Array]:
    """`mask` is (rows, sets)."""
    xp = namespace(fit.residuals)
    residuals, std, energies = (xp.moveaxis(part, -2, 0) for part in (*fit[:2], fit.energies[..., None]))
    real = mask.reshape(len(mask), *[1] * (fit.prior.ndim - 1), -1, 1)
    residuals = residuals.clip(-1e4, 1e4)
    white = xp.arcsinh(residuals / std)
    worst = _highest(abs(white), real)
    error = xp.sqrt(_mean(residuals**2, real)) + LEAST_SPREAD
    return {
        "fit_bias": _mean(white, real),
        "fit_error": xp.log(error),
        "fit_outlier": worst,
        "fit_others": xp.sqrt(_mean(white**2, real & (abs(white) < worst))),
        "fit_share": xp.log(error / spreads),
        "fit_std": _mean(xp.log(std), real),
        "fit_energy": xp.arcsinh(_mean(energies, real)) + 0 * spreads,
        "prior": xp.arcsinh(fit.prior)[..., None],
    }


def _mean(values: Array, known: Array) -> Array:
    """Over the first axis, like the next two."""
    xp = namespace(values, known)
    return xp.where(known, values, 0).sum(0, dtype=np.float32) / xp.maximum(known.sum(0, dtype=np.float32), 1)


def _standardised(values: Array, known: Array) -> tuple[Array, Array, Array]:
    """Within the set, with zeros for what is not known; the means; and the spreads."""
    means = _mean(values, known)
    spreads = _mean((values - means) ** 2, known) ** 0.5 + LEAST_SPREAD
    return (values - means) / spreads * known, means, spreads


def _highest(values: Array, known: Array) -> Array:
    xp = namespace(values, known)
    return xp.where(known.any(0), xp.where(known, values, -np.inf).max(0), 0)


def _is_common(numbers: Array, common: np.ndarray) -> Array:
    """Whether each value is one of its column's `common` ones."""
    xp, columns = namespace(numbers), []
    for place, values in enumerate(np.sort(common, axis=1)):
        values, own = values[~np.isnan(values)], numbers[..., place]
        if len(values):
            nearest = xp.asarray(values)[xp.searchsorted((values[1:] + values[:-1]) / 2, own)]
        columns.append(abs(own - nearest) < SAME if len(values) else xp.zeros(own.shape, bool))
    return xp.stack(columns, -1) if columns else numbers > 0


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
