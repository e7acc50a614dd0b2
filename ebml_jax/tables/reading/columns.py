"""Which kind each column is, the encoding that training rows give it, and a new table's values for it."""

import dataclasses

import numpy as np
import pyarrow.compute as pc

from ebml_jax.columns import molecules
from ebml_jax.columns.inputs import Categorical, Cyclic, Date, Molecule, Numeric, skewness
from ebml_jax.columns.schema import Column
from ebml_jax.errors import UserError
from ebml_jax.tables.reading.categories import MOST_LEVELS, fit_categories, read_levels
from ebml_jax.tables.reading.dates import CLOCK, LOOKS_LIKE_DATE, read_days, read_hours
from ebml_jax.tables.reading.numbers import LOOKS_NUMERIC, NotNumbers, read_numbers
from ebml_jax.tables.reading.sheet import Sheet, matches
from ebml_jax.tables.reading.smiles import read_molecules
from ebml_jax.tables.reading.values import present, sample

_DIGITS = [(whole, part) for whole in range(2, 8) for part in range(3) if 3 <= whole + part <= 7]
NINES = sorted(float(f"{sign}{'9' * whole}.{'9' * part}") for sign in "+-" for whole, part in _DIGITS)
FEW_VALUES = 12
FEW_TIMES = 4
"""So few times of day are shifts or sessions, and a category."""
SKEWED = 1.5
TRIMMED_SHARE = 0.001
SERIAL_DAYS = (32_874, 51_136)
"""What spreadsheets store for the first days of 1990 and 2040."""


def kind_of(sheet: Sheet, name: str) -> type[Column]:
    """By what most of the cells look like, so that a stray word among numbers is reported and not encoded."""
    cells = sample(sheet, name)
    if not len(cells):
        return Numeric
    if matches(cells, LOOKS_LIKE_DATE).mean() > 0.5:
        return Date
    if sheet.is_category(sheet.find(name)):
        return Categorical
    if matches(cells, CLOCK).all() and len(cells.unique()) > FEW_TIMES:
        return Cyclic
    padded_codes = matches(cells, r"^0\d+$").any() and matches(cells, r"^\d+$").all()
    if padded_codes and len(cells.unique()) <= MOST_LEVELS:
        return Categorical
    return Numeric if matches(cells, rf"{LOOKS_NUMERIC}|^[\d.,]+-$").mean() >= 0.5 else Categorical


def fit_input(
    sheet: Sheet, name: str, kind: type[Column], rows: np.ndarray, tasks: np.ndarray, rich: bool
) -> tuple[Column, np.ndarray] | None:
    """The encoding that `rows`, of these `tasks`, give, and the values of all rows. None if it is useless."""
    if kind is Categorical:
        column = fit_categories(sheet, name, rows, tasks, rich)
        return (column, read_levels(sheet, column)) if column else None
    try:
        values = (read_days if kind is Date else read_hours if kind is Cyclic else read_numbers)(sheet, name)
    except UserError as error:
        if not isinstance(error, NotNumbers) or not _are_labels(sheet, name):
            cure = "If it holds categories, name it in data.categorical, or else in data.ignore."
            raise UserError(f"{error} {cure}") from error
        sheet.reading.warn(f"{name} mixes numbers and text, and is read as a category.")
        return fit_input(sheet, name, Categorical, rows, tasks, rich)
    if not (numeric := _fit_numeric(name, values[rows])):
        return None
    if kind is Date:
        return Date.fit(name, values[rows]), values
    if kind is Cyclic:
        return Cyclic(name, 24.0, optional=numeric.optional, clock=True), values
    _warn_of_other_meanings(sheet, numeric, values)
    return _logged_if_skewed(numeric, values[rows]) if rich else numeric, values


def _are_labels(sheet: Sheet, name: str) -> bool:
    """Few values, such as 0, 1, 2 and 3+, or many names, such as 15, 18d and 40c, and not a stray word."""
    cells = sample(sheet, name)
    names = cells.filter(matches(cells, r"\pL") & ~matches(cells, LOOKS_NUMERIC))
    few = len(present(sheet, name).drop_null().unique()) <= min(FEW_VALUES, len(cells) / 2)
    return few or len(names.filter(matches(names, r"\d")).unique()) > max(2, len(cells.unique()) / 20)


def _warn_of_other_meanings(sheet: Sheet, column: Numeric, values: np.ndarray) -> None:
    name, low, high = column.name, np.nanmin(values), np.nanmax(values)
    for code in sorted({99.9, 99.99, 999}.intersection(column.codes)):  # These may be prices or percentages.
        sheet.warn(np.isclose(values, code), f"{name} is {code:g}, and read as a code for a missing value")
    warn_of_nines(sheet, name, values, column.codes)
    named_as_date = any(word in name.casefold() for word in ("date", "datum", "fecha", "dob"))
    serial = SERIAL_DAYS[0] <= low and high <= SERIAL_DAYS[1] or named_as_date and 3_000 < low < high < 80_000
    if serial or matches(sample(sheet, name), r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$").all():
        what = "a spreadsheet's serial dates" if serial else "dates without their dashes"
        sheet.reading.warn(f"{name} is read as plain numbers; if they are {what}, write them as 2023-01-31.")


def _logged_if_skewed(column: Numeric, values: np.ndarray) -> Numeric:
    known = column.without_codes(values)
    known = known[~np.isnan(known)]
    if not column.squash or known.min() < 0 or not np.ptp(known) or skewness(known) < SKEWED:
        return column
    knee = float(np.quantile(known[known > 0], 0.05))
    logs = np.arcsinh(known / knee)
    if abs(skewness(logs)) > skewness(known) / 2:
        return column
    return dataclasses.replace(column, center=float(logs.mean()), scale=float(logs.std()), knee=knee)


def _fit_numeric(name: str, values: np.ndarray) -> Numeric | None:
    """None if the column tells the rows apart in no way."""
    codes = missing_codes(values)
    values = Numeric(name, codes=codes).without_codes(values)
    known = values[~np.isnan(values)]
    if not len(known) or (len(known) == len(values) and not np.ptp(known)):
        return None
    # One wild value must not flatten all the others.
    trimmed = values.clip(*np.quantile(known, [TRIMMED_SHARE, 1 - TRIMMED_SHARE], method="nearest"))
    return dataclasses.replace(Numeric.fit(name, trimmed if np.nanstd(trimmed) else values), codes=codes)


def fit_molecule(name: str, values: np.ndarray, standardised: bool) -> Molecule:
    descriptors = values[:, : molecules.WIDTH].astype(float)
    scales = np.where(np.ptp(descriptors, axis=0) > 0, descriptors.std(0), 1)
    centers = tuple(descriptors.mean(0).tolist())
    return Molecule(
        name, centers, tuple(scales.tolist()), 8 * (values.shape[1] - molecules.WIDTH), standardised
    )


def missing_codes(values: np.ndarray) -> tuple[float, ...]:
    """Values, such as 9999.9 or -999, that are three or more nines, repeated, and far from all the others."""
    nines, high = _outlying_nines(values)
    # 99.9 beside 50 and 60 is a percentage like them.
    return tuple(code for code in nines if not 0 < code < 2 * high)


def warn_of_nines(sheet: Sheet, name: str, values: np.ndarray, codes: tuple[float, ...] = ()) -> None:
    """Of those that look like codes, and are read as numbers all the same."""
    for code in sorted(set(_outlying_nines(values)[0]) - set(codes)):
        what = f"{name} is {code:g}, and read as that; empty such cells if it stands for a missing value"
        sheet.warn(np.isclose(values, code), what)


def _outlying_nines(values: np.ndarray) -> tuple[list[float], float]:
    """They, and the greatest of the other values."""
    if np.isnan(values).all():
        return [], np.nan
    least, most = np.nanmin(values) - 1e-3, np.nanmax(values) + 1e-3
    within_range = [code for code in NINES if least <= code <= most]
    repeated = [code for code in within_range if (np.abs(values - code) <= 1e-7 * abs(code)).sum() > 1]
    others = Numeric("", codes=tuple(repeated)).without_codes(values)
    if not repeated or np.isnan(others).all():
        return [], np.nan
    low, high = np.nanmin(others), np.nanmax(others)
    return [code for code in repeated if max(low - code, code - high) > 2 * (high - low) > 0], high


def read_inputs(sheet: Sheet, columns: tuple[Column, ...], bad_molecules: bool = False) -> np.ndarray:
    """The values of a trained model's inputs in a new table, as `Schema.encode_inputs` takes them.

    With `bad_molecules`, one that cannot be parsed is not refused, and its row ends in NaN.
    """
    return np.column_stack([_read_input(sheet, column, bad_molecules) for column in columns])


def _read_input(sheet: Sheet, column: Column, bad_molecules: bool) -> np.ndarray:
    name = column.name
    if isinstance(column, Categorical):
        values, empty = read_levels(sheet, column), pc.is_null(present(sheet, name)).to_numpy()
        sheet.warn((values < 0) & empty, f"{name} is missing, as it seldom or never was in training")
        sheet.warn(
            (values < 0) & ~empty, f"{name} has a category that the model does not know, and counts as none"
        )
        return values
    if isinstance(column, Molecule):
        values = read_molecules(sheet, name, column.standardised, column.bits == molecules.COUNTING_BITS)
        if not bad_molecules:
            wrong = np.isnan(values[:, 0])
            sheet.refuse(name, wrong, f"RDKit cannot parse it{sheet.other_rows(wrong)}, so mend or remove it")
        return values
    if isinstance(column, Date):
        values = read_days(sheet, name, column.center)
        sheet.warn(np.isnan(values), f"{name} is missing; the mean date of training stands in")
        return values
    values = (read_hours if isinstance(column, Cyclic) and column.clock else read_numbers)(sheet, name)
    if not column.optional:
        sheet.warn(np.isnan(values), f"{name} is missing, as it never was in training; its mean stands in")
    return values
