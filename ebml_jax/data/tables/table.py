"""Your own table: the rows that share a value in the task column are one task."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from ebml_jax.data.base import Data, Sizes, Splits, names_in
from ebml_jax.data.rows import RowTasks, Sets, deal
from ebml_jax.data.schema import Categorical
from ebml_jax.data.tables.references import table_references
from ebml_jax.errors import UserError, require_range
from ebml_jax.settings import NonNegative, Range

if TYPE_CHECKING:  # These import pandas and Arrow, which other data can do without.
    from ebml_jax.data.tables.labelled_rows import LabelledRows
    from ebml_jax.data.tables.reading import Rows
    from ebml_jax.data.tables.sheet import Sheet

FEWEST_TASKS = 8
CALIBRATION_TASKS_WANTED = 20
"""Just enough for a p-value below 0.05."""
MOST_SHOTS = 1_024
DEFAULT_MOST_SHOTS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table(Data):
    """Whole tasks are held out for validation, calibration and testing.

    Attributes:
        path: A CSV, TSV or Parquet file, or a folder of them.
        task: The column that names each row's task; empty if each file is one task.
        target: The columns to predict, between commas.
        inputs: The columns to predict from; empty for all the others.
        ignore: Columns to leave out of those.
        categorical: Columns that hold categories, although they look like numbers or dates.
        smiles: The column of molecules; by default, an input with "smiles" in its name.
        ood_tasks: Tasks to keep out of training, and to report as out of distribution.
        min_rows: Tasks with fewer labelled rows are left out.
        shots: Support rows of a test task, if it has enough.
        min_shots: The fewest support rows in training.
        max_shots: The most in training and calibration; 0 for 64, or fewer if the tasks are small.
        queries: Query rows of a training task.
        test_queries: Query rows of a held-out task.
        split_seed: Decides which tasks are held out; `seed` does not.
        validation_share: The share of the tasks that decides when training stops.
        calibration_share: The share for alarms and intervals. It rises to as much as 0.3 to reach 20 tasks.
        test_share: The share for the report.
        input_jitter: The scale of a random shift of each training task's standardised inputs.
        target_jitter: The scale of a random shift and stretch of its standardised targets.
    """

    path: str = ""
    task: str = ""
    target: str = ""
    inputs: str = ""
    ignore: str = ""
    categorical: str = ""
    smiles: str = ""
    ood_tasks: str = ""
    min_rows: Annotated[int, Range(2)] = 2
    shots: Annotated[int, Range(1, MOST_SHOTS)] = 10
    min_shots: int = 1
    max_shots: int = 0
    queries: Annotated[int, Range(1, MOST_SHOTS)] = 24
    test_queries: Annotated[int, Range(1, MOST_SHOTS)] = 64
    split_seed: int = 0
    validation_share: Annotated[float, Range(0, 0.3)] = 0.1
    calibration_share: Annotated[float, Range(0, 0.3)] = 0.15
    test_share: Annotated[float, Range(0, 0.3)] = 0.15
    input_jitter: NonNegative = 0.0
    target_jitter: NonNegative = 0.0

    likelihoods = ("gaussian",)

    def __post_init__(self) -> None:
        require_range("data", 1, self.shots, min_shots=self.min_shots)
        require_range("data", self.shots if self.max_shots else 0, MOST_SHOTS, max_shots=self.max_shots)

    def load(self) -> Splits:
        if not self.path:
            raise UserError("Name the table and its columns with --config.data.path, .task and .target.")
        return self.split(self.path)

    def split(self, table: "Rows") -> Splits:
        from ebml_jax.data.tables.labelled_rows import task_names
        from ebml_jax.data.tables.reading import read_table

        if not (targets := names_in(self.target)):
            raise UserError("Name the column to predict, with --config.data.target=COLUMN.")
        sheet = read_table(table, [*filter(None, [self.task]), *targets])
        if not self.task and len(sheet.sources) == 1:
            ways = "with --config.data.task=COLUMN, or give a folder with one file for each task"
            raise UserError(f"Name the column that says which task a row belongs to, {ways}.")
        rows = self.labelled_rows(sheet)
        tasks, names = task_names(sheet, self.task)
        sets = rows.sets(tasks, self.min_rows, names)
        return self.assemble(rows, self.hold_out(sets, names), tuple(names))

    def labelled_rows(self, sheet: "Sheet") -> "LabelledRows":
        """Gives each column its role."""
        from ebml_jax.data.tables.columns import kind_of
        from ebml_jax.data.tables.labelled_rows import LabelledRows
        from ebml_jax.data.tables.sheet import UNNAMED

        def found(names: list[str]) -> list[str]:
            return list(dict.fromkeys(sheet.find(name) for name in names if name))

        targets, task = found(names_in(self.target)), found([self.task])
        chosen = found([*names_in(self.inputs), self.smiles])
        roles = [*task, *targets, *chosen]
        if twice := [name for name in roles if roles.count(name) > 1]:
            raise UserError(f"{twice[0]} is named as more than one of the task, a target and an input.")
        unused = {*task, *targets, *found(names_in(self.ignore))}
        offered = chosen if names_in(self.inputs) else sheet.names
        inputs = [name for name in offered if name not in unused and not name.startswith(UNNAMED)]
        hinted = [name for name in inputs if "smiles" in name.casefold()]
        molecules = (name for name in hinted if kind_of(sheet, name) is Categorical)
        smiles = sheet.find(self.smiles) if self.smiles else next(molecules, "")
        return LabelledRows(sheet, targets, inputs, smiles, names_in(self.categorical))

    def hold_out(self, sets: Sets, names: list[str]) -> dict[str, Sets]:
        # A split by the names alone does not depend on the order of rows, or on their letter case.
        keys = {number: names[number].casefold() for number, _ in sets}
        apart = {name.casefold() for name in names_in(self.ood_tasks)}
        if unknown := apart - set(keys.values()):
            raise UserError(f"data.ood_tasks names {min(unknown)!r}, and the table has no such task.")
        familiar = set(keys.values()) - apart
        if len(familiar) < FEWEST_TASKS:
            problem = f"The table has {len(familiar)} tasks with at least {self.min_rows} labelled rows"
            cure = f"check that {self.task or 'a file'} is the task"
            raise UserError(f"{problem}, and {FEWEST_TASKS} are needed; {cure}.")
        calibration = max(self.calibration_share, min(CALIBRATION_TASKS_WANTED / len(familiar), 0.3))
        dealt = deal(familiar, (self.test_share, calibration, self.validation_share), self.split_seed)
        parts = dict(zip(("test", "calibration", "validation", "train"), dealt, strict=True))
        large = {keys[number] for number, rows in sets if len(rows) > self.shots}
        traded = _trade(parts["calibration"], parts["train"], large)
        parts["calibration"] ^= traded
        parts["train"] ^= traded
        if apart:
            parts |= {"ood": apart}
        return {split: [item for item in sets if keys[item[0]] in part] for split, part in parts.items()}

    def assemble(self, rows: "LabelledRows", sets: Mapping[str, Sets], names: tuple[str, ...]) -> Splits:
        """Encodes the rows by the training tasks alone, and makes a source of each split."""
        schema, x, y = rows.encode(sets["train"])
        lengths = [len(members) for _, members in sets["train"]]
        usual = min(DEFAULT_MOST_SHOTS, math.ceil(np.quantile(lengths, 0.75)) - 1)
        most = self.max_shots or max(self.shots, usual)
        varied = Sizes(most, self.min_shots, self.queries, log_uniform=True, spare=1 / 3)
        tested = Sizes(self.shots, self.shots, self.test_queries, spare=1 / 4)
        sizes = {
            "train": varied,
            "validation": dataclasses.replace(varied, queries=self.test_queries),
            "calibration": Sizes(most, most, self.queries),
        }
        sources: dict[str, Any] = {}  # The splits are named as the fields of `Splits`.
        for split, part in sets.items():
            groups, members = zip(*part, strict=True)
            tasks = RowTasks.gather(x, y, members, groups, sizes.get(split, tested))
            sources[split] = tasks.replace(family=int(split.startswith("ood")), bits=schema.bits)
        references = table_references(sources["train"], sources["validation"].replace(sizes=tested))
        train = sources.pop("train").replace(input_jitter=self.input_jitter, target_jitter=self.target_jitter)
        counts = ", ".join(f"{len(part):,} {split.replace('_', ' ')}" for split, part in sorted(sets.items()))
        splits = Splits(train, **sources, schema=schema, group_names=names, references=references)
        families = ("familiar", "held apart") if "ood" in sets else ("task",)
        notes = (*rows.notes, f"Tasks: {counts}.")
        return dataclasses.replace(splits, families=families, notes=notes, warnings=tuple(rows.warnings))


def _trade(calibration: set[str], train: set[str], large: set[str]) -> set[str]:
    """Tasks that should change sides, because a support size is calibrated only if enough tasks fill it.

    None do unless training can spare all that are lacking, and keep half of its large tasks.
    """
    small = sorted(calibration - large)[: max(CALIBRATION_TASKS_WANTED - len(calibration & large), 0)]
    spare = sorted(train & large)[1::2]
    return {*small, *spare[: len(small)]} if len(small) <= len(spare) else set()
