"""From CSV, TSV, Parquet, a folder of such files, or a DataFrame, to one sheet."""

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

from ebml_jax.data.tables.delimited import Header, find_header, read_delimited
from ebml_jax.data.tables.sheet import Sheet, as_text, plain_name, require_cells, require_columns
from ebml_jax.errors import UserError

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *PARQUET)
MOST_FILES = 100_000
MOST_BYTES = 4 * 2**30

Rows: TypeAlias = pd.DataFrame | str | os.PathLike[str]
_log = logging.getLogger(__name__)


def read_table(rows: Rows, required: Sequence[str]) -> Sheet:
    """A table that has the `required` columns, without its empty rows."""
    if isinstance(rows, pd.DataFrame):
        sheets = [frame_sheet(rows, required=required)]
    elif isinstance(rows, str | os.PathLike):
        paths = list_files(Path(rows).expanduser())
        sheets = [_read_file(path, header, required) for path, header in _tables(paths, required).items()]
    else:
        raise UserError(f"A table must be a pandas DataFrame or a path, not a {type(rows).__name__}.")
    sheet = _stack(sheets) if len(sheets) > 1 else sheets[0]
    if not len(sheet):
        raise UserError(f"{sheet.source} has no rows.")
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
        limit = f"the limit of {MOST_BYTES // 2**30}"
        raise UserError(f"{path} has {size / 2**30:,.1f} GiB, above {limit}; use fewer rows.")
    return paths


def header_of(path: Path, required: Sequence[str]) -> Header | None:
    """None if the file cannot be read. Reading its rows then says why."""
    try:
        if path.suffix.lower() in PARQUET:
            return Header(pyarrow.parquet.read_schema(path).names)
        return find_header(path, required)
    except (OSError, ValueError, pa.ArrowException):
        return None


def read_parquet(path: Path) -> pd.DataFrame:
    """With types that keep large integers exact beside missing values."""
    return pd.read_parquet(path, dtype_backend="numpy_nullable")


def frame_sheet(
    frame: pd.DataFrame, source: str = "The table", required: Sequence[str] = (), keep_empty: bool = False
) -> Sheet:
    """Rows are counted from 0, as by `iloc`. Named levels of the index count as columns."""
    require_cells(len(frame), len(frame.columns), source)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = [str(name) for name in frame.columns]
    require_columns(names, source)
    cells = pa.table([_as_cells(column, source) for _, column in frame.items()], names=names)
    sheet = Sheet.of(cells, np.arange(len(frame)), source, "row")
    for name in required:
        sheet.find(name)
    return sheet if keep_empty else sheet.without(sheet.empty_rows())


def _as_cells(column: pd.Series, source: str) -> pa.Array:
    try:
        if column.dtype.kind == "m":
            column = column.dt.total_seconds()
        return pa.array(column if column.dtype.kind in "iufb" else column.astype("string"), from_pandas=True)
    except (ValueError, pa.ArrowException) as error:
        problem = f"{column.name} is of a type that cannot be read, {column.dtype}"
        raise UserError(f"{source}: {problem}; convert it.") from error


def _tables(paths: list[Path], required: Sequence[str]) -> dict[Path, Header | None]:
    """Each file's header. Files with none of the `required` columns are passed over, unless all are such."""
    headers, wanted = {path: header_of(path, required) for path in paths}, set(map(plain_name, required))
    names = {path: header.names for path, header in headers.items() if header and header.names}
    others = [path for path in names if wanted.isdisjoint(map(plain_name, names[path]))]
    if 0 < len(others) < len(paths):
        message = "Warning: passed over %d of the files, such as %s, which has no column %s."
        _log.warning(message, len(others), others[0], required[0])
        for path in others:
            del headers[path]
    return headers


def _read_file(path: Path, header: Header | None, required: Sequence[str]) -> Sheet:
    if path.suffix.lower() not in PARQUET:
        return read_delimited(path, required, header)
    try:
        metadata = pyarrow.parquet.read_metadata(path)
        require_cells(metadata.num_rows, metadata.num_columns, str(path))
        return frame_sheet(read_parquet(path), str(path), required)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet ({error}).") from error


def _stack(sheets: list[Sheet]) -> Sheet:
    """As text, with each name spelled as in the first file that has it. What a file lacks is missing."""
    spellings = {plain_name(name): name for sheet in reversed(sheets) for name in sheet.names}
    known = set(sheets[0].names)

    def aligned(sheet: Sheet) -> pa.Table:
        names = [name if name in known else spellings[plain_name(name)] for name in sheet.names]
        require_columns(names, sheet.source)
        columns = [cells if cells.type == pa.string() else as_text(cells) for cells in sheet.cells.columns]
        return pa.table(columns, names=names)

    cells = pa.concat_tables(map(aligned, sheets), promote_options="default")
    require_cells(cells.num_rows, cells.num_columns, "The folder")
    for sheet in sheets:
        if lacking := spellings.keys() - set(map(plain_name, sheet.names)):
            message = "Warning: %s lacks the column %s, which counts as missing there."
            _log.warning(message, sheet.source, spellings[min(lacking)])
            break
    places, sources = np.concatenate([s.places for s in sheets]), tuple(s.sources[0] for s in sheets)
    return Sheet(cells, places, sources, tuple(itertools.accumulate(map(len, sheets))))
