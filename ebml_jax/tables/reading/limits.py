"""How large a table and a task may be, whether they come as files, as frames or as arrays."""

from ebml_jax.errors import UserError
from ebml_jax.settings import MOST_POINTS

MOST_COLUMNS = 4_096
MOST_CELLS = 400_000_000
MOST_BYTES = 4 * 2**30
MOST_FILES = 100_000


def require_size(
    source: object, *, cells: int = 0, columns: int = 0, size: int = 0, files: int = 0, labelled: int = 0
) -> None:
    """Refuses what is above a limit. `size` is in bytes, and `labelled` counts rows of one task."""
    for count, most, limit, cure in (
        (columns, MOST_COLUMNS, f"{MOST_COLUMNS:,} columns", "use fewer"),
        (cells, MOST_CELLS, f"{MOST_CELLS:,} cells", "use fewer rows or columns"),
        (size, MOST_BYTES, f"{MOST_BYTES // 2**30} GiB, unpacked", "use fewer rows or columns"),
        (files, MOST_FILES, f"{MOST_FILES:,} files", "join or remove some"),
        (labelled, MOST_POINTS, f"{MOST_POINTS:,} labelled rows for a task", "pass fewer, or split the task"),
    ):
        if count > most:
            raise UserError(f"{source} is above the limit of {limit}; {cure}.")
