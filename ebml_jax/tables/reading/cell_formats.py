"""What calamine does not tell of a workbook's cells: their formats, and formulas that have no value."""

import collections
import contextlib
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl

FORMATTED_ROWS = 500
"""So many rows show how a sheet's columns are formatted."""
LITERALS = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]')
PADDING_OR_LOCALE = re.compile(r"[_*].|(?<=\[)\$")
NO_VALUE = re.compile(rb"(</(\w+:)?f>|<(\w+:)?f\b[^>]*/>)\s*(<(\w+:)?v ?/>|<(\w+:)?v></|</(\w+:)?c>)")
"""A formula's element with no value after it."""
VALUE = re.compile(rb"(</(\w+:)?f>|<(\w+:)?f\b[^>]*/>)\s*<(\w+:)?v>(?!0?<)")
FORMULA = re.compile(rb"<(\w+:)?f[ >]")


def signs_of_columns(path: Path, tab: str) -> dict[int, collections.Counter[str]]:
    """For each column from 0, how many of its numbers show a percent sign, each currency, or nothing."""
    signs = collections.defaultdict[int, collections.Counter[str]](collections.Counter)
    with _cells(path, tab, FORMATTED_ROWS, values=True) as cells:
        for cell in cells:
            if cell.data_type == "n" and cell.value:
                signs[cell.column - 1][_sign(cell.number_format)] += 1
    return signs


def uncomputed(path: Path, tab: str) -> dict[int, str]:
    """For each column from 0, its first cell with a formula that was never computed.

    A program that cannot compute leaves the value out, or stores zero for all and asks for a computation.
    """
    with zipfile.ZipFile(path) as archive:
        parts = [archive.read(name) for name in archive.namelist() if re.search("worksheets/|workbook", name)]
    if not any(map(FORMULA.search, parts)):
        return {}
    is_asked = any(b'fullCalcOnLoad="1"' in part for part in parts)
    all_are = is_asked and not any(map(VALUE.search, parts))
    if not all_are and not any(map(NO_VALUE.search, parts)):
        return {}
    found: dict[int, str] = {}
    with _cells(path, tab, None, values=False) as written, _cells(path, tab, None, values=True) as stored:
        for cell, result in zip(written, stored, strict=True):
            if cell.data_type == "f" and result.data_type == "n" and (all_are or result.value is None):
                found.setdefault(cell.column - 1, cell.coordinate)
    return found


@contextlib.contextmanager
def _cells(path: Path, tab: str, rows: int | None, values: bool) -> Iterator[Iterator[Any]]:
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # It warns of styles and charts.
        sheet = openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)[tab]
        sheet.reset_dimensions()
        yield itertools.chain.from_iterable(itertools.islice(sheet.iter_rows(), rows))


def _sign(number_format: str) -> str:
    if "%" in LITERALS.sub("", number_format):
        return "%"
    shown = PADDING_OR_LOCALE.sub("", number_format)
    return next((sign for sign in shown if unicodedata.category(sign) == "Sc"), "")
