"""Generic faults, put into one or two columns of real support sets in the data's own units.

Langevin chains would make negatives that look like no fault that happens.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ebml_jax.columns.inputs import Date, Molecule
from ebml_jax.columns.schema import Schema, is_choice

TARGET_SHARE = 0.4
"""At least this share of the faults is in a target, where they do the most harm."""
ON_GRID = 0.7
"""This share of the faults gives only values that training had, or their last digits would betray them."""
IN_SOME_ROWS = 0.2

Values = Float[np.ndarray, "sets rows"]
Sets = Float[np.ndarray, "sets rows columns"]


class Column(NamedTuple):
    """The column that is to be spoiled in each set, another one of that set, and their usual spreads."""

    values: Values
    spread: Float[np.ndarray, "sets 1"]
    other: Values
    other_spread: Float[np.ndarray, "sets 1"]
    levels: np.ndarray
    random: np.random.Generator

    def between(self, least: float, most: float) -> np.ndarray:
        """For each set, a number of either sign, whose size is uniform on a log scale."""
        sizes = least * (most / least) ** self.random.random(self.spread.shape)
        return sizes * self.random.choice([-1, 1], self.spread.shape)

    def factor(self) -> np.ndarray:
        return np.exp(self.between(np.log(1.5), np.log(50)))

    def in_some_rows(self, changed: Values) -> Values:
        partly = self.random.random(self.spread.shape) < IN_SOME_ROWS
        return np.where(partly & (self.random.random(self.values.shape) < 0.5), self.values, changed)


def rescaled(column: Column) -> Values:
    return column.in_some_rows(column.values * column.factor())


def shifted(column: Column) -> Values:
    return column.in_some_rows(column.values + column.spread * column.between(1.5, 8))


def converted(column: Column) -> Values:
    """To a unit with another size and another zero."""
    factor = np.exp(column.between(np.log(1.4), np.log(3)))
    return factor * (column.values + column.spread * column.between(0.5, 3))


def shuffled(column: Column) -> Values:
    return column.random.permuted(column.values, axis=1)


def stuck(column: Column) -> Values:
    return 0 * column.values + column.values[:, :1]


def noisy(column: Column) -> Values:
    return column.values + column.spread * column.between(0.7, 3) * column.random.normal(
        size=column.values.shape
    )


def tied(column: Column) -> Values:
    """To the other column."""
    other = np.nan_to_num(column.other - np.nan_to_num(column.other[:, :1]) * (column.between(1, 2) > 0))
    return column.values + column.spread * column.between(0.7, 3) * other / column.other_spread


def outlier(column: Column) -> Values:
    values, shape = column.values, column.spread.shape
    slipped = values * 10 ** np.sign(column.between(1, 2))
    wrong = np.where(
        column.random.random(shape) < 0.4, slipped, values + column.spread * column.between(3, 15)
    )
    return np.where(
        np.arange(values.shape[1]) == column.random.integers(values.shape[1], size=shape), wrong, values
    )


def swapped(column: Column) -> Values:
    """With the other column, where that has a value."""
    return np.where(np.isnan(column.other), column.values, column.other)


def missing(column: Column) -> Values:
    return column.in_some_rows(np.nan * column.values)


def recoded(column: Column) -> Values:
    """Each level as another."""
    moved = (column.values + column.random.integers(1, np.maximum(column.levels, 2))) % np.maximum(
        column.levels, 1
    )
    return column.in_some_rows(np.where(column.values < 0, -1, moved))


OF_NUMBERS = (rescaled, shifted, converted, noisy, tied, outlier, swapped)
OFTEN: dict[Callable[[Column], Values], float] = {
    rescaled: 4,
    shifted: 1,
    converted: 2,
    noisy: 1,
    tied: 1,
    outlier: 1,
    swapped: 0.5,
}
OFTEN |= {shuffled: 1.5, stuck: 0.5, missing: 0.5, recoded: 0.5}
"""How often each is drawn. Wrong units are the commonest fault, and some others need few examples."""
KINDS = {kind.__name__: kind for kind in OFTEN}


@dataclasses.dataclass(frozen=True)
class Corruptions:
    """For sets like `rows`, whose columns are `Schema.decode`'s."""

    schema: Schema
    rows: Float[np.ndarray, "rows columns"]
    spreads: Float[np.ndarray, "2 columns"]
    """Within a task, and over all tasks."""

    @property
    def owners(self) -> np.ndarray:
        """Each column's place in the schema. A molecule owns several."""
        return np.repeat(np.arange(len(self.schema.columns)), self.schema.raw_widths)

    @property
    def levels(self) -> np.ndarray:
        """0 for a number."""
        counts = [
            len(getattr(column, "levels", ())) or 2 * is_choice(column) for column in self.schema.columns
        ]
        return np.array(counts)[self.owners]

    def chances(self, kind: str) -> np.ndarray:
        """For each column, that of this kind of fault. All are zero if it suits none."""
        columns, owners, of_target = self.schema.columns, self.owners, self.owners >= len(self.schema.inputs)
        suits = np.ones(len(owners), bool)
        for place, column in enumerate(columns):
            if isinstance(column, Molecule):  # Its fingerprint stays, and a molecule is never missing.
                suits[np.flatnonzero(owners == place)[0 if kind == "missing" else len(column.centers) :]] = (
                    False
                )
        if KINDS[kind] in (rescaled, shifted, converted):  # A date has no unit, and any time may come.
            suits &= np.array([not isinstance(column, Date) for column in columns])[owners]
        if KINDS[kind] in OF_NUMBERS:
            suits &= self.levels == 0
        suits &= {"recoded": self.levels > 0, "missing": ~of_target}.get(kind, True)
        chances = suits / np.maximum(np.bincount(owners, suits), 1)[owners]
        inputs, targets = chances[~of_target].sum(), chances[of_target].sum()
        chances[of_target] *= max(TARGET_SHARE / (1 - TARGET_SHARE) * inputs / max(targets, 1), 1)
        return chances / max(chances.sum(), 1)

    def __call__(
        self, random: np.random.Generator, sets: Sets, kind: str, chances: np.ndarray | None = None
    ) -> tuple[Sets, Bool[np.ndarray, "sets schema_columns"]]:
        """The spoiled sets, and which of the schema's columns have changed in each."""
        each, spoiled = np.arange(len(sets)), sets.copy()
        own = random.choice(len(self.owners), len(sets), p=self.chances(kind) if chances is None else chances)
        other = self._others(random, own)

        def change(columns: np.ndarray, others: np.ndarray, seed: int) -> None:
            draws = np.random.default_rng(seed)
            within, overall = self.spreads[:, np.stack([columns, others]), None]
            spreads = within * (overall / within) ** draws.random((len(sets), 1))
            pair = sets[each, :, columns], spreads[0], sets[each, :, others], spreads[1]
            spoiled[each, :, columns] = KINDS[kind](Column(*pair, self.levels[columns, None], draws))

        change(own, other, seed := int(random.integers(2**32)))
        if kind == "swapped":
            change(other, own, seed)
        elif kind == "rescaled":  # Columns that are much alike often share their unit, and then its fault.
            change(np.where(random.random(len(sets)) < 0.3, self._twins[own], own), own, seed)
        self._make_plausible(spoiled, sets, random.random(len(sets)) < ON_GRID)
        changed = ~np.isclose(spoiled, sets, rtol=1e-6, atol=0, equal_nan=True).all(1)
        return spoiled, changed @ (self.owners[:, None] == np.arange(len(self.schema.columns)))

    def _others(self, random: np.random.Generator, own: np.ndarray) -> np.ndarray:
        """Another number for each set, or the column itself if there is none."""
        numbers = np.flatnonzero(self.chances("noisy"))
        if not len(numbers):
            return own
        steps = random.integers(1, max(len(numbers), 2), len(own))
        return numbers[(np.searchsorted(numbers, own) + steps) % len(numbers)]

    @functools.cached_property
    def _twins(self) -> np.ndarray:
        """For each input number, the one that is most correlated with it, if that is above a half."""
        inputs = np.flatnonzero((self.chances("noisy") > 0) & (self.owners < len(self.schema.inputs)))
        some, twins = self.rows[:: len(self.rows) // 2_000 + 1, inputs], np.arange(len(self.owners))
        if len(inputs):
            centres = np.nansum(some, 0) / np.maximum((~np.isnan(some)).sum(0), 1)
            standard = np.nan_to_num(some - centres) / self.spreads[1, inputs]
            alike = standard.T @ standard / len(some)
            np.fill_diagonal(alike, 0.5)
            twins[inputs] = inputs[alike.argmax(1)]
        return twins

    @functools.cached_property
    def _grids(self) -> dict[int, np.ndarray]:
        """Each number's distinct values."""
        numbers = {int(place): self.rows[:, place] for place in np.flatnonzero(self.chances("noisy"))}
        return {place: np.unique(values[~np.isnan(values)]) for place, values in numbers.items()}

    def _make_plausible(self, spoiled: Sets, sets: Sets, on_grid: np.ndarray) -> None:
        """An amount stays positive. Where `on_grid`, a value in training's range becomes one that it had."""
        for place, grid in self._grids.items():
            changed = spoiled[..., place] != sets[..., place]
            if len(grid) > 1 and len(values := spoiled[..., place][changed]):
                values = np.abs(values) if grid[0] >= 0 else values
                nearest = grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, values)]
                moves = on_grid[changed.nonzero()[0]] & (values > grid[0]) & (values < grid[-1])
                spoiled[..., place][changed] = np.where(moves, nearest, values)
