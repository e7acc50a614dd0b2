"""The cells of a table, read as people spell them, with errors that name the file, the line and the value."""

import contextlib
import dataclasses
import difflib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebml_jax.errors import UserError

MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "--", ".", "?"])
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
CLOCK = (
    r"(?i)[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?\s*(?P<half>[ap]m)?"
    r"\s*(?:z|utc|gmt|[+-]\d\d:?\d*)?$"
)
DATE_FORMATS = (
    *(
        mark.join(order)
        for mark in "-/."
        for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))
    ),
    *(mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))),
    "%y-%m-%d",
    *(f"%d{mark}%{month}{mark}%{year}" for mark in " -" for month in "bB" for year in "Yy"),
    *(f"%{month} %d{comma} %Y" for month in "bB" for comma in (",", "")),
    "%Y%m%d",
    "%Y-%m",
)
SAMPLED_ROWS = 10_000
SECONDS_IN_A_DAY = 86_400


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows of one or more files, or of a DataFrame, without the empty ones.

    Attributes:
        cells: Text as it was written, or the typed columns of Parquet or a DataFrame.
        places: The line or row of its source that each row came from.
        sources: Each source's name, and what its places are called.
        ends: Where each source's rows end.
    """

    cells: pa.Table
    places: np.ndarray
    sources: tuple[tuple[str, str], ...]
    ends: tuple[int, ...]

    @staticmethod
    def of(cells: pa.Table, places: np.ndarray, source: str, unit: str, keep_empty: bool = False) -> "Sheet":
        filled = np.full(len(places), keep_empty)
        for column in cells.columns:
            if not filled.all():
                filled |= pc.fill_null(pc.not_equal(as_text(column), ""), False).to_numpy()
        if not filled.all():
            cells, places = cells.filter(filled), places[filled]
        return Sheet(cells, places, ((source, unit),), (len(places),))

    def __len__(self) -> int:
        return len(self.places)

    @property
    def names(self) -> list[str]:
        return self.cells.column_names

    def find(self, column: str) -> str:
        return find_column(column, self.names, self.sources[0][0])

    def parts(self) -> Iterator["Sheet"]:
        """One sheet for each source."""
        for source, start, end in zip(self.sources, (0, *self.ends), self.ends, strict=False):
            yield Sheet(self.cells[start:end], self.places[start:end], (source,), (end - start,))

    def where(self, row: int) -> str:
        source, unit = self.sources[np.searchsorted(self.ends, row, "right")]
        return f"{source}, {unit} {self.places[row]}"

    def refuse(self, column: str, wrong: np.ndarray, cure: str) -> NoReturn:
        """Raises an error about the first row that is `wrong`."""
        row = int(np.argmax(wrong))
        value = self.text(column)[row].as_py()
        raise UserError(f"{self.where(row)}: {column} is {value[:60]!r}; {cure}.")

    def text(self, column: str) -> pa.ChunkedArray:
        return pc.fill_null(as_text(self.cells[self.find(column)]), "")

    def present(self, column: str) -> pa.ChunkedArray:
        """The text, with null for each usual mark of a missing value."""
        text = self.text(column)
        return pc.if_else(pc.is_in(pc.ascii_lower(text), MISSING), None, text)

    def numbers(self, column: str) -> np.ndarray:
        """NaN where a value is missing. Commas are decimal marks, unless they may as well group thousands."""
        cells = self.cells[self.find(column)]
        typed = pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)
        try:
            values = pc.cast(cells if typed else self.present(column), pa.float64(), safe=False).to_numpy()
        except pa.ArrowInvalid:
            values = np.concatenate([part._spelled_numbers(column) for part in self.parts()])
        if not typed and self._has_grouping_points(column, values):
            cure = "its point may mark decimals or thousands beside decimal commas, so write 1234 or 1,234"
            self.refuse(column, matches(self.text(column), r"\."), cure)
        if np.isinf(values).any():
            self.refuse(column, np.isinf(values), "it must be finite, or empty")
        return values

    def _has_grouping_points(self, column: str, values: np.ndarray) -> bool:
        """Whether values such as 1.234 were read as decimals, in a file whose decimal mark is the comma."""
        if len(self.sources) > 1 or not (np.nan_to_num(values) % 1).any():
            return False
        cells = as_text(self.cells[self.find(column)][:SAMPLED_ROWS])
        dotted, grouped = matches(cells, r"[.,]"), matches(cells, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
        others = (as_text(other[:SAMPLED_ROWS]) for other in self.cells.columns)
        commas = (matches(other, r"^[+-]?\d+,(\d\d?|\d{4,})$").any() for other in others)
        return bool(dotted.any() and grouped[dotted].all() and any(commas))

    def _spelled_numbers(self, column: str) -> np.ndarray:
        cells = pc.replace_substring(self.present(column), "\N{MINUS SIGN}", "-")
        cells = pc.replace_substring_regex(cells, r'[\s\x{a0}]*\p{Sc}[\s\x{a0}]*|^"|"$', "")
        with_comma = matches(cells, r"^[^\pL]*\d,\d")
        if with_comma.any():
            grouped = matches(cells, r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
            if not grouped[with_comma].all():
                cells = pc.replace_substring(self._without_grouping_points(column, cells), ",", ".")
            elif matches(cells, r"\.|,.*,").any():
                cells = pc.replace_substring(cells, ",", "")
            else:
                self.refuse(
                    column, with_comma, "its comma may mark decimals or thousands, so write 1234 or 1.234"
                )
        cells = pc.replace_substring_regex(cells, r"[ '\x{a0}\x{202f}](\d{3})", r"\1")
        wrong = ~matches(cells, NUMBER) & pc.is_valid(cells).to_numpy()
        if wrong.any():
            self.refuse(column, wrong, "this column holds numbers, so it must be a plain number, or empty")
        return pc.cast(cells, pa.float64()).to_numpy()

    def _without_grouping_points(self, column: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        stray = matches(cells, r"\.") & ~matches(cells, r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$")
        if stray.any():
            self.refuse(
                column, matches(cells, ","), "other rows have a decimal point, so use one mark for all"
            )
        return pc.replace_substring(cells, ".", "")

    def days(self, column: str) -> np.ndarray:
        """Days since 1970 by the local clock, or NaN. The spelling must leave no doubt about the month."""
        if len(self.sources) > 1:
            with contextlib.suppress(UserError):
                return self._days(column)
        return np.concatenate([part._days(column) for part in self.parts()])

    def _days(self, column: str) -> np.ndarray:
        cells = self.present(column)
        dates = pc.replace_substring_regex(cells, CLOCK, "").combine_chunks().dictionary_encode()
        which = pc.fill_null(dates.indices, -1).to_numpy()
        readings = []
        for spelling in DATE_FORMATS:
            readings.append(_parse_dates(dates.dictionary, spelling))
            if spelling.startswith("%Y") and not np.isnan(readings[-1]).any():
                break
        best = min(readings, key=lambda days: np.isnan(days).sum())
        if np.isnan(best).any():
            wrong = np.append(np.isnan(best), False)[which]
            self.refuse(column, wrong, "it must be a date spelled like the others, such as 2023-01-31")
        for other in readings:
            if not np.isnan(other).any() and (other != best).any():
                wrong = np.append(other != best, False)[which]
                self.refuse(column, wrong, "day and month could be swapped, so write dates as 2023-01-31")
        return np.append(best, np.nan)[which] + _time_of_day(cells)


def plain_name(name: str) -> str:
    return " ".join(name.strip().strip('"').split()).casefold()


def find_column(column: str, names: Sequence[str], source: str) -> str:
    """The one of `names` that `column` means: itself, or the same in another letter case."""
    found = [name for name in names if name == column] or [
        name for name in names if plain_name(name) == plain_name(column)
    ]
    if len(found) > 1:
        raise UserError(f"{source} has two columns called {column}; rename one.")
    if not found:
        shown = difflib.get_close_matches(column, names, n=12, cutoff=0)
        more = ", ..." if len(names) > len(shown) else ""
        raise UserError(
            f"{source} has no column {column!r}; it has {', '.join(name[:40] for name in shown)}{more}."
        )
    return found[0]


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_trim_whitespace(pc.cast(cells, pa.string()))


def matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.fill_null(pc.match_substring_regex(cells, pattern), False).to_numpy()


def _parse_dates(dates: pa.Array, spelling: str) -> np.ndarray:
    parsed = pd.to_datetime(dates.to_numpy(zero_copy_only=False), format=spelling, errors="coerce")
    return (parsed.to_numpy("datetime64[D]") - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def _time_of_day(cells: pa.ChunkedArray) -> np.ndarray:
    clock = pc.extract_regex(cells, CLOCK)

    def field(name: str) -> pa.ChunkedArray:
        return pc.fill_null(pc.struct_field(clock, name), "")

    hour, minute, second = (
        pc.cast(pc.utf8_lpad(field(name), 1, "0"), pa.int32()).to_numpy()
        for name in ("hour", "minute", "second")
    )
    half = field("half")
    hour = np.where(matches(half, "."), hour % 12 + 12 * matches(half, "[pP]"), hour)
    return (3600 * hour + 60 * minute + second) / SECONDS_IN_A_DAY
