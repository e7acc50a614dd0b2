"""What reading any column takes: the marks of a missing value, a sample, and parsing each text once."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebml_jax.tables.reading.sheet import Sheet, as_text, joined

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "--", ".", "?")
SAMPLED_CELLS = 5_000


def present(sheet: Sheet, name: str) -> pa.ChunkedArray:
    """A column's text, with null for each usual mark of a missing value."""
    return _without_marks(sheet.text(name))


def sample(sheet: Sheet, name: str) -> pa.ChunkedArray:
    """Some of the cells that are not missing, spread evenly."""
    cells = _without_marks(as_text(_spread(sheet.cells[sheet.find(name)], 4 * SAMPLED_CELLS))).drop_null()
    if len(sheet) > 4 * SAMPLED_CELLS and len(cells) < SAMPLED_CELLS:
        cells = present(sheet, name).drop_null()
    return joined(_spread(cells, SAMPLED_CELLS))


def distinct(cells: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct texts, so that each is parsed once, and each cell's place among them, or -1 for null."""
    encoded = cells.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_numpy(zero_copy_only=False), pc.fill_null(encoded.indices, -1).to_numpy()


def _without_marks(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(MISSING)), None, text)


def _spread(cells: pa.ChunkedArray, most: int) -> pa.ChunkedArray:
    if len(cells) <= most:
        return cells
    # Unlike `take`, a filter does not first join the chunks.
    chosen = np.zeros(len(cells), bool)
    chosen[:: math.ceil(len(cells) / most)] = True
    return cells.filter(chosen)
