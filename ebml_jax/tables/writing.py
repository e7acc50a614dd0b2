"""Tables out, in a form that is safe to open in a spreadsheet."""

from pathlib import Path

import pandas as pd

from ebml_jax.errors import UserError
from ebml_jax.files import replacing
from ebml_jax.tables.reading.sources import PARQUET

FORMULA = r"[=@\t\r].*|[+-](?![\d.,' ]*(?:[eE][+-]?\d+)?$).+"
"""Text that a spreadsheet would run."""
TEXT_SUFFIXES = ("", ".csv", ".tsv", ".txt", ".dat", ".out", ".tmp")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip")


def require_writable(path: Path) -> None:
    """Refuses a name that promises another format than the one that would be written."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    if path.suffix.lower() not in PARQUET and inner.suffix.lower() not in TEXT_SUFFIXES:
        raise UserError(f"Cannot write {path} as {inner.suffix}; end the name in .csv, .tsv or .parquet.")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Parquet, TSV or CSV, by the suffix. A reader finds the old file or the new one, never half of one."""
    require_writable(path)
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
