"""From a sheet to columns: which kind each one is, its encoding, and its values as numbers."""

import dataclasses
import logging
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebml_jax.data import molecules
from ebml_jax.data.schema import Categorical, Column, Date, Molecule, Numeric
from ebml_jax.data.tables.sheet import Sheet, matches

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
NINES = sorted(
    float(f"{sign}{'9' * whole}.{'9' * part}")
    for sign in "+-"
    for whole in range(2, 8)
    for part in range(3)
    if 3 <= whole + part <= 7
)
MOST_LEVELS = 48
FEWEST_TASKS_WITH_LEVEL = 2
LEAST_COVERAGE = 0.2
"""Text whose common categories cover less than this share of the rows is a name or a remark."""
TRIMMED_SHARE = 0.001

_log = logging.getLogger(__name__)


def kind_of(sheet: Sheet, name: str) -> type[Column]:
    """By what most of the cells look like, so that a stray word among numbers is reported and not encoded."""
    cells = sheet.present(name).drop_null()
    cells = cells.take(np.arange(0, len(cells), -(-len(cells) // SAMPLED_CELLS) or 1))
    if not len(cells):
        return Numeric
    if matches(cells, LOOKS_LIKE_DATE).mean() > 0.5:
        return Date
    codes = matches(cells, r"^0\d+$").any() and matches(cells, r"^\d+$").all()
    if codes and len(cells.unique()) <= MOST_LEVELS:
        return Categorical
    return Numeric if matches(cells, LOOKS_NUMERIC).mean() >= 0.5 else Categorical


def fit_numeric(name: str, values: np.ndarray) -> Numeric | None:
    """None if the column tells the rows apart in no way."""
    codes = missing_codes(values)
    values = Numeric(name, codes=codes).without_codes(values)
    known = values[~np.isnan(values)]
    if not len(known) or (len(known) == len(values) and not np.ptp(known)):
        return None
    # One wild value must not flatten all the others.
    trimmed = values.clip(*np.quantile(known, [TRIMMED_SHARE, 1 - TRIMMED_SHARE], method="nearest"))
    return dataclasses.replace(Numeric.fit(name, trimmed if np.nanstd(trimmed) else values), codes=codes)


def missing_codes(values: np.ndarray) -> tuple[float, ...]:
    """Values, such as 9999.9 or -999, that are three or more nines, repeated, and far from all the others."""
    counts = {
        code: int(np.count_nonzero(np.isclose(values, code, rtol=1e-7))) for code in _nines_near(values)
    }
    candidates = [code for code, count in counts.items() if count > 1]
    others = Numeric("", codes=tuple(candidates)).without_codes(values)
    if not candidates or np.isnan(others).all():
        return ()
    low, high = np.nanmin(others), np.nanmax(others)
    return tuple(code for code in candidates if max(low - code, code - high) > 2 * (high - low) > 0)


def _nines_near(values: np.ndarray) -> list[float]:
    """Those within the values' range."""
    known = values[~np.isnan(values)]
    low, high = (known.min() - 1e-3, known.max() + 1e-3) if len(known) else (0, 0)
    return [code for code in NINES if low <= code <= high]


def read_targets(sheet: Sheet, names: Sequence[str]) -> np.ndarray:
    """A target that looks like a code is refused: to guess wrong either way would spoil the model."""
    columns = [sheet.numbers(name) for name in names]
    for name, values in zip(names, columns, strict=True):
        if codes := missing_codes(values):
            cure = "that looks like a code for a missing value, so leave such cells empty"
            sheet.refuse(name, np.isclose(values, codes[0]), cure)
    return np.column_stack(columns)


def fit_categorical(name: str, categories: pa.ChunkedArray, tasks: np.ndarray) -> Categorical | None:
    """Keeps the commonest categories that several tasks share: no other says anything about a new task."""
    rows = pd.DataFrame({"level": categories.dictionary_encode().to_pandas(), "task": tasks})
    counts = rows.groupby("level", observed=True).task.agg(["size", "nunique"])
    shared = counts.loc[counts["nunique"] >= FEWEST_TASKS_WITH_LEVEL, "size"]
    kept = sorted(shared.items(), key=lambda item: (-item[1], item[0]))[:MOST_LEVELS]
    if len(counts) < 2 or sum(size for _, size in kept) < LEAST_COVERAGE * len(rows):
        return None
    return Categorical(name, tuple(level for level, _ in kept))


def fit_molecule(name: str, values: np.ndarray) -> Molecule:
    descriptors = values[:, : molecules.WIDTH].astype(float)
    scales = np.where(np.ptp(descriptors, axis=0) > 0, descriptors.std(0), 1)
    return Molecule(name, tuple(descriptors.mean(0).tolist()), tuple(scales.tolist()), molecules.BITS)


def categories(sheet: Sheet, name: str) -> pa.ChunkedArray:
    """In one Unicode form and in lower case, without a closing full stop, and with "" for a missing one."""
    cells = pc.dictionary_encode(pc.fill_null(sheet.present(name), "").combine_chunks())
    plain = [
        unicodedata.normalize("NFKC", text).lower().removesuffix(".") for text in cells.dictionary.to_pylist()
    ]
    return pa.chunked_array([pa.array(plain, pa.string()).take(cells.indices)])


def level_numbers(column: Categorical, cells: pa.ChunkedArray) -> np.ndarray:
    """-1 for a category that the column does not know. A spreadsheet may have made 7 or 7.0 of 007."""

    def bare(text: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray:
        return pc.replace_substring_regex(text, r"^0*(\d+)(\.0*)?$", r"\1")

    levels = pa.array(column.levels, pa.string())
    return pc.coalesce(pc.index_in(cells, levels), pc.index_in(bare(cells), bare(levels)), -1).to_numpy()


def read_inputs(sheet: Sheet, columns: tuple[Column, ...]) -> np.ndarray:
    """The values of a trained model's inputs in a new table, as `Schema.encode_inputs` takes them."""
    return np.column_stack([_read(sheet, column) for column in columns])


def _read(sheet: Sheet, column: Column) -> np.ndarray:
    name = column.name
    if isinstance(column, Date):
        return sheet.days(name)
    if isinstance(column, Categorical):
        numbers = level_numbers(column, categories(sheet, name))
        _warn_of(sheet, name, numbers < 0, "has a category that the model does not know, and counts as none")
        return numbers
    if isinstance(column, Molecule):
        values = molecules.describe_column(sheet, name)
        if (wrong := np.isnan(values[:, 0])).any():
            sheet.refuse(
                name, wrong, f"RDKit cannot parse it{other_rows(sheet, wrong)}, so mend or remove it"
            )
        return values
    values = sheet.numbers(name)
    if not column.optional:
        _warn_of(sheet, name, np.isnan(values), "is missing, as it never was in training; its mean stands in")
    return values


def other_rows(sheet: Sheet, chosen: np.ndarray) -> str:
    """Names the chosen rows after the first, in brackets."""
    rest = np.flatnonzero(chosen)[1:]
    shown = [str(sheet.places[row]) if len(sheet.sources) == 1 else sheet.where(row) for row in rest[:10]]
    more = f" and {len(rest) - len(shown):,} more" if len(rest) > len(shown) else ""
    unit = f"{sheet.sources[0][1]} " if len(sheet.sources) == 1 else ""
    return f" (likewise {unit}{', '.join(shown)}{more})" if shown else ""


def _warn_of(sheet: Sheet, name: str, chosen: np.ndarray, what: str) -> None:
    if chosen.any():
        _log.warning(
            "Warning: %s: %s %s%s.", sheet.where(int(chosen.argmax())), name, what, other_rows(sheet, chosen)
        )
