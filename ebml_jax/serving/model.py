"""A trained model as users hold it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ebml_jax.data.schema import Schema
from ebml_jax.errors import UserError, require_range, require_share
from ebml_jax.inference.answer import ADAPTATIONS, ALPHA, LEVEL, Answer, Calibrated, Inference
from ebml_jax.inference.calibration import LEVELS, at_most
from ebml_jax.inference.method import has_energy_density
from ebml_jax.serving.arrays import Arrays, as_arrays, as_target_values
from ebml_jax.serving.batching import Answerer, Question
from ebml_jax.serving.explaining import Explainer, Place
from ebml_jax.serving.programs import Programs
from ebml_jax.serving.saving import Origin, Saveable
from ebml_jax.serving.suggesting import Suggester

if TYPE_CHECKING:
    import pandas as pd

    from ebml_jax.data.tables.reading import Rows

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """Whether a model can be trusted on a task, and what was done about it.

    Attributes:
        ood_score: The higher, the less familiar the task. For a table it weighs all the evidence; otherwise
            it is the Energy Sum, or SNLL for a learner without energies. It does not depend on `adapt`.
            Compare only scores of equally large support sets.
        ood_p_value: The share of familiar tasks with as many support rows that score at least as high.
        is_ood: Whether that is at most `alpha`.
        prior_share: Of the energy above a familiar task's, the prior's share. Near 1, the task as a whole is
            unusual. Near 0, some of its rows are.
        support_energy: (points,), each support row's data energy above a familiar row's.
        adapted: Whether the answer is not the learner's plain one.
        adaptation: "none"; Eq. 11 "with prior" or "without prior"; the "task mean" or a "task GP" in the
            learner's place; "without outlier" if one wrong label was left out, and nothing more; or "into
            range" if far-off values were left out or rescaled, and nothing more.
    """

    ood_score: np.ndarray
    ood_p_value: np.ndarray
    is_ood: np.ndarray
    prior_share: np.ndarray
    support_energy: np.ndarray
    adapted: np.ndarray
    adaptation: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction(Result):
    """The answer for one task, in the data's own units. With a task axis, every field has it too.

    Attributes:
        mean: (queries, targets), averaged over the learner's solutions.
        lower: (queries, targets), where the calibrated interval begins.
        upper: (queries, targets), where it ends.
        std: (queries, targets), the learner's own standard deviation, which is not calibrated.
        samples: (solutions, queries, targets), the mean of each solution. A deterministic learner has one.
        in_range: (queries,), False where the inputs lie far outside anything seen in training.
        ood_reason: One sentence on why the task was flagged; empty if it was not.
        minimum: (queries, targets), where the data energy is lowest (Eq. 10); empty unless asked for.
        density: (queries, values), the energy's normalised density at each of `density_at`; likewise.
    """

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    std: np.ndarray
    samples: np.ndarray
    in_range: np.ndarray = dataclasses.field(default_factory=lambda: np.array(True))
    ood_reason: np.ndarray = dataclasses.field(default_factory=lambda: np.array(""))
    minimum: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    density: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))


def result_fields(answer: Answer, points: int, alpha: float) -> dict[str, Any]:
    verdict = answer.verdict
    return {
        "ood_score": np.float64(verdict.score),
        "ood_p_value": np.round(np.float64(verdict.p_value), 7),
        "is_ood": at_most(np.float32(verdict.p_value), alpha),
        "prior_share": np.float64(verdict.prior_share),
        "support_energy": np.asarray(verdict.row_energies[:points], float),
        "adapted": np.bool_(answer.adaptation),
        "adaptation": np.str_(ADAPTATIONS[answer.adaptation]),
    }


class Model(Saveable):
    """Get one from `fit` or `load`."""

    def __init__(
        self,
        build: Callable[[Schema], Inference],
        model: Calibrated,
        schema: Schema,
        task: str | None,
        origin: Origin,
        programs: Programs,
    ) -> None:
        self._schema, self._task = dataclasses.replace(schema, bounded=False), task
        self._origin = origin

        @functools.cache
        def answerer(bounded: bool) -> Answerer:
            """Bounds among the labels take more work, and the same parameters."""
            inference = build(dataclasses.replace(schema, bounded=bounded))
            return Answerer(
                inference, _with_span_for(model, schema, bounded), programs.of(f"bounded={bounded}")
            )

        @functools.cache
        def suggester(bounded: bool) -> Suggester:
            own = answerer(bounded)
            return Suggester(own.inference, own.model, programs.of(f"bounded={bounded}"))

        self._answerer, self._suggester, self._answer = answerer, suggester, answerer(False)
        self._calibration = model.calibration
        self._learner = self._answer.inference.method.learner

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
        from ebml_jax.serving.tables import TableOfTasks

        task = self._task if task is None else task
        rows = TableOfTasks.read(table, self._schema, self._learner.likelihood, task, explain)
        rows.require_free_names()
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
        from ebml_jax.serving.tables import TableOfTasks

        if not isinstance(n, int | np.integer) or n < 1:
            raise UserError(f"n is {n!r}; it must be a whole number of at least 1.")
        require_range("", 0, 2**31 - 1, seed=seed)
        task = self._task if task is None else task
        rows = TableOfTasks.read(table, self._schema, self._learner.likelihood, task, False)
        if not rows.open_to_labels.any():
            raise UserError("Every usable row has a label; add rows to choose from, with the target empty.")
        schema, questions = self._encoded(rows.tasks())
        chosen = []
        for (_, members), question in zip(rows.sets, questions, strict=True):
            unlabelled = rows.open_to_labels[members]
            offered = question._replace(queries=question.queries[unlabelled])
            choices = enumerate(self._suggester(schema.bounded)(offered, n, seed), 1)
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
        from ebml_jax.serving.exporting import export

        _require_level(level)
        export(self._answer.inference, self._answer.model, self._schema, path, adapt, alpha, level)

    def _predict_each(
        self,
        tasks: Sequence[Arrays],
        place: Place,
        adapt: str,
        alpha: float,
        level: float,
        seed: int,
    ) -> list[Prediction]:
        _require_level(level)
        most = self._learner.traits.most_support
        if (largest := max(len(task.x) for task in tasks)) > most:
            _log.warning(
                "Warning: a task has %d labelled rows; this learner predicts from a random %d.", largest, most
            )
        schema, questions = self._encoded(tasks)
        replies = self._answerer(schema.bounded)(questions, adapt, alpha, seed, level)
        explainer = Explainer(self._answer.inference.statistics, self._calibration, tasks, place)
        explainer.warn_of_far_values(replies)
        results = []
        for number, (answer, forecast) in enumerate(replies):
            fields = forecast.decoded(schema) | result_fields(answer, len(tasks[number].x), alpha)
            fields["ood_reason"] = np.str_(
                explainer.reason(number, answer.verdict) if fields["is_ood"] else ""
            )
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
        schema, questions = self._encoded(tasks)
        answerer = self._answerer(schema.bounded)
        if not has_energy_density(answerer.inference.method):
            needs = "a learner with the prefix ebml_, and labels that are plain numbers"
            raise UserError(f"The energy's minimum and its density need {needs}.")
        asked = schema.encode_targets(as_target_values(schema, () if values is None else values))
        return [
            dataclasses.replace(
                result,
                minimum=schema.decode_targets(found.minimum),
                density=found.density / schema.target_scale.prod(),
            )
            for result, found in zip(results, answerer.by_energy(questions, adapt, seed, asked), strict=True)
        ]

    def _encoded(self, tasks: Sequence[Arrays]) -> tuple[Schema, list[Question]]:
        schema = dataclasses.replace(self._schema, bounded=any(task.relations.any() for task in tasks))
        questions = [
            Question(
                schema.encode_inputs(x, relations), schema.encode_targets(y), schema.encode_inputs(queries)
            )
            for x, y, queries, relations in tasks
        ]
        for question in questions:
            self._learner.likelihood.require_targets(question.y)
        return schema, questions


def _with_span_for(model: Calibrated, trained_on: Schema, bounded: bool) -> Calibrated:
    """The span has a column for each feature, and only rows with bounds have features that say so."""
    span, layout = np.asarray(model.calibration.span), trained_on.layout
    if span.ndim == 1:
        return model
    first = len(layout.columns) + len(layout.levels)
    relations = np.tile([[-1], [1]], bounded * len(trained_on.targets))
    span = np.hstack([span[:, :first], relations, span[:, first + layout.relations :]], dtype=np.float32)
    return model._replace(calibration=model.calibration._replace(span=span))


def _require_level(level: float) -> None:
    require_share("level", level)
    require_range("", 0, LEVELS[-1], level=level)
