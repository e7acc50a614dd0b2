"""Which task each row belongs to. Nested tasks are named by several columns, the outermost first."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ebml_jax.settings import names_in
from ebml_jax.tables.naming import TaskPath, loosely, name_of
from ebml_jax.tables.reading.sheet import NoSuchColumn, Reading, Sheet, listed
from ebml_jax.tables.reading.sources import Rows, read_table
from ebml_jax.tables.reading.values import MISSING


class Tasks(NamedTuple):
    columns: list[str]
    """Empty if each file is one task."""
    numbers: np.ndarray
    """Each row's task."""
    paths: list[TaskPath]
    """For each task's number, its value in each column."""

    @property
    def names(self) -> list[str]:
        return list(map(name_of, self.paths))

    @staticmethod
    def of(sheet: Sheet, columns: Sequence[str]) -> "Tasks":
        """A name counts within its outer task, so two sites may each have a patient 1."""
        columns = list(dict.fromkeys(map(sheet.find, columns)))
        (numbers, names), *inner = [task_names(sheet, column) for column in columns or [""]]
        paths: list[TaskPath] = [(name,) for name in names]
        for places, names in inner:
            pairs, numbers = np.unique(numbers.astype(np.int64) * len(names) + places, return_inverse=True)
            paths = [(*paths[pair // len(names)], names[pair % len(names)]) for pair in pairs.tolist()]
        return Tasks(columns, numbers, paths)


def read_with_tasks(
    table: Rows, task: str, others: Sequence[str], reading: Reading | None = None
) -> tuple[Sheet, list[str]]:
    """The table, and the columns that `task` names between commas. One column's name may have a comma too."""
    columns = names_in(task)
    try:
        return read_table(table, [*columns, *others], reading), columns
    except NoSuchColumn as error:
        if columns == [task] or task not in error.names:
            raise
        return read_table(table, [task, *others], reading), [task]


def task_names(sheet: Sheet, column: str) -> tuple[np.ndarray, list[str]]:
    """Each row's task as a number, and the tasks' names, in order. Without a column, a file is a task."""
    if not column:
        paths = [Path(source.name) for source in sheet.sources]
        root = next(folder for folder in paths[0].parents if all(p.is_relative_to(folder) for p in paths))
        names = [path.relative_to(root).as_posix() for path in paths]
        return np.repeat(np.arange(len(names)), np.diff((0, *sheet.ends))), names
    text = sheet.text(column)
    sheet.refuse(column, pc.equal(text, "").to_numpy(), "every row needs its task")
    distinct = text.unique().sort()
    names, seen = distinct.to_pylist(), dict[str, str]()
    if marks := [name for name in names if name.casefold() in MISSING]:
        what = f"{column} is {marks[0]!r}, and all such rows count as one task; remove them if it is unknown"
        sheet.warn(pc.equal(text, marks[0]).to_numpy(), what)
    if pairs := [f"{other!r} and {n!r}" for n in names if (other := seen.setdefault(loosely(n), n)) != n]:
        sheet.reading.warn(f"{listed(pairs, 3)} count as two tasks; spell them alike if they are one.")
    return pc.index_in(text, distinct).to_numpy(), names
