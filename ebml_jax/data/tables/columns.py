"""Which kind each column is, the encoding that training rows give it, and a new table's values for it."""

import dataclasses
import logging
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebml_jax.data import molecules
from ebml_jax.data.columns import Categorical, Date, Levels, Molecule, Numeric, skewness
from ebml_jax.data.schema import Column
from ebml_jax.data.tables.sheet import Sheet, matches
from ebml_jax.data.tables.values import present, read_categories, read_days, read_molecules, read_numbers
from ebml_jax.errors import UserError

SAMPLED_CELLS = 5_000
LOOKS_NUMERIC = (
    r"^[\x22<>~(\p{Sc} ]*[+\-\x{2212}]?\p{Sc}?[.,]?\d[\d.,' \x{a0}\x{202f}]*([eE][+-]?\d+)?"
    r"[ \x22%)\p{Sc}]*( \S{1,8}|°\pL?|[a-zµ]{2,4}(/\pL+)?)?$"
)
"""Also with a bound, a currency or a unit. Such a column is refused by name, and not taken for categories."""
LOOKS_LIKE_DATE = (
    r"^(\d{4}-\d\d$|(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[ -]\pL{3,9}[ -]\d{2,4}|\pL{3,9} \d\d?,? \d{4})"
    r"([T ,]|$))"
)
_DIGITS = [(whole, part) for whole in range(2, 8) for part in range(3) if 3 <= whole + part <= 7]
NINES = sorted(float(f"{sign}{'9' * whole}.{'9' * part}") for sign in "+-" for whole, part in _DIGITS)
MOST_LEVELS = 48
"""Up to so many levels have a feature each."""
MOST_CODES = 200_000
SKEWED = 1.5
FEWEST_TASKS_WITH_LEVEL = 2
LEAST_COVERAGE = 0.2
"""Text whose common categories cover less than this share of the rows is a name or a remark."""
TRIMMED_SHARE = 0.001

_log = logging.getLogger(__name__)


def kind_of(sheet: Sheet, name: str) -> type[Column]:
    """By what most of the cells look like, so that a stray word among numbers is reported and not encoded."""
    cells = present(sheet, name).drop_null()
    if not len(cells):
        return Numeric
    cells = cells.take(np.arange(0, len(cells), math.ceil(len(cells) / SAMPLED_CELLS)))
    if matches(cells, LOOKS_LIKE_DATE).mean() > 0.5:
        return Date
    padded_codes = matches(cells, r"^0\d+$").any() and matches(cells, r"^\d+$").all()
    if padded_codes and len(cells.unique()) <= MOST_LEVELS:
        return Categorical
    return Numeric if matches(cells, LOOKS_NUMERIC).mean() >= 0.5 else Categorical


def fit_input(
    sheet: Sheet, name: str, kind: type[Column], rows: np.ndarray, tasks: np.ndarray, rich: bool
) -> tuple[Column, np.ndarray] | None:
    """The encoding that `rows`, of these `tasks`, give, and the values of all rows. None if it is useless."""
    if kind is Categorical:
        cells = read_categories(sheet, name)
        column = _fit_categorical(name, cells.take(rows), tasks, rich)
        return (column, _level_numbers(column, cells)) if column else None
    try:
        values = read_days(sheet, name) if kind is Date else read_numbers(sheet, name)
    except UserError as error:
        raise UserError(f"{error} If it holds categories, name it in data.categorical.") from error
    if not (numeric := _fit_numeric(name, values[rows])):
        return None
    if kind is Date:
        return Date.fit(name, values[rows]), values
    return _logged_if_skewed(numeric, values[rows]) if rich else numeric, values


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


def _fit_categorical(
    name: str, categories: pa.ChunkedArray, tasks: np.ndarray, rich: bool
) -> Categorical | None:
    """Keeps the commonest categories that several tasks share: no other says anything about a new task."""
    rows = pd.DataFrame({"level": categories.dictionary_encode().to_pandas(), "task": tasks})
    counts = rows.groupby("level", observed=True).task.agg(["size", "nunique"])
    shared = counts.loc[counts["nunique"] >= FEWEST_TASKS_WITH_LEVEL, "size"]
    kept = sorted(shared.items(), key=lambda item: (-item[1], item[0]))[: MOST_CODES if rich else MOST_LEVELS]
    if len(counts) < 2 or sum(size for _, size in kept) < LEAST_COVERAGE * len(rows):
        return None
    return (Levels if len(kept) > MOST_LEVELS else Categorical)(name, tuple(level for level, _ in kept))


def fit_molecule(name: str, values: np.ndarray) -> Molecule:
    descriptors = values[:, : molecules.WIDTH].astype(float)
    scales = np.where(np.ptp(descriptors, axis=0) > 0, descriptors.std(0), 1)
    return Molecule(name, tuple(descriptors.mean(0).tolist()), tuple(scales.tolist()), molecules.BITS)


def missing_codes(values: np.ndarray) -> tuple[float, ...]:
    """Values, such as 9999.9 or -999, that are three or more nines, repeated, and far from all the others."""
    if np.isnan(values).all():
        return ()
    least, most = np.nanmin(values) - 1e-3, np.nanmax(values) + 1e-3
    within_range = [code for code in NINES if least <= code <= most]
    repeated = [code for code in within_range if np.isclose(values, code, rtol=1e-7).sum() > 1]
    others = Numeric("", codes=tuple(repeated)).without_codes(values)
    if not repeated or np.isnan(others).all():
        return ()
    low, high = np.nanmin(others), np.nanmax(others)
    return tuple(code for code in repeated if max(low - code, code - high) > 2 * (high - low) > 0)


def read_inputs(sheet: Sheet, columns: tuple[Column, ...]) -> np.ndarray:
    """The values of a trained model's inputs in a new table, as `Schema.encode_inputs` takes them."""
    return np.column_stack([_read_input(sheet, column) for column in columns])


def _read_input(sheet: Sheet, column: Column) -> np.ndarray:
    name = column.name
    if isinstance(column, Date):
        return read_days(sheet, name)
    if isinstance(column, Categorical):
        values = _level_numbers(column, read_categories(sheet, name))
        _warn_of(sheet, values < 0, f"{name} has a category that the model does not know, and counts as none")
        return values
    if isinstance(column, Molecule):
        values = read_molecules(sheet, name)
        wrong = np.isnan(values[:, 0])
        sheet.refuse(name, wrong, f"RDKit cannot parse it{sheet.other_rows(wrong)}, so mend or remove it")
        return values
    values = read_numbers(sheet, name)
    if not column.optional:
        what = f"{name} is missing, as it never was in training; its mean stands in"
        _warn_of(sheet, np.isnan(values), what)
    return values


def _level_numbers(column: Categorical, cells: pa.ChunkedArray) -> np.ndarray:
    """-1 for a category that the column does not know. A spreadsheet may have made 7 or 7.0 of 007."""
    levels = pa.array(column.levels, pa.string())
    bare = (pc.replace_substring_regex(text, r"^0*(\d+)(\.0*)?$", r"\1") for text in (cells, levels))
    return pc.coalesce(pc.index_in(cells, levels), pc.index_in(*bare), -1).to_numpy()


def _warn_of(sheet: Sheet, chosen: np.ndarray, what: str) -> None:
    if chosen.any():
        _log.warning("Warning: %s: %s%s.", sheet.where(int(chosen.argmax())), what, sheet.other_rows(chosen))
