"""The usable rows of a training table, and their encoding."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ebml_jax.data import molecules
from ebml_jax.data.base import names_in
from ebml_jax.data.rows import Sets
from ebml_jax.data.schema import Categorical, Column, Date, Molecule, Numeric, Schema
from ebml_jax.data.tables import columns
from ebml_jax.data.tables.delimited import MOST_CELLS, UNNAMED
from ebml_jax.data.tables.sheet import Sheet
from ebml_jax.errors import UserError

if TYPE_CHECKING:
    from ebml_jax.data.tables.table import Table

_log = logging.getLogger(__name__)


def task_names(sheet: Sheet, column: str) -> tuple[np.ndarray, list[str]]:
    """Each row's task as a number, and the tasks' names, in order. Without a column, a file is a task."""
    if not column:
        root = Path(sheet.sources[0][0]).parent
        while not all(Path(source).is_relative_to(root) for source, _ in sheet.sources):
            root = root.parent
        names = [Path(source).relative_to(root).as_posix() for source, _ in sheet.sources]
        return np.repeat(np.arange(len(names)), np.diff((0, *sheet.ends))), names
    text = sheet.text(column)
    if (empty := pc.equal(text, "").to_numpy()).any():
        sheet.refuse(column, empty, "every row needs its task")
    distinct = text.unique().sort()
    names, seen = distinct.to_pylist(), dict[str, str]()
    for name in names:
        if (other := seen.setdefault(name.casefold(), name)) != name:
            _log.warning(
                "Warning: %r and %r count as two tasks; spell them alike if they are one.", other, name
            )
            break
    return pc.index_in(text, distinct).to_numpy(), names


def rows_by_task(tasks: np.ndarray, rows: np.ndarray) -> Sets:
    return [
        (int(task), rows[places])
        for task, places in sorted(pd.Series(rows).groupby(tasks[rows]).indices.items())
    ]


@dataclasses.dataclass
class LabelledRows:
    """A sheet, and which of its rows and columns count. `notes` and `warnings` collect what was done."""

    sheet: Sheet
    settings: "Table"
    inputs: list[str]
    targets: list[str]
    y: np.ndarray
    usable: np.ndarray
    molecules: np.ndarray | None = None
    """The values of the last input, if that is a molecule."""
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    @staticmethod
    def read(sheet: Sheet, settings: "Table") -> "LabelledRows":
        def named(text: str) -> list[str]:
            return list(dict.fromkeys(sheet.find(name) for name in names_in(text)))

        targets, task = named(settings.target), [sheet.find(settings.task)] if settings.task else []
        chosen, smiles = named(settings.inputs), [sheet.find(settings.smiles)] if settings.smiles else []
        roles = [*task, *targets, *dict.fromkeys(chosen + smiles)]
        if twice := [name for name in roles if roles.count(name) > 1]:
            raise UserError(f"{twice[0]} is named as more than one of the task, a target and an input.")
        unused = {*task, *targets, *named(settings.ignore)}
        inputs = [
            name for name in chosen or sheet.names if name not in unused and not name.startswith(UNNAMED)
        ]
        smiles = (
            smiles
            or [
                name
                for name in inputs
                if "smiles" in name.casefold() and columns.kind_of(sheet, name) is Categorical
            ][:1]
        )
        inputs = [name for name in inputs if name not in smiles] + smiles

        y = columns.read_targets(sheet, targets)
        rows = LabelledRows(sheet, settings, inputs, targets, y, np.ones(len(sheet), bool))
        for name, values in zip(targets, y.T, strict=True):
            if np.isnan(values).all():
                raise UserError(f"The target {name} is empty in every row.")
            rows.leave_out(np.isnan(values), f"{name} is empty")
        if smiles:
            rows.molecules = molecules.describe_column(sheet, smiles[0])
            rows.leave_out(np.isnan(rows.molecules[:, 0]), f"RDKit cannot parse {smiles[0]}")
        return rows

    def leave_out(self, wrong: np.ndarray, why: str) -> None:
        if wrong.any():
            where = self.sheet.where(int(wrong.argmax())) + columns.other_rows(self.sheet, wrong)
            self.warnings.append(f"Left out {wrong.sum():,} of the rows, where {why}: {where}.")
            self.usable &= ~wrong

    def sets(self, tasks: np.ndarray, min_rows: int, names: Sequence[str]) -> Sets:
        """The usable rows of each task that has enough of them."""
        sets = [item for item in rows_by_task(tasks, np.flatnonzero(self.usable)) if len(item[1]) >= min_rows]
        if small := sorted(set(range(len(names))) - {number for number, _ in sets}):
            self.warnings.append(
                f"Left out {len(small):,} of the tasks, such as {names[small[0]]!r}, which have fewer than "
                f"{min_rows} labelled rows."
            )
        return sets

    def encode(self, training: Sets) -> tuple[Schema, np.ndarray, np.ndarray]:
        """The schema that the `training` rows give, and the features and targets of all rows."""
        rows = np.concatenate([members for _, members in training])
        tasks = np.repeat(np.arange(len(training)), [len(members) for _, members in training])
        targets = tuple(self._fit_target(*pair) for pair in zip(self.targets, self.y[rows].T, strict=True))
        inputs, features, useless = [], [], []
        for name in self.inputs:
            column, values = self._fit_input(name, rows, tasks)
            if column is None:
                useless.append(name)
                continue
            inputs.append(column)
            features.append(column.encode(values).astype(np.float32))
            if sum(part.size for part in features) > 2 * MOST_CELLS:
                raise UserError(
                    f"Encoded, the table passes the limit of {2 * MOST_CELLS:,} numbers; use fewer inputs."
                )
        if useless:
            self.warnings.append(
                f"Not used, being constant, empty, or text that tasks seldom share: {', '.join(useless)}."
            )
        if not inputs:
            raise UserError(f"The table has no usable input column. {' '.join(self.warnings[-1:])}")
        self.notes.append(f"Inputs: {', '.join(map(_described, inputs))}.")
        schema = Schema(tuple(inputs), targets)
        return schema, np.concatenate(features, axis=-1), schema.encode_targets(self.y)

    def _fit_target(self, name: str, values: np.ndarray) -> Numeric:
        if not np.ptp(values):
            raise UserError(
                f"The target {name} is constant, {values[0]:g}, in the training tasks; choose another."
            )
        return Numeric.fit(name, values, target=True)

    def _fit_input(self, name: str, rows: np.ndarray, tasks: np.ndarray) -> tuple[Column | None, np.ndarray]:
        if self.molecules is not None and name == self.inputs[-1]:
            return columns.fit_molecule(name, self.molecules[rows]), self.molecules
        declared = name in map(self.sheet.find, names_in(self.settings.categorical))
        kind = Categorical if declared else columns.kind_of(self.sheet, name)
        if kind is Categorical:
            cells = columns.categories(self.sheet, name)
            column = columns.fit_categorical(name, cells.take(rows), tasks)
            if column is None:
                return None, rows
            numbers = columns.level_numbers(column, cells)
            if (rare := numbers < 0).any():
                self.warnings.append(
                    f"{name} has a rare category, counted as none, in {rare.sum():,} of the rows, such as "
                    f"{self.sheet.where(int(rare.argmax()))}."
                )
            return column, numbers
        try:
            values = self.sheet.days(name) if kind is Date else self.sheet.numbers(name)
        except UserError as error:
            raise UserError(f"{error} If it holds categories, name it in data.categorical.") from error
        numeric = columns.fit_numeric(name, values[rows])
        return Date.fit(name, values[rows]) if numeric and kind is Date else numeric, values


def _described(column: Column) -> str:
    if isinstance(column, Numeric):
        return column.name + "".join(f" ({code:g} read as missing)" for code in column.codes)
    if isinstance(column, Categorical):
        return f"{column.name} ({len(column.levels)} categories)"
    return f"{column.name} ({'molecule' if isinstance(column, Molecule) else 'date'})"
