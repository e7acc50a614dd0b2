"""Delimited text files as people save them, with errors that name the file, the line and the value."""

import contextlib
import csv
import dataclasses
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ebml_jax.errors import UserError

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "-"])
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
DATE_FORMATS = (
    *(
        mark.join(order)
        for mark in "/.-"
        for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))
    ),
    *(mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))),
    *(f"%d{mark}%{month}{mark}%{year}" for mark in " -" for month in "bB" for year in "Yy"),
    *(f"%{month} %d{comma} %Y" for month in "bB" for comma in (",", "")),
    "%Y%m%d",
)


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Some columns of a file, as trimmed text, without its empty rows."""

    path: Path
    cells: pa.Table
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    def refuse(self, column: str, wrong: np.ndarray, cure: str) -> NoReturn:
        """Raises an error about the first row that is `wrong`."""
        row = int(np.argmax(wrong))
        value = self.cells[column][row].as_py()
        raise UserError(f"{self.path}, line {self.lines[row]}: {column} is {value[:40]!r}; {cure}.")

    def text(self, column: str) -> np.ndarray:
        return self.cells[column].to_numpy()

    def numbers(self, column: str) -> np.ndarray:
        """NaN where a value is missing. Commas are decimal marks, unless they may as well group thousands."""
        with contextlib.suppress(pa.ArrowInvalid):
            plain = pc.cast(self.cells[column], pa.float64()).to_numpy()
            if np.isfinite(plain).all():
                return plain
        cells = pc.replace_substring(self.cells[column], "\N{MINUS SIGN}", "-")
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), MISSING), None, cells)
        with_comma = _matches(cells, ",")
        if with_comma.any():
            grouped = _matches(cells, r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
            if not grouped[with_comma].all():
                cells = pc.replace_substring(self._without_grouping_points(column, cells), ",", ".")
            elif _matches(cells, r"\.|,.*,").any():
                cells = pc.replace_substring(cells, ",", "")
            else:
                self.refuse(
                    column, with_comma, "its comma may mark decimals or thousands, so write 1234 or 1.234"
                )
        cells = pc.replace_substring_regex(cells, r"(\d)[ '\x{a0}\x{202f}](\d{3})", r"\1\2")
        wrong = ~_matches(cells, NUMBER) & pc.is_valid(cells).to_numpy()
        if wrong.any():
            self.refuse(column, wrong, "it must be a number, or empty")
        return pc.cast(cells, pa.float64()).to_numpy()

    def _without_grouping_points(self, column: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        stray = _matches(cells, r"\.") & ~_matches(cells, r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$")
        if stray.any():
            self.refuse(
                column, _matches(cells, ","), "other rows have a decimal point, so use one mark for all"
            )
        return pc.replace_substring(cells, ".", "")

    def dates(self, column: str) -> np.ndarray:
        """Days, in any one spelling that leaves no doubt about which number is the month."""
        days = pc.replace_substring_regex(self.cells[column], r"[T ]\d\d?:\d\d.*$", "")
        if (
            _matches(days, r"^\d{4}-\d\d-\d\d$").all()
            and (iso := _parse_dates(days, "%Y-%m-%d")).notna().all()
        ):
            return iso.to_numpy("datetime64[D]")
        readings = [_parse_dates(days, spelling) for spelling in DATE_FORMATS]
        best = max(readings, key=lambda dates: dates.notna().sum())
        if best.isna().any():
            self.refuse(column, best.isna(), "it must be a date, such as 2023-01-31")
        for other in readings:
            if other.notna().all() and (other != best).any():
                self.refuse(
                    column, other != best, "day and month could be swapped, so write dates as 2023-01-31"
                )
        return best.to_numpy("datetime64[D]")


def read_sheet(path: Path, columns: Sequence[str]) -> Sheet:
    """Reads `columns`, in any letter case, from under the first line that names them all."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as CSV UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if not text.strip():
        return Sheet(path, pa.table({name: pa.array([], pa.string()) for name in columns}), np.zeros(0, int))
    above, separator, header = _find_header(path, text, columns)
    rows, lines = _read_rows(path, text, above, separator, len(header))
    cells = {name: pc.utf8_trim_whitespace(rows[header.index(_plain(name))]) for name in columns}
    empty = np.logical_and.reduce([pc.equal(cells[name], "").to_numpy() for name in columns])
    repeated_header = pc.equal(pc.utf8_lower(cells[columns[0]]), columns[0].lower()).to_numpy()
    keep = ~(empty | repeated_header)
    return Sheet(path, pa.table(cells).filter(keep), lines[keep])


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the separator, and the header's names."""
    fewest_missing = list(columns)
    for above, line in enumerate(itertools.islice(io.StringIO(text), HEADER_WITHIN_LINES)):
        for separator in SEPARATORS:
            fields = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
            header = [_plain(field) for field in fields]
            missing = [name for name in columns if _plain(name) not in header]
            if not missing:
                if twice := [name for name in columns if header.count(_plain(name)) > 1]:
                    raise UserError(f"{path} has two columns called {twice[0]}; rename one.")
                return above, separator, header
            fewest_missing = min(fewest_missing, missing, key=len)
    raise UserError(f"{path} has no column {', '.join(fewest_missing)}; its header must name them all.")


def _read_rows(path: Path, text: str, above: int, separator: str, width: int) -> tuple[pa.Table, np.ndarray]:
    """Every cell under the header as text, and the line of each row."""
    misshapen: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misshapen.append(row)
        return "skip"

    names = [str(index) for index in range(width)]
    body = text.split("\n", above)[-1] + "\n"
    rows = pyarrow.csv.read_csv(
        io.BytesIO(body.encode()),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    for row in misshapen:
        if row.text.strip(f' \t"{separator}'):
            raise UserError(
                f"{path}, line {above + row.number}: {row.actual_columns} values under a header of {width}; "
                "complete or remove that line."
            )
    numbers = np.delete(np.arange(1, len(rows) + len(misshapen) + 1), [row.number - 1 for row in misshapen])
    return rows[1:], above + numbers[1:]


def _plain(name: str) -> str:
    return name.strip().strip('"').strip().casefold()


def _matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.fill_null(pc.match_substring_regex(cells, pattern), False).to_numpy()


def _parse_dates(days: pa.ChunkedArray, spelling: str) -> pd.DatetimeIndex:
    return pd.to_datetime(days.to_numpy(), format=spelling, errors="coerce")
