"""Delimited text files as people save them: any usual separator, a title above the header, empty rows."""

import contextlib
import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ebml_jax.data.tables.sheet import Sheet, as_text, find_column, matches, plain_name
from ebml_jax.errors import UserError

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
LONGEST_HEADER = 2**17 - 1
MOST_COLUMNS = 4_096
MOST_CELLS = 400_000_000
UNNAMED = "Unnamed: "
"""What pandas, too, calls a column without a name."""


def read_delimited(path: Path, required: Sequence[str]) -> Sheet:
    """All columns under the first line that names the `required` ones, in any letter case."""
    try:
        lines = first_lines(path)
        if not "".join(lines).strip():
            empty = pa.table({name: pa.array([], pa.string()) for name in required})
            return Sheet.of(empty, np.zeros(0, int), str(path), "line")
        above, separator, header = find_header(lines, required)
        for name in required:
            find_column(name, header, str(path))
        require_columns(header, str(path))
        rows, places = _read_rows(path, above, separator, len(header))
    except (UnicodeDecodeError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is not a table in UTF-8 text; save it as CSV UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    rows = rows.rename_columns(header)
    require_cells(rows.num_rows, len(header), str(path))
    _require_closed_quotes(Sheet.of(rows, places, str(path), "line", keep_empty=True), separator)
    blank = [name for name in header if name.startswith(UNNAMED) and _reads(rows[name], "").all()]
    key = find_column(required[0], header, str(path))
    repeated_header = _reads(rows[key], key)
    if repeated_header.any():
        repeated_header &= _reads(rows[find_column(required[-1], header, str(path))], required[-1])
        rows, places = rows.filter(~repeated_header), places[~repeated_header]
    return Sheet.of(rows.drop_columns(blank), places, str(path), "line")


def first_lines(path: Path) -> list[str]:
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
        return [file.readline(LONGEST_HEADER) for _ in range(HEADER_WITHIN_LINES)]


def find_header(lines: Sequence[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The place, separator and names of the line that has most of the `required` names."""

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool, bool]:
        names = {plain_name(name) for name in candidate[2]} - {""}
        return sum(plain_name(name) in names for name in required), len(names) > 1, bool(names)

    def fields(above: int, separator: str) -> list[str]:
        # A quoted name may go on over a line break.
        with contextlib.suppress(csv.Error):
            return next(csv.reader(lines[above:], delimiter=separator, skipinitialspace=True), [])
        return []

    candidates = ((above, mark, fields(above, mark)) for above in range(len(lines)) for mark in SEPARATORS)
    above, separator, names = max(candidates, key=fit)
    return above, separator, [field.strip() or f"{UNNAMED}{index}" for index, field in enumerate(names)]


def require_cells(rows: int, columns: int, source: str) -> None:
    if rows * columns > MOST_CELLS:
        raise UserError(
            f"{source} has {rows:,} rows of {columns:,} columns, above the limit of {MOST_CELLS:,} cells."
        )


def _require_closed_quotes(sheet: Sheet, separator: str) -> None:
    """A stray quotation mark would make one cell of the rows after it."""
    swallowed = rf"[\r\n]([^\r\n{separator}]*[{separator}]){{{min(max(len(sheet.names) - 1, 1), 500)}}}"
    for name in sheet.names:
        if (wrong := matches(sheet.cells[name], swallowed)).any():
            sheet.refuse(name, wrong, "its quotation mark is not closed on that line, so close or remove it")


def require_columns(names: Sequence[str], source: str) -> None:
    if len(names) > MOST_COLUMNS:
        raise UserError(f"{source} has {len(names):,} columns, above the limit of {MOST_COLUMNS:,}.")
    if len(set(names)) < len(names):
        find_column(next(name for name in names if names.count(name) > 1), names, source)


def _read_rows(path: Path, above: int, separator: str, width: int) -> tuple[pa.Table, np.ndarray]:
    """Every cell under the header as text, and the line of each row."""
    misshapen: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misshapen.append(row)
        return "error" if row.text.strip(f' \t"{separator}') else "skip"

    names = [str(index) for index in range(width)]
    try:
        rows = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=above, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if "Expected" not in str(error) or not misshapen:
            raise
        row = misshapen[-1]
        raise UserError(
            f"{path}, line {row.number}: {row.actual_columns} values under a header of {width}; "
            "complete or remove that line."
        ) from error
    places = above + np.arange(1, len(rows) + len(misshapen) + 1)
    return rows[1:], np.setdiff1d(places, [row.number for row in misshapen], assume_unique=True)[1:]


def _reads(cells: pa.ChunkedArray, text: str) -> np.ndarray:
    return np.array(pc.equal(pc.utf8_lower(as_text(cells)), text.lower()))
