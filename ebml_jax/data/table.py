"""A table as data for the trainer."""

import dataclasses
import functools
from typing import Annotated, Any

import numpy as np

from ebml_jax.data.base import Data, Guess, Reference, Sizes, Splits
from ebml_jax.data.rows import RowTasks
from ebml_jax.errors import require_range
from ebml_jax.files import fingerprint
from ebml_jax.settings import NonNegative, Range
from ebml_jax.tables.reading.recipe import MOST_SHOTS, TableRecipe
from ebml_jax.tables.rows import Episodes, RowSets, SplitTable
from ebml_jax.task import Points, Task

HEAVIEST = 1_000
"""In a draw by rows, one huge task must not crowd out all others."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table(TableRecipe, Data):
    """With the keys that only a trained learner reads.

    Attributes:
        min_shots: The fewest support rows in training; may be 0.
        queries: Query rows of a training task.
        molecules_by_rows: With molecules, draw a training task in proportion to its rows, so that the
            molecules of large tasks are seen as often as the others.
        input_jitter: The scale of a random shift of each training task's standardised inputs.
        target_jitter: The scale of a random shift and stretch of its standardised targets.
    """

    min_shots: int = 1
    queries: Annotated[int, Range(1, MOST_SHOTS)] = 24
    molecules_by_rows: bool = False
    input_jitter: NonNegative = 0.0
    target_jitter: NonNegative = 0.0

    likelihoods = ("gaussian",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("data", 0, self.shots, min_shots=self.min_shots)

    def load(self) -> Splits:
        return self.splits(self.read())

    def sizes(self, table: SplitTable) -> dict[str, Sizes]:
        """Of the tasks of each split."""
        most, queries, test_queries = table.most_shots, self.queries, self.test_queries
        if table.folds is not None:  # Queries that no task could fill would only be padding.
            longest = int(table.parts["train"].lengths.max())
            queries, test_queries = min(queries, longest), min(test_queries, longest)
        return {
            "train": Sizes(most, self.min_shots, queries, log_uniform=True, spare=1 / 3),
            "validation": Sizes(most, max(self.min_shots, 1), test_queries, log_uniform=True, spare=1 / 3),
            "calibration": Sizes(most, most, queries),
            "test": Sizes(self.shots, self.shots, test_queries, spare=1 / 4),
        }

    def splits(self, table: SplitTable, member: int = 0) -> Splits:
        """With cross-fitting, those of one member, whose held-out tasks are its own fold."""
        schema, layout, sizes = table.schema, table.schema.layout, self.sizes(table)
        sources: dict[str, Any] = {}  # The splits are named as the fields of `Splits`.
        for split, rows in table.parts.items():
            is_ood = split.startswith("ood")
            source = RowTasks(*rows[:5], sizes.get(split, sizes["test"]), int(is_ood), schema.bits)
            sources[split] = source.replace(codes=len(layout.levels) + layout.relations, ordered=rows.ordered)
        train, by_rows = sources["train"], bool(schema.bits and self.molecules_by_rows)
        weights = np.minimum(train.lengths, HEAVIEST) if by_rows else np.ones_like(train.lengths)
        train = train.weighted(weights) if by_rows else train
        identity = ""
        if table.folds is not None:
            identity = fingerprint([*table.identity(), *([train.bounds] if by_rows else [])])
            trains = table.trains()[member]
            train = train.weighted(weights * trains)
            sources |= {
                split: sources[split].weighted(~trains) for split in ("validation", "calibration", "test")
            }
        target_jitter = self.target_jitter if schema.labels.continuous else 0.0
        return Splits(
            **sources | {"train": train.replace(input_jitter=self.input_jitter, target_jitter=target_jitter)},
            schema=schema,
            group_names=table.names,
            references=self.references(table),
            families=("familiar", "held apart") if "ood" in sources else ("task",),
            notes=table.notes,
            warnings=table.warnings,
            identity=identity,
            size=(int(table.trains()[member].sum()), len(train.x)),
        )

    def references(self, table: SplitTable) -> dict[str, Reference]:
        from ebml_jax.tables.yardsticks import Yardsticks

        def packed(points: Points) -> RowSets:
            x, others = np.asarray(points.x), points.x.shape[-1] - table.schema.bits
            bytes_ = np.packbits(x[..., others:] > 0, axis=-1)
            return RowSets(
                np.concatenate([x[..., :others], bytes_], -1), np.asarray(points.y), np.asarray(points.mask)
            )

        def guess(field: str, model: Any, tasks: Task) -> Guess:
            return Guess(
                **{
                    field: model(
                        Episodes(packed(tasks.support), packed(tasks.query), np.asarray(tasks.group))
                    )
                }
            )

        yardsticks = Yardsticks.of(table, self)
        return {
            name: functools.partial(guess, field, model)
            for field, models in (("mean", yardsticks.predictors), ("score", yardsticks.detectors))
            for name, model in models.items()
        }
