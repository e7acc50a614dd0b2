"""Tables in and out: CSV, TSV, Parquet, a folder of such files, or a DataFrame."""

import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ebml_jax.data.tables.delimited import (
    find_header,
    first_lines,
    read_delimited,
    require_cells,
    require_columns,
)
from ebml_jax.data.tables.sheet import Sheet, as_text, find_column, plain_name
from ebml_jax.errors import UserError
from ebml_jax.files import replacing

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *PARQUET)
MOST_FILES = 100_000
MOST_BYTES = 4 * 2**30
FORMULA = r"[=@\t\r].*|[+-](?![\d.,' ]*(?:[eE][+-]?\d+)?$).+"
"""Text that a spreadsheet would run."""

Rows: TypeAlias = pd.DataFrame | str | os.PathLike[str]
_log = logging.getLogger(__name__)


def read_table(rows: Rows, required: Sequence[str]) -> Sheet:
    """A table that has the `required` columns. In a folder, files that have none of them are passed over."""
    if isinstance(rows, pd.DataFrame):
        sheet = frame_sheet(rows)
    elif not isinstance(rows, str | os.PathLike):
        raise UserError(f"A table must be a pandas DataFrame or a path, not a {type(rows).__name__}.")
    else:
        paths = list_files(Path(rows).expanduser())
        tables = [path for path in paths if len(paths) == 1 or _names_any(path, required)] or paths
        if others := sorted(set(paths) - set(tables)):
            _log.warning(
                "Warning: passed over %d of the files, such as %s, which has no column %s.",
                *(len(others), others[0], required[0]),
            )
        sheet = _stack([_read_file(path, required) for path in tables])
    for name in required:
        sheet.find(name)
    if not len(sheet):
        raise UserError(f"{sheet.sources[0][0]} has no rows.")
    return sheet


def list_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if path.name.lower().endswith((*WORKBOOKS, ".zip", ".tar", ".tar.gz", ".tgz")):
        raise UserError(f"{path} is a workbook or an archive; save it as CSV, or unpack it.")
    paths = [path]
    if path.is_dir():
        visible = (file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}")
        tables = (file for file in visible if file.name.lower().endswith(SUFFIXES) and file.is_file())
        paths = sorted(itertools.islice(tables, MOST_FILES + 1))
    if not paths:
        raise UserError(f"{path} holds no .csv, .tsv or .parquet file; unpack any archives in it.")
    if len(paths) > MOST_FILES:
        raise UserError(f"{path} holds more than the limit of {MOST_FILES:,} files; join or remove some.")
    if (size := sum(file.stat().st_size for file in paths)) > MOST_BYTES:
        raise UserError(
            f"{path} has {size / 2**30:,.1f} GiB, above the limit of {MOST_BYTES // 2**30}; use fewer rows."
        )
    return paths


def header_of(path: Path, wanted: Sequence[str]) -> list[str]:
    """A file's column names, or none if it cannot be read."""
    try:
        if path.suffix.lower() in PARQUET:
            return pyarrow.parquet.read_schema(path).names
        return find_header(first_lines(path), wanted)[2]
    except (OSError, ValueError):
        return []


def frame_sheet(frame: pd.DataFrame, source: str = "The table", keep_empty: bool = False) -> Sheet:
    """Rows are counted from 0, as by `iloc`. Named levels of the index count as columns."""
    require_cells(len(frame), len(frame.columns), source)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = [str(name) for name in frame.columns]
    require_columns(names, source)

    def cells(column: pd.Series) -> pa.Array:
        try:
            if column.dtype.kind == "m":
                column = column.dt.total_seconds()
            return pa.array(
                column if column.dtype.kind in "iufb" else column.astype("string"), from_pandas=True
            )
        except (ValueError, pa.ArrowException) as error:
            raise UserError(
                f"{source}: {column.name} is of a type that cannot be read, {column.dtype}; convert it."
            ) from error

    table = pa.table([cells(column) for _, column in frame.items()], names=names)
    return Sheet.of(table, np.arange(len(frame)), source, "row", keep_empty)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Parquet, TSV or CSV, by the suffix. A reader finds the old file or the new one, never half of one."""
    if path.suffix.lower() in WORKBOOKS:
        raise UserError(f"Cannot write the workbook {path}; end the name in .csv, .tsv or .parquet.")
    with replacing(path) as partial:
        if path.suffix.lower() in PARQUET:
            frame.to_parquet(partial, index=False)
        else:
            separator = "\t" if ".tsv" in path.name.lower() else ","
            as_inert(frame).to_csv(partial, sep=separator, index=False, lineterminator="\n")


def as_inert(frame: pd.DataFrame) -> pd.DataFrame:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""

    def inert(column: pd.Series) -> pd.Series:
        if column.dtype.kind != "O":
            return column
        text = column.astype("string[python]")
        return text.mask(text.str.match(FORMULA, na=False), "'" + text)

    columns = [inert(column) for _, column in frame.items()]
    return pd.concat(columns, axis=1).set_axis(inert(frame.columns.to_series()), axis=1)


def _names_any(path: Path, required: Sequence[str]) -> bool:
    header = header_of(path, required)
    return not header or bool(set(map(plain_name, header)) & set(map(plain_name, required)))


def read_parquet(path: Path) -> pd.DataFrame:
    """With types that keep large integers exact beside missing values."""
    return pd.read_parquet(path, dtype_backend="numpy_nullable")


def _read_file(path: Path, required: Sequence[str]) -> Sheet:
    if path.suffix.lower() not in PARQUET:
        return read_delimited(path, required)
    try:
        metadata = pyarrow.parquet.read_metadata(path)
        require_cells(metadata.num_rows, metadata.num_columns, str(path))
        sheet = frame_sheet(read_parquet(path), str(path))
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet ({error}).") from error
    for name in required:
        sheet.find(name)
    return sheet


def _stack(sheets: list[Sheet]) -> Sheet:
    """A column that a file lacks is missing in its rows."""
    if len(sheets) == 1:
        return sheets[0]
    spellings = {plain_name(name): name for sheet in reversed(sheets) for name in sheet.names}
    known = set(sheets[0].names)

    def aligned(sheet: Sheet) -> pa.Table:
        names = [name if name in known else spellings[plain_name(name)] for name in sheet.names]
        for name in {name for name in names if names.count(name) > 1}:
            find_column(name, names, sheet.sources[0][0])
        columns = [cells if cells.type == pa.string() else as_text(cells) for cells in sheet.cells.columns]
        return pa.table(columns, names=names)

    cells = pa.concat_tables(map(aligned, sheets), promote_options="default")
    require_cells(cells.num_rows, cells.num_columns, "The folder")
    for sheet in sheets:
        if lacking := sorted(spellings.keys() - set(map(plain_name, sheet.names))):
            _log.warning(
                "Warning: %s lacks the column %s, which counts as missing there.",
                sheet.sources[0][0],
                spellings[lacking[0]],
            )
            break
    places, sources = np.concatenate([s.places for s in sheets]), tuple(s.sources[0] for s in sheets)
    return Sheet(cells, places, sources, tuple(itertools.accumulate(map(len, sheets))))
