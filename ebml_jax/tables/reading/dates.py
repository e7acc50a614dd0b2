"""Dates and times of day as people spell them."""

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebml_jax.columns.inputs import YEAR
from ebml_jax.errors import UserError
from ebml_jax.tables.reading.sheet import Sheet, matches
from ebml_jax.tables.reading.values import distinct, present

LOOKS_LIKE_DATE = (
    r"^(\d{4}-\d\d$|(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[ -]\pL{3,9}[ -]\d{2,4}|\pL{3,9} \d\d?,? \d{4})"
    r"([T ,]|$))"
)
_CLOCK = (
    r"(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r"[\s\x{202f}]*(?P<half>[ap]\.?m\.?)?\s*(?:z|utc|gmt|[+-]\d\d:?\d*)?$"
)
CLOCK, CLOCK_AFTER_DATE = f"(?i)^{_CLOCK}", f"(?i)[T ,]+{_CLOCK}"
DATE_FORMATS = (
    *(order.replace(" ", mark) for mark in "-/." for order in ("%Y %m %d", "%d %m %Y", "%m %d %Y")),
    *(order.replace(" ", mark) for mark in "/.-" for order in ("%d %m %y", "%m %d %y")),
    "%y-%m-%d",
    *(f"%d{mark}%{month}{mark}%{year}" for mark in " -" for month in "bB" for year in "Yy"),
    *(f"%{month} %d{comma} %Y" for month in "bB" for comma in (",", "")),
    "%Y%m%d",
    "%Y-%m",
)
SECONDS_IN_A_DAY = 86_400
EARLIEST_MIDDLE_YEAR = 1935
"""The middle of a column of two-digit years is taken to lie in the century from here."""


def read_days(sheet: Sheet, name: str, near: float | None = None) -> np.ndarray:
    """Days since 1970 by the local clock, or NaN. A year of two digits is put `near` that day."""
    days = None
    if len(sheet.sources) > 1:
        # One file may settle the order of day and month for all. If not, each may have its own spelling.
        with contextlib.suppress(UserError):
            days = _days_spelled_alike(sheet, name, near)
    return (
        np.concatenate([_days_spelled_alike(p, name, near) for p in sheet.parts()]) if days is None else days
    )


def read_hours(sheet: Sheet, name: str) -> np.ndarray:
    """Of a time of day, or NaN."""
    cells = present(sheet, name)
    known = pc.is_valid(cells).to_numpy()
    sheet.refuse(name, known & ~matches(cells, CLOCK), "it must be a time of day, such as 16:30, or empty")
    return np.where(known, _seconds(cells, CLOCK) / 3600, np.nan)


def as_date(days: float) -> str:
    return str(np.datetime64(int(np.floor(days)), "D"))


def _days_spelled_alike(sheet: Sheet, name: str, near: float | None) -> np.ndarray:
    with contextlib.suppress(pa.ArrowInvalid):  # Dates such as 2023-01-31 need no search for their spelling.
        days = pc.cast(pc.cast(sheet.text(name), pa.date32()), pa.int32())
        return days.to_numpy().astype(float)
    texts, text_of_row = distinct(present(sheet, name))
    cells = pa.chunked_array([pa.array(texts, pa.string())])
    dates, date_of_text = distinct(pc.replace_substring_regex(cells, CLOCK_AFTER_DATE, ""))
    # A missing cell's place is -1, so it gets the value that is appended.
    which = np.append(date_of_text, -1)[text_of_row]
    readings = {}
    for spelling in DATE_FORMATS:
        readings[spelling] = pd.to_datetime(dates, format=spelling, errors="coerce").to_numpy("datetime64[D]")
        if spelling.startswith("%Y") and not np.isnat(readings[spelling]).any():
            break
    asked = {"dmy": "%d", "mdy": "%m", "ymd": "%y"}.get(sheet.reading.date_order)
    best = min(readings, key=lambda spelling: (np.isnat(readings[spelling]).sum(), spelling[:2] != asked))
    unread = np.append(np.isnat(readings[best]), False)[which]
    sheet.refuse(name, unread, "it must be a date spelled like the others, such as 2023-01-31")
    for other in readings.values():
        if best[:2] != asked and not np.isnat(other).any():
            cure = sheet.reading.cure("data.date_order to dmy, mdy or ymd", "write dates as 2023-01-31")
            doubtful = np.append(other != readings[best], False)[which]
            sheet.refuse(name, doubtful, f"day and month could be swapped, so {cure}")
    parsed = readings[best]
    if "%y" in best:
        parsed = _in_one_century(parsed, near)
        span = f"read as {parsed.min()} to {parsed.max()}; write four if that is wrong"
        sheet.reading.warn(f"{name} has years of two digits, {span}.", f"years of {name}")
    clock = np.append(_seconds(cells, CLOCK_AFTER_DATE) / SECONDS_IN_A_DAY, 0)
    return np.append(parsed.astype(float), np.nan)[which] + clock[text_of_row]


def _in_one_century(dates: np.ndarray, near: float | None) -> np.ndarray:
    years = 1970 + dates.astype(float) / YEAR
    if near is None:
        around_the_century = np.angle(np.exp(2j * np.pi * years / 100).mean()) / (2 * np.pi) * 100
        middle = EARLIEST_MIDDLE_YEAR + (around_the_century - EARLIEST_MIDDLE_YEAR) % 100
    else:
        middle = 1970 + near / YEAR
    months = dates.astype("datetime64[M]")
    return months + 1200 * np.round((middle - years) / 100).astype("timedelta64[M]") + (dates - months)


def _seconds(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    *clock, half = (pc.fill_null(field, "") for field in pc.extract_regex(cells, pattern).flatten())
    hour, minute, second = (pc.cast(pc.utf8_lpad(field, 1, "0"), pa.int32()).to_numpy() for field in clock)
    hour = np.where(matches(half, "."), hour % 12 + 12 * matches(half, "[pP]"), hour)
    return 3600 * hour + 60 * minute + second
