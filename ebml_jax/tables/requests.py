"""A table to predict: its rows as tasks, and the results as new columns."""

import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ebml_jax.columns.inputs import Molecule
from ebml_jax.columns.schema import Schema
from ebml_jax.serving.results import Prediction
from ebml_jax.tables.arguments import Arrays
from ebml_jax.tables.explaining import MOST_TASKS_TOLD
from ebml_jax.tables.reading.columns import read_inputs
from ebml_jax.tables.reading.frames import FRAME, as_pandas, read_parquet
from ebml_jax.tables.reading.labelled_rows import rows_by_task, task_names
from ebml_jax.tables.reading.labels import read_labels
from ebml_jax.tables.reading.sheet import Sheet
from ebml_jax.tables.reading.sources import PARQUET, Rows, read_table
from ebml_jax.tables.rows import Sets

VERDICT = ("ood_score", "ood_p_value", "is_ood", "adapted")
PLAIN_COLUMNS = (*VERDICT, "in_range")
EXPLAINED_COLUMNS = (*VERDICT, "prior_share", "support_energy", "adaptation", "in_range", "ood_reason")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TableOfTasks:
    given: Rows
    sheet: Sheet
    schema: Schema
    added: tuple[str, ...]
    """The fields of a `Prediction` that become columns, besides the prediction and its interval."""
    sets: Sets
    names: list[str]
    y: np.ndarray
    relations: np.ndarray

    @staticmethod
    def read(table: Rows, schema: Schema, task: str | None, explain: bool) -> "TableOfTasks":
        """Without `task`, a column called task counts, or else each file is one."""
        columns = [column.name for column in (*schema.targets, *schema.inputs)]
        table = table if isinstance(table, str | os.PathLike) else as_pandas(table)
        sheet = read_table(table, [task, *columns] if task else columns)
        if isinstance(table, str | os.PathLike) and (path := Path(table).expanduser()).is_file():
            # The sheet is text, and the result should keep the types of a Parquet file's columns.
            table = read_parquet(path) if path.suffix.lower() in PARQUET else table
        task = task or next((name for name in sheet.names if name.casefold() == "task"), "")
        if not task and len(sheet.sources) == 1:
            _log.warning(
                "Warning: all %d rows count as one task. If they are several, name their column with --task.",
                len(sheet),
            )
        numbers, names = task_names(sheet, task)
        sets, labels = (
            rows_by_task(numbers, np.arange(len(sheet))),
            read_labels(sheet, schema.targets, schema.relation),
        )
        added = EXPLAINED_COLUMNS if explain else PLAIN_COLUMNS
        rows = TableOfTasks(table, sheet, schema, added, sets, names, *labels)
        rows.warn_of_missing_labels()
        return rows

    @functools.cached_property
    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Their values, and the rows whose molecule cannot be parsed. There an average one stands in."""
        x, last = read_inputs(self.sheet, self.schema.inputs, bad_molecules=True), self.schema.inputs[-1]
        if not isinstance(last, Molecule):
            return x, np.zeros(len(x), bool)
        unparsed, average = np.isnan(x[:, -1]), np.pad(last.centers, (0, last.bits // 8))
        what = f"{last.name} is empty or RDKit cannot parse it, so the row is not used and has no prediction"
        self.sheet.warn(unparsed, what)
        x[unparsed, -len(average) :] = average
        return x, unparsed

    @functools.cached_property
    def labelled(self) -> np.ndarray:
        _, unparsed = self.inputs
        return ~np.isnan(self.y).any(axis=1) & ~unparsed

    @functools.cached_property
    def open_to_labels(self) -> np.ndarray:
        """The rows that a label would make part of the support set."""
        _, unparsed = self.inputs
        return ~self.labelled & ~unparsed

    def place(self, task: int, is_query: bool, row: int) -> str:
        _, rows = self.sets[task]
        where = self.sheet.where((rows if is_query else rows[self.labelled[rows]])[row])
        return where.removeprefix(f"{FRAME}, ")

    def warn_of_missing_labels(self) -> None:
        labelled = self.labelled
        if bare := [self.names[number] for number, rows in self.sets if not labelled[rows].any()]:
            which = (
                f"The task {bare[0]!r} has"
                if len(bare) == 1
                else f"{len(bare):,} tasks, such as {bare[0]!r}, have"
            )
            _log.info("%s no labelled row, and so the predictions of an average task.", which)
        if (partial := np.isnan(self.y).any(axis=1) & ~np.isnan(self.y).all(axis=1)).any():
            where = self.sheet.where(int(partial.argmax())) + self.sheet.other_rows(partial)
            _log.warning("Warning: %s has only some of the targets, and counts as a query.", where)

    def tasks(self) -> list[Arrays]:
        """Every row is a query, the labelled ones too."""
        x, _ = self.inputs
        parts = ((rows[self.labelled[rows]], rows) for _, rows in self.sets)
        return [
            Arrays(x[support], self.y[support], x[rows], self.relations[support]) for support, rows in parts
        ]

    def with_results(self, results: Sequence[Prediction]) -> pd.DataFrame:
        order, labelled = np.concatenate([rows for _, rows in self.sets]), self.labelled
        lengths = [len(rows) for _, rows in self.sets]

        def field(name: str) -> np.ndarray:
            values = [getattr(result, name) for result in results]
            if name == "support_energy":
                energies = np.full(len(order), np.nan)
                energies[labelled[order]] = np.concatenate(values)
                return energies
            return np.concatenate(values) & ~unparsed if name == "in_range" else np.repeat(values, lengths)

        parts = (
            np.concatenate([getattr(result, name) for result in results])
            for name in ("mean", "lower", "upper")
        )
        columns, unparsed = self.schema.labels.columns(*parts), self.inputs[1][order]
        if unparsed.any():
            columns = {name: pd.Series(values).mask(unparsed).to_numpy() for name, values in columns.items()}
        columns |= {name: field(name) for name in self.added}
        if results[0].minimum.size:
            minima = np.where(unparsed[:, None], np.nan, np.vstack([result.minimum for result in results]))
            for target, values in zip(self.schema.targets, minima.T, strict=True):
                columns["minimum" + f"_{target.name}" * (minima.shape[1] > 1)] = values
        added = pd.DataFrame(columns, order).rename(columns=self.free_name).sort_index()
        self.tell(results)
        if not isinstance(self.given, pd.DataFrame):
            return pd.concat([self.cells(), added], axis=1)
        # The sheet has no empty rows, and the result keeps them.
        added = added.set_axis(self.sheet.places).reindex(range(len(self.given)))
        return self.given.assign(**{name: column.to_numpy() for name, column in added.items()})

    def some_with(self, rows: list[int], columns: dict[str, list]) -> pd.DataFrame:
        """These rows, as `with_results` would give them, with other new columns."""
        given = self.given
        chosen = (
            given.iloc[self.sheet.places[rows]]
            if isinstance(given, pd.DataFrame)
            else self.cells().iloc[rows]
        )
        return chosen.assign(**{self.free_name(name): values for name, values in columns.items()})

    def cells(self) -> pd.DataFrame:
        frame = self.sheet.cells.to_pandas()
        if len(self.sheet.sources) > 1 and "file" not in frame:
            numbers, files = task_names(self.sheet, "")
            frame.insert(0, "file", np.array(files)[numbers])
        return frame

    def free_name(self, name: str) -> str:
        """No column of the user's is overwritten."""
        free = name
        while free in self.sheet.names:
            free = f"ebml_{free}"
        if free != name:
            _log.warning("Warning: the table has its own column %s, so the result's is %s.", name, free)
        return free

    def tell(self, results: Sequence[Prediction]) -> None:
        """Logs why the least familiar tasks were flagged."""
        flagged = [place for place, result in enumerate(results) if result.is_ood]
        adapted = sum(bool(result.adapted) for result in results)
        _log.info(
            "%s tasks: %s flagged as unlike the training tasks, %s adapted.",
            *(f"{n:,}" for n in (len(results), len(flagged), adapted)),
        )
        for place in sorted(flagged, key=lambda place: -results[place].ood_score)[:MOST_TASKS_TOLD]:
            name, result = self.names[self.sets[place][0]], results[place]
            _log.info("  %r (p = %.3f): %s", name, result.ood_p_value, result.ood_reason)
