"""Delimited text files as people save them: any usual separator, a title above the header, empty rows."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ebml_jax.data.tables.sheet import UNNAMED, Sheet, matches, plain_name, require_cells, require_columns
from ebml_jax.errors import UserError

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
LONGEST_HEADER = 2**17 - 1


class Header(NamedTuple):
    """A file's column names. Only delimited text needs the rest."""

    names: list[str]
    lines_above: int = 0
    separator: str = ","
    blank_file: bool = False


def find_header(path: Path, required: Sequence[str]) -> Header:
    """The first line, and the separator, that give most of the `required` names, in any letter case."""
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
        lines = [file.readline(LONGEST_HEADER) for _ in range(HEADER_WITHIN_LINES)]

    def candidate(above: int, separator: str) -> Header:
        try:
            # The lines below are passed too, because a quoted name may go on over a line break.
            fields = next(csv.reader(lines[above:], delimiter=separator, skipinitialspace=True), [])
        except csv.Error:
            fields = []
        return Header(fields, above, separator)

    def merit(header: Header) -> tuple[int, int]:
        names = {plain_name(name) for name in header.names} - {""}
        # Of equals, a line with several names beats a title, and a title beats an empty line.
        return sum(name in names for name in wanted), min(len(names), 2)

    wanted = [plain_name(name) for name in required]
    best = max((candidate(above, mark) for above in range(len(lines)) for mark in SEPARATORS), key=merit)
    names = [field.strip() or f"{UNNAMED}{index}" for index, field in enumerate(best.names)]
    return best._replace(names=names, blank_file=not "".join(lines).strip())


def read_delimited(path: Path, required: Sequence[str], header: Header | None = None) -> Sheet:
    """All columns under the header, as text. Pass the `header` if it has been found already."""
    try:
        header = header or find_header(path, required)
        if header.blank_file:
            cells = pa.table({name: pa.array([], pa.string()) for name in required})
            return Sheet.of(cells, np.zeros(0, int), str(path), "line")
        require_columns(header.names, str(path), required)
        sheet = _read_rows(path, header)
    except (UnicodeDecodeError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is not a table in UTF-8 text; save it as CSV UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    require_cells(len(sheet), len(sheet.names), str(path))
    _require_closed_quotes(sheet, header.separator)

    # Files that were joined end to end repeat their header, and spreadsheets save empty columns and rows.
    repeated_header = _reads(sheet, required[0], sheet.find(required[0]))
    if repeated_header.any():
        repeated_header &= _reads(sheet, required[-1], required[-1])
    blank = [name for name in sheet.names if name.startswith(UNNAMED) and _reads(sheet, name, "").all()]
    return sheet.without(repeated_header | sheet.empty_rows(), blank)


def _read_rows(path: Path, header: Header) -> Sheet:
    names, above, separator, _ = header
    misshapen: list[pyarrow.csv.InvalidRow] = []

    def skip_if_empty(row: pyarrow.csv.InvalidRow) -> str:
        misshapen.append(row)
        return "error" if row.text.strip(f' \t"{separator}') else "skip"

    reading = pyarrow.csv.ReadOptions(column_names=names, skip_rows=above, use_threads=False)
    parsing = pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False)
    parsing.invalid_row_handler = skip_if_empty
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        cells = pyarrow.csv.read_csv(path, reading, parsing, as_text)
    except pa.ArrowInvalid as error:
        if "Expected" not in str(error) or not misshapen:
            raise
        row = misshapen[-1]
        problem = f"{row.actual_columns} values under a header of {len(names)}"
        raise UserError(f"{path}, line {row.number}: {problem}; complete or remove that line.") from error
    lines = above + np.arange(1, len(cells) + len(misshapen) + 1)
    lines = np.setdiff1d(lines, [row.number for row in misshapen], assume_unique=True)
    return Sheet.of(cells[1:], lines[1:], str(path), "line")  # The first row is the header itself.


def _require_closed_quotes(sheet: Sheet, separator: str) -> None:
    """A stray quotation mark would make one cell of the rows after it."""
    whole_row = rf"[\r\n]([^\r\n{separator}]*[{separator}]){{{min(max(len(sheet.names) - 1, 1), 500)}}}"
    cure = "its quotation mark is not closed on that line, so close or remove it"
    for name in sheet.names:
        sheet.refuse(name, matches(sheet.cells[name], whole_row), cure)


def _reads(sheet: Sheet, column: str, text: str) -> np.ndarray:
    return np.array(pc.equal(pc.utf8_lower(sheet.text(column)), text.lower()))
