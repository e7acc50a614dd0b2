"""A table to predict: its rows as tasks, and the results as new columns."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ebml_jax.data.rows import Sets
from ebml_jax.data.schema import Schema
from ebml_jax.data.tables.columns import read_inputs, read_targets
from ebml_jax.data.tables.labelled_rows import rows_by_task, task_names
from ebml_jax.data.tables.reading import PARQUET, Rows, read_parquet, read_table
from ebml_jax.data.tables.sheet import Sheet
from ebml_jax.distributions import Likelihood
from ebml_jax.errors import UserError

if TYPE_CHECKING:
    from ebml_jax.serving.model import Prediction

PER_TASK = ("ood_score", "ood_p_value", "is_ood", "adapted")
EXPLAINING = ("prior_share", "support_energy", "adaptation")
MOST_TASKS_TOLD = 10
MOST_ROWS_TOLD = 3

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TableOfTasks:
    given: Rows
    sheet: Sheet
    schema: Schema
    per_target: dict[str, tuple[str, int]]
    per_task: tuple[str, ...]
    sets: Sets
    names: list[str]
    y: np.ndarray

    @staticmethod
    def read(
        table: Rows, schema: Schema, likelihood: Likelihood, task: str | None, explain: bool
    ) -> "TableOfTasks":
        """Without `task`, a column called task counts, or else each file is one."""
        columns = [column.name for column in (*schema.targets, *schema.inputs)]
        sheet = read_table(table, [task, *columns] if task else columns)
        if not isinstance(table, pd.DataFrame) and (path := Path(table).expanduser()).is_file():
            # The sheet is text, and the result should keep the types of a Parquet file's columns.
            table = read_parquet(path) if path.suffix.lower() in PARQUET else table
        task = task or next((name for name in sheet.names if name.casefold() == "task"), "")
        if not task and len(sheet.sources) == 1:
            _log.warning(
                "Warning: all %d rows count as one task. If they are several, name their column with --task.",
                len(sheet),
            )
        numbers, names = task_names(sheet, task)
        y = read_targets(sheet, [column.name for column in schema.targets])
        per_target = likelihood.columns([column.name for column in schema.targets])
        per_task, sets = (
            PER_TASK + (EXPLAINING if explain else ()),
            rows_by_task(numbers, np.arange(len(sheet))),
        )
        rows = TableOfTasks(table, sheet, schema, per_target, per_task, sets, names, y)
        if taken := [name for name in (*per_target, *per_task) if name in sheet.names]:
            raise UserError(
                f"The table already has a column {taken[0]!r}, which the results need; rename or remove it."
            )
        rows.require_support()
        return rows

    @functools.cached_property
    def labelled(self) -> np.ndarray:
        return ~np.isnan(self.y).any(axis=1)

    def place(self, task: int, support_row: int) -> str:
        _, rows = self.sets[task]
        return self.sheet.where(rows[self.labelled[rows]][support_row])

    def require_support(self) -> None:
        labelled, targets = self.labelled, " and ".join(column.name for column in self.schema.targets)
        if bare := [(number, rows) for number, rows in self.sets if not labelled[rows].any()]:
            (number, rows), more = bare[0], f" (nor have {len(bare) - 1:,} more tasks)" if bare[1:] else ""
            raise UserError(
                f"{self.sheet.where(rows[0])}: the task {self.names[number]!r} has no labelled row{more}; "
                f"fill in {targets} for at least one of its rows."
            )
        if (partial := ~labelled & ~np.isnan(self.y).all(axis=1)).any():
            where = self.sheet.where(int(partial.argmax())) + self.sheet.other_rows(partial)
            _log.warning("Warning: %s has only some of the targets, and counts as a query.", where)

    def tasks(self) -> list[tuple[np.ndarray, ...]]:
        """Every row is a query, the labelled ones too."""
        x, labelled = read_inputs(self.sheet, self.schema.inputs), self.labelled
        return [(x[rows[labelled[rows]]], self.y[rows[labelled[rows]]], x[rows]) for _, rows in self.sets]

    def with_results(self, results: Sequence["Prediction"]) -> pd.DataFrame:
        order, labelled = np.concatenate([rows for _, rows in self.sets]), self.labelled
        lengths = [len(rows) for _, rows in self.sets]

        def field(name: str) -> np.ndarray:
            values = [getattr(result, name) for result in results]
            if name == "support_energy":
                energies = np.full(len(order), np.nan)
                energies[labelled[order]] = np.concatenate(values)
                return energies
            return np.repeat(values, lengths)

        columns = {
            name: np.concatenate([getattr(result, shown)[:, target] for result in results])
            for name, (shown, target) in self.per_target.items()
        }
        added = pd.DataFrame(columns | {name: field(name) for name in self.per_task}, order).sort_index()
        self.tell(results)
        if not isinstance(self.given, pd.DataFrame):
            frame = self.sheet.cells.to_pandas()
            if len(self.sheet.sources) > 1 and "file" not in frame:
                numbers, files = task_names(self.sheet, "")
                frame.insert(0, "file", np.array(files)[numbers])
            return pd.concat([frame, added], axis=1)
        # The sheet has no empty rows, and the result keeps them.
        added = added.set_axis(self.sheet.places).reindex(range(len(self.given)))
        return self.given.assign(**{name: column.to_numpy() for name, column in added.items()})

    def tell(self, results: Sequence["Prediction"]) -> None:
        """Logs why the least familiar tasks were flagged."""
        flagged = [place for place, result in enumerate(results) if result.is_ood]
        adapted = sum(bool(result.adapted) for result in results)
        _log.info(
            "%s tasks: %s flagged as unlike the training tasks, %s adapted.",
            *(f"{n:,}" for n in (len(results), len(flagged), adapted)),
        )
        labelled = self.labelled
        for place in sorted(flagged, key=lambda place: results[place].ood_p_value)[:MOST_TASKS_TOLD]:
            (number, rows), result = self.sets[place], results[place]
            top = [
                row
                for row in np.argsort(-result.support_energy)[:MOST_ROWS_TOLD]
                if result.support_energy[row] > 0
            ]
            unit, places = self.sheet.sources[0][1], self.sheet.places[rows[labelled[rows]][top]]
            _log.info(
                "  %r (p = %.3f): %.0f%% of the excess is in the task as a whole, the rest in its rows%s.",
                *(self.names[number], result.ood_p_value, 100 * result.prior_share),
                f", most in {unit} {', '.join(map(str, places))}" if top else "",
            )
