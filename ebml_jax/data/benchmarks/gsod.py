"""NOAA's Global Surface Summary of the Day (GSOD), read from its CSV files."""

from pathlib import Path

import numpy as np
import pandas as pd

from ebml_jax.errors import UserError
from ebml_jax.tables.reading.dates import read_days
from ebml_jax.tables.reading.delimited import read_delimited
from ebml_jax.tables.reading.numbers import read_numbers

MISSING_CODES = {
    **{"LATITUDE": np.nan, "TEMP": 9999.9, "ELEVATION": -999.9, "SLP": 9999.9, "PRCP": 99.99},
    **dict.fromkeys(("STP", "VISIB", "WDSP", "MXSPD", "GUST", "SNDP"), 999.9),
}
FLAGS = ("FOG", "RAIN", "SNOW", "HAIL", "THUNDER", "TORNADO")
"""The six digits of FRSHTT."""
LOWEST_PRESSURE = 300.0
"""No station is high enough for less, so a smaller STP has lost its thousands digit."""
UNREPORTED_RAIN = ("H", "I")
"""Values of PRCP_ATTRIBUTES, for incomplete and not reported, beside which NOAA writes 0.00."""
MOST_FILES = 100_000


def read_folder(folder: Path, rain_flags: bool = True) -> tuple[pd.DataFrame, int]:
    """The days with a temperature in all CSV files under `folder`, in order, and the number of files."""
    if not folder.is_dir():
        cure = "give the folder that holds the GSOD files"
        raise UserError(f"data.path {str(folder)!r} is not a folder; {cure}.")
    paths = sorted(path for path in folder.rglob("*.[cC][sS][vV]") if not path.name.startswith("."))
    if not paths:
        raise UserError(f"{folder} holds no .csv file; unpack NOAA's yearly archives into it.")
    if len(paths) > MOST_FILES:
        limit = f"the limit of {MOST_FILES:,}"
        raise UserError(f"{folder} holds {len(paths):,} files, above {limit}; use fewer years.")
    files = [read_file(path, rain_flags) for path in paths]
    days = pd.DataFrame({name: np.concatenate([file[name] for file in files]) for name in files[0]})
    days["FILE"] = np.repeat(np.arange(len(files)), [len(file["DATE"]) for file in files])
    days = days.dropna(subset="TEMP").drop_duplicates(["STATION", "DATE"])
    return days.sort_values(["STATION", "DATE"], ignore_index=True), len(files)


def read_file(path: Path, rain_flags: bool = True) -> dict[str, np.ndarray]:
    """One file's columns in NOAA's units, with NaN for its codes of missing values."""
    sheet = read_delimited(path, ["STATION", "DATE", "FRSHTT", *MISSING_CODES])
    columns = {name: read_numbers(sheet, name).copy() for name in MISSING_CODES}
    for name, code in MISSING_CODES.items():
        columns[name][columns[name] == code] = np.nan
    columns["ELEVATION"][columns["ELEVATION"] <= -999] = np.nan
    columns["STP"][columns["STP"] < LOWEST_PRESSURE] += 1000
    if rain_flags and "prcp_attributes" in map(str.casefold, sheet.names):
        flags = np.char.upper(sheet.text("PRCP_ATTRIBUTES").to_numpy().astype(str))
        columns["PRCP"][np.isin(flags, UNREPORTED_RAIN) & (columns["PRCP"] == 0)] = np.nan

    # Spreadsheets drop the leading zeros of FRSHTT and STATION. Both have a fixed width, so none is lost.
    digits = read_numbers(sheet, "FRSHTT")[:, None] // 10.0 ** np.arange(6, -1, -1) % 10
    wrong = (digits[:, 0] > 0) | (digits > 1).any(axis=1)
    sheet.refuse("FRSHTT", wrong, "it must be six digits, each 0 or 1")
    stations = sheet.text("STATION").to_numpy()
    sheet.refuse("STATION", stations == "", "every row needs its station")
    padded = np.array([station.upper().zfill(11) for station in stations], object)
    events = dict(zip(FLAGS, digits[:, 1:].T, strict=True))
    days = read_days(sheet, "DATE")
    sheet.refuse("DATE", np.isnan(days), "every row needs its date")
    return {
        "STATION": padded,
        "DATE": np.floor(days).astype(int).astype("datetime64[D]"),
        **columns,
        **events,
    }
