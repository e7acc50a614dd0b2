"""A fitted model as users hold it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ebml_jax.columns.schema import Schema
from ebml_jax.errors import UserError
from ebml_jax.inference.replies import ALPHA, LEVEL, EnergyForecast, Question, Reply
from ebml_jax.numerics.arrays import Array
from ebml_jax.serving.results import Prediction, require_options, result_fields, warn_of_few_tasks
from ebml_jax.serving.saving import Origin, Saveable
from ebml_jax.tables.answer import TableAnswer
from ebml_jax.tables.arguments import Arrays, as_arrays, as_target_values
from ebml_jax.tables.explaining import Explainer, Place
from ebml_jax.tables.suggesting import Suggester

if TYPE_CHECKING:
    import pandas as pd

    from ebml_jax.tables.reading.sources import Rows

_log = logging.getLogger(__name__)


class Answerer(Protocol):
    def __call__(self, questions: Sequence[Question], adapt: str, level: float) -> list[Reply]: ...

    def by_energy(
        self, questions: Sequence[Question], adapt: str, values: np.ndarray
    ) -> list[EnergyForecast]: ...

    def traced(self, task: Question, mask: Array, adapt: str, level: float) -> Reply: ...


class Engine(NamedTuple):
    """All that computes for a model."""

    answerer: Answerer
    answer: TableAnswer
    """It gives the reasons and the suggestions, also where another answerer predicts."""
    has_density: bool
    most_support: float = np.inf
    """It predicts from at most so many of a task's labelled rows."""
    require_targets: Callable[[np.ndarray], None] = lambda y: None


class Model(Saveable):
    """Get one from `fit` or `load`."""

    def __init__(
        self, engine: Callable[[Schema, int], Engine], schema: Schema, task: str | None, origin: Origin
    ) -> None:
        """`engine` takes a schema that says whether labels may be bounds, and a seed."""
        self._schema, self._task, self._origin = dataclasses.replace(schema, bounded=False), task, origin
        self._bounded_schema = dataclasses.replace(schema, bounded=True)
        self._engine = functools.lru_cache(8)(
            lambda bounded, seed: engine(self._bounded_schema if bounded else self._schema, seed)
        )

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the columns of x, in order."""
        return tuple(column.name for column in self._schema.inputs)

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the columns of y, in order."""
        return tuple(column.name for column in self._schema.targets)

    @property
    def classes(self) -> tuple[str, ...]:
        """Of a class target, in the order of the probabilities that are its `mean`; otherwise empty."""
        return getattr(self._schema.targets[0], "levels", ())

    def predict(
        self,
        x_support: Any,
        y_support: Any,
        x_query: Any,
        *,
        adapt: str = "auto",
        alpha: float = ALPHA,
        level: float = LEVEL,
        seed: int = 0,
        minimum: bool = False,
        density_at: Any = None,
    ) -> Prediction:
        """Predicts the queries of a task from its support set, and says whether the task is familiar.

        Each argument is an array, or a DataFrame with the model's columns in any order.

        Args:
            x_support: (points, inputs), or (tasks, points, inputs).
            y_support: (points, targets), or (tasks, points, targets). A label may be a bound, such as ">5".
            x_query: (queries, inputs), or (tasks, queries, inputs).
            adapt: Whether to adapt to the support set by Eq. 11: "never", "always", or "auto" where it helps.
            alpha: The share of familiar tasks that may be flagged.
            level: The share of targets that the intervals should cover.
            seed: Decides a stochastic learner's solutions.
            minimum: Also give the target of lowest energy. Where there are two modes it is one of them,
                and the mean lies between.
            density_at: (values,) or (values, targets), at which to give the energy's density for each query.
        """
        arrays = as_arrays(self._schema, x_support, y_support, x_query)
        single = arrays.x.ndim == 2
        tasks = [arrays] if single else list(map(Arrays._make, zip(*arrays, strict=True)))

        def place(task: int, is_query: bool, row: int) -> str:
            return f"{'query' if is_query else 'support'} row {row}" + ("" if single else f" of task {task}")

        results = self._predict_each(tasks, place, adapt, alpha, level, seed)
        if minimum or density_at is not None:
            results = self._with_energy(results, tasks, adapt, seed, density_at)
        if single:
            return results[0]
        return Prediction(
            **{name: np.stack([vars(each)[name] for each in results]) for name in vars(results[0])}
        )

    def predict_table(
        self,
        table: "Rows",
        *,
        task: str | None = None,
        adapt: str = "auto",
        alpha: float = ALPHA,
        level: float = LEVEL,
        explain: bool = False,
        seed: int = 0,
        minimum: bool = False,
    ) -> "pd.DataFrame":
        """The table, row for row, with predictions, intervals and each task's verdict.

        Rows with a target are their task's support set, and rows with an empty one are its queries. A task
        with no labelled row gets the prediction for an average task.

        Args:
            table: A DataFrame, a file or a folder of files.
            task: The column that names each row's task, if not the one from training. With "", each file is
                one task.
            explain: Add the columns `prior_share`, `support_energy`, `adaptation` and `ood_reason`.
            minimum: Add the column `minimum`, as `predict` gives it.
        """
        from ebml_jax.tables.requests import TableOfTasks

        task = self._task if task is None else task
        rows = TableOfTasks.read(table, self._schema, task, explain)
        tasks = rows.tasks()
        results = self._predict_each(tasks, rows.place, adapt, alpha, level, seed)
        return rows.with_results(self._with_energy(results, tasks, adapt, seed) if minimum else results)

    def suggest(self, table: "Rows", n: int = 3, *, task: str | None = None, seed: int = 0) -> "pd.DataFrame":
        """The `n` unlabelled rows of each task that are most worth labelling, or all if it has fewer.

        They keep their columns and index, and gain two columns. `rank` counts from 1 in each task. `gain` is
        the share of the squared error over the task's unlabelled rows that the label should remove, once
        those of a lower rank are known.

        Args:
            table: As for `predict_table`.
            task: The same.
            seed: Decides which rows of a large task are considered.
        """
        from ebml_jax.tables.requests import TableOfTasks

        if not isinstance(n, int | np.integer) or n < 1:
            raise UserError(f"n is {n!r}; it must be a whole number of at least 1.")
        require_options(seed=seed)
        task = self._task if task is None else task
        rows = TableOfTasks.read(table, self._schema, task, False)
        if not rows.open_to_labels.any():
            raise UserError("Every usable row has a label; add rows to choose from, with the target empty.")
        engine, questions = self._encoded(rows.tasks(), seed)
        chosen = []
        for (_, members), question in zip(rows.sets, questions, strict=True):
            unlabelled = rows.open_to_labels[members]
            offered = question._replace(queries=question.queries[unlabelled])
            choices = enumerate(Suggester(engine.answer)(offered, n, seed), 1)
            chosen += [(members[unlabelled][place], rank, gain) for rank, (place, gain) in choices]
        places, ranks, gains = map(list, zip(*chosen, strict=True))
        return rows.some_with(places, {"rank": ranks, "gain": gains})

    def importance(self) -> "pd.DataFrame":
        """One row for each input, with the one that matters most first.

        `importance` is the rise in the error on held-out tasks when the input's values are taken from another
        task, as a share of that error. `importance_ci95` is half the width of its 95% interval.
        """
        import pandas as pd

        return pd.DataFrame(self._origin.importance())

    def export(
        self, path: str | os.PathLike[str], *, adapt: str = "auto", alpha: float = ALPHA, level: float = LEVEL
    ) -> None:
        """Writes a `jax.export` artifact that needs only JAX, and its description to `<path>.json`."""
        from ebml_jax.tables.exporting import export

        require_options(adapt, alpha, level)
        engine = self._engine(False, 0)
        export(engine.answerer.traced, engine.answer, path, adapt, alpha, level)

    def _predict_each(
        self,
        tasks: Sequence[Arrays],
        place: Place,
        adapt: str,
        alpha: float,
        level: float,
        seed: int,
    ) -> list[Prediction]:
        require_options(adapt, alpha, level, seed)
        engine, questions = self._encoded(tasks, seed)
        if (largest := max(len(task.x) for task in tasks)) > engine.most_support:
            message = "Warning: a task has %d labelled rows; this learner predicts from a random %d."
            _log.warning(message, largest, engine.most_support)
        replies, judge = engine.answerer(questions, adapt, level), engine.answer.judge
        warn_of_few_tasks(replies, alpha)
        explainer = Explainer(judge.statistics, judge.calibration, tasks, place)
        explainer.warn_of_far_values(replies)
        results = []
        for number, reply in enumerate(replies):
            fields = reply.forecast.decoded(self._schema) | result_fields(reply, len(tasks[number].x), alpha)
            fields["ood_reason"] = np.str_(explainer.reason(number, reply) if fields["is_ood"] else "")
            results.append(Prediction(**fields))
        return results

    def _with_energy(
        self,
        results: Sequence[Prediction],
        tasks: Sequence[Arrays],
        adapt: str,
        seed: int,
        values: Any = None,
    ) -> list[Prediction]:
        schema, (engine, questions) = self._schema, self._encoded(tasks, seed)
        if not engine.has_density:
            needs = "labels that are plain numbers, and the default model or a learner with the prefix ebml_"
            raise UserError(f"The energy's minimum and its density need {needs}.")
        asked = schema.encode_targets(as_target_values(schema, () if values is None else values))
        return [
            dataclasses.replace(
                result,
                minimum=schema.decode_targets(found.minimum),
                density=found.density / schema.target_scale.prod(),
            )
            for result, found in zip(results, engine.answerer.by_energy(questions, adapt, asked), strict=True)
        ]

    def _encoded(self, tasks: Sequence[Arrays], seed: int) -> tuple[Engine, list[Question]]:
        engine = self._engine(any(task.relations.any() for task in tasks), seed)
        schema = engine.answer.schema
        questions = [
            Question(
                schema.encode_inputs(x, relations), schema.encode_targets(y), schema.encode_inputs(queries)
            )
            for x, y, queries, relations in tasks
        ]
        for question in questions:
            engine.require_targets(question.y)
        return engine, questions
