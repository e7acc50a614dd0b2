"""From cells, as people spell them, to values: numbers, days, categories and molecules."""

import contextlib
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebml_jax.data import molecules
from ebml_jax.data.tables.sheet import Sheet, as_text, matches
from ebml_jax.errors import UserError

MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "--", ".", "?"])
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
CLOCK = (
    r"(?i)[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?\s*(?P<half>[ap]m)?"
    r"\s*(?:z|utc|gmt|[+-]\d\d:?\d*)?$"
)
DATE_FORMATS = (
    *(order.replace(" ", mark) for mark in "-/." for order in ("%Y %m %d", "%d %m %Y", "%m %d %Y")),
    *(order.replace(" ", mark) for mark in "/.-" for order in ("%d %m %y", "%m %d %y")),
    "%y-%m-%d",
    *(f"%d{mark}%{month}{mark}%{year}" for mark in " -" for month in "bB" for year in "Yy"),
    *(f"%{month} %d{comma} %Y" for month in "bB" for comma in (",", "")),
    "%Y%m%d",
    "%Y-%m",
)
SAMPLED_ROWS = 10_000
SECONDS_IN_A_DAY = 86_400


def present(sheet: Sheet, name: str) -> pa.ChunkedArray:
    """A column's text, with null for each usual mark of a missing value."""
    text = sheet.text(name)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), MISSING), None, text)


def read_numbers(sheet: Sheet, name: str) -> np.ndarray:
    """NaN where a value is missing."""
    cells = sheet.cells[sheet.find(name)]
    typed = pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)
    try:
        values = pc.cast(cells if typed else present(sheet, name), pa.float64(), safe=False).to_numpy()
    except pa.ArrowInvalid:
        # The files of one folder may differ in their decimal mark.
        values = np.concatenate([_spelled_numbers(part, name) for part in sheet.parts()])
    if not typed and len(sheet.sources) == 1 and (np.nan_to_num(values) % 1).any():
        _require_decimal_points(sheet, name)
    sheet.refuse(name, np.isinf(values), "it must be finite, or empty")
    return values


def _spelled_numbers(sheet: Sheet, name: str) -> np.ndarray:
    """Numbers with a currency, a decimal comma, or marks between the thousands."""
    cells = pc.replace_substring(present(sheet, name), "\N{MINUS SIGN}", "-")
    cells = pc.replace_substring_regex(cells, r'[\s\x{a0}]*\p{Sc}[\s\x{a0}]*|^"|"$', "")
    cells = _without_commas(sheet, name, cells)
    cells = pc.replace_substring_regex(cells, r"[ '\x{a0}\x{202f}](\d{3})", r"\1")
    wrong = ~matches(cells, NUMBER) & pc.is_valid(cells).to_numpy()
    sheet.refuse(name, wrong, "this column holds numbers, so it must be a plain number, or empty")
    return pc.cast(cells, pa.float64()).to_numpy()


def _without_commas(sheet: Sheet, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Commas are decimal marks, unless they may as well group thousands."""
    with_comma = matches(cells, r"^[^\pL]*\d,\d")
    if not with_comma.any():
        return cells
    if matches(cells, r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")[with_comma].all():
        if not matches(cells, r"\.|,.*,").any():  # A point or a second comma would settle it.
            sheet.refuse(name, with_comma, "its comma may mark decimals or thousands, so write 1234 or 1.234")
        return pc.replace_substring(cells, ",", "")
    if (matches(cells, r"\.") & ~matches(cells, r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$")).any():
        sheet.refuse(name, matches(cells, ","), "other rows have a decimal point, so use one mark for all")
    return pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")


def _require_decimal_points(sheet: Sheet, name: str) -> None:
    """Refuses a column of values such as 1.234, if other columns show that the decimal mark is the comma."""
    cells = as_text(sheet.cells[sheet.find(name)][:SAMPLED_ROWS])
    marked, grouped = matches(cells, r"[.,]"), matches(cells, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
    others = (as_text(other[:SAMPLED_ROWS]) for other in sheet.cells.columns)
    decimal_commas = (matches(other, r"^[+-]?\d+,(\d\d?|\d{4,})$").any() for other in others)
    if marked.any() and grouped[marked].all() and any(decimal_commas):
        cure = "its point may mark decimals or thousands beside decimal commas, so write 1234 or 1,234"
        sheet.refuse(name, matches(sheet.text(name), r"\."), cure)


def read_days(sheet: Sheet, name: str) -> np.ndarray:
    """Days since 1970 by the local clock, or NaN. The spelling must leave no doubt about the month."""
    if len(sheet.sources) > 1:
        # One file may settle the order of day and month for all. If not, each may have its own spelling.
        with contextlib.suppress(UserError):
            return _days_spelled_alike(sheet, name)
    return np.concatenate([_days_spelled_alike(part, name) for part in sheet.parts()])


def _days_spelled_alike(sheet: Sheet, name: str) -> np.ndarray:
    cells = present(sheet, name)
    dates, which = _distinct(pc.replace_substring_regex(cells, CLOCK, ""))
    readings = []
    for spelling in DATE_FORMATS:
        parsed = pd.to_datetime(dates, format=spelling, errors="coerce").to_numpy("datetime64[D]")
        readings.append((parsed - np.datetime64(0, "D")) / np.timedelta64(1, "D"))
        if spelling.startswith("%Y") and not np.isnan(readings[-1]).any():
            break
    best = min(readings, key=lambda days: np.isnan(days).sum())
    # A missing cell's place is -1, so it gets the value that is appended.
    unread = np.append(np.isnan(best), False)[which]
    sheet.refuse(name, unread, "it must be a date spelled like the others, such as 2023-01-31")
    for other in readings:
        if not np.isnan(other).any():
            doubtful = np.append(other != best, False)[which]
            sheet.refuse(name, doubtful, "day and month could be swapped, so write dates as 2023-01-31")
    return np.append(best, np.nan)[which] + _time_of_day(cells)


def _time_of_day(cells: pa.ChunkedArray) -> np.ndarray:
    *clock, half = (pc.fill_null(field, "") for field in pc.extract_regex(cells, CLOCK).flatten())
    hour, minute, second = (pc.cast(pc.utf8_lpad(field, 1, "0"), pa.int32()).to_numpy() for field in clock)
    hour = np.where(matches(half, "."), hour % 12 + 12 * matches(half, "[pP]"), hour)
    return (3600 * hour + 60 * minute + second) / SECONDS_IN_A_DAY


def read_categories(sheet: Sheet, name: str) -> pa.ChunkedArray:
    """In one Unicode form and in lower case, without a closing full stop, and with "" for a missing one."""
    texts, which = _distinct(pc.fill_null(present(sheet, name), ""))
    plain = [unicodedata.normalize("NFKC", text).lower().removesuffix(".") for text in texts]
    return pa.chunked_array([pa.array(plain, pa.string()).take(which)])


def read_molecules(sheet: Sheet, name: str) -> np.ndarray:
    """A row of NaN where RDKit cannot parse the SMILES string."""
    smiles, which = _distinct(sheet.text(name))
    return molecules.describe(smiles.tolist())[which]


def _distinct(cells: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct texts, so that each is parsed once, and each cell's place among them, or -1 for null."""
    encoded = cells.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_numpy(zero_copy_only=False), pc.fill_null(encoded.indices, -1).to_numpy()
