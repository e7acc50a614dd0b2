"""A trained model as users hold it."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ebml_jax.data import Schema
from ebml_jax.errors import UserError, require_range
from ebml_jax.inference.answer import ALPHA, LEVEL, Calibrated, Inference
from ebml_jax.inference.calibration import LEVELS, at_most
from ebml_jax.inference.selection import ADAPTATIONS
from ebml_jax.serving.arrays import as_arrays
from ebml_jax.serving.batching import Answer, Answerer, Question, require_share

if TYPE_CHECKING:
    import pandas as pd

    from ebml_jax.data.tables.reading import Rows

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether a model can be trusted on a task, and what was done about it.

    Attributes:
        ood_score: The higher, the stranger the task: the Energy Sum, or SNLL for a learner without
            energies. It does not depend on `adapt`. Compare only scores of equally large support sets.
        ood_p_value: The share of familiar tasks with as many support rows that score at least as high.
        is_ood: Whether that is at most `alpha`.
        prior_share: Of the energy above a familiar task's, the prior's share. Near 1, the task as a whole is
            unusual. Near 0, some of its rows are.
        support_energy: (points,), each support row's data energy above a familiar row's.
        adapted: Whether Eq. 11 was applied.
        adaptation: "none", "with prior" or "without prior".
    """

    ood_score: np.ndarray
    ood_p_value: np.ndarray
    is_ood: np.ndarray
    prior_share: np.ndarray
    support_energy: np.ndarray
    adapted: np.ndarray
    adaptation: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction(Verdict):
    """The answer for one task, in the data's own units. With a task axis, every field has it too.

    Attributes:
        mean: (queries, targets), averaged over the learner's solutions.
        lower: (queries, targets), where the calibrated interval begins.
        upper: (queries, targets), where it ends.
        std: (queries, targets), the learner's own standard deviation, which is not calibrated.
        samples: (solutions, queries, targets), the mean of each solution. A deterministic learner has one.
    """

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    std: np.ndarray
    samples: np.ndarray


def verdict_fields(answer: Answer, points: int, alpha: float, has_prior: bool) -> dict[str, Any]:
    assessment = answer.assessment
    return {
        "ood_score": np.float64(assessment.score),
        "ood_p_value": np.round(np.float64(assessment.p_value), 7),
        "is_ood": at_most(np.float32(assessment.p_value), alpha),
        "prior_share": np.float64(assessment.prior_share),
        "support_energy": np.asarray(assessment.row_energies[:points], float),
        "adapted": np.bool_(answer.adaptation),
        "adaptation": np.str_(ADAPTATIONS[answer.adaptation if has_prior else 2 * bool(answer.adaptation)]),
    }


class Model:
    """Get one from `fit` or `load`."""

    def __init__(self, inference: Inference, model: Calibrated, schema: Schema, task: str | None) -> None:
        self._answer, self._schema, self._task = Answerer(inference, model), schema, task
        self._method = inference.method

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the columns of x, in order."""
        return tuple(column.name for column in self._schema.inputs)

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the columns of y, in order."""
        return tuple(column.name for column in self._schema.targets)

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
    ) -> Prediction:
        """Predicts the queries of a task from its support set, and says how strange the task is.

        Each argument is an array, or a DataFrame with the model's columns in any order.

        Args:
            x_support: (points, inputs), or (tasks, points, inputs).
            y_support: (points, targets), or (tasks, points, targets).
            x_query: (queries, inputs), or (tasks, queries, inputs).
            adapt: Whether to adapt to the support set by Eq. 11: "never", "always", or "auto" where it helps.
            alpha: The share of familiar tasks that may be flagged.
            level: The share of targets that the intervals should cover.
            seed: Decides a stochastic learner's solutions.
        """
        x, y, queries = as_arrays(self._schema, x_support, y_support, x_query)
        single = x.ndim == 2
        x, y, queries = (array[None] if single else array for array in (x, y, queries))
        results = self._predict_each(list(zip(x, y, queries, strict=True)), adapt, alpha, level, seed)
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
    ) -> "pd.DataFrame":
        """The table, row for row, with predictions, intervals and each task's verdict.

        Rows with a target are their task's support set, and rows with an empty one are its queries.

        Args:
            table: A DataFrame, a file or a folder of files.
            task: The column that names each row's task, if not the one from training. With "", each file is
                one task.
            explain: Add the columns `prior_share`, `support_energy` and `adaptation`.
        """
        from ebml_jax.serving.tables import TableOfTasks

        rows = TableOfTasks.read(table, self._schema, self._task if task is None else task, explain)
        return rows.with_results(self._predict_each(rows.tasks(), adapt, alpha, level, seed))

    def export(
        self, path: str | os.PathLike[str], *, adapt: str = "auto", alpha: float = ALPHA, level: float = LEVEL
    ) -> None:
        """Writes a `jax.export` artifact that needs only JAX, and its description to `<path>.json`."""
        from ebml_jax.serving.exporting import export

        _require_level(level)
        export(self._answer.inference, self._answer.model, self._schema, path, adapt, alpha, level)

    def _predict_each(
        self, tasks: Sequence[tuple[np.ndarray, ...]], adapt: str, alpha: float, level: float, seed: int
    ) -> list[Prediction]:
        _require_level(level)
        schema, likelihood = self._schema, self._method.learner.likelihood
        most = self._method.learner.most_support
        if (largest := max(len(x) for x, _, _ in tasks)) > most:
            _log.warning(
                "Warning: a task has %d labelled rows; this learner uses a random %d.", largest, most
            )
        questions, used = [], []
        for x, y, queries in tasks:
            y = schema.encode_targets(y)
            if not likelihood.continuous and ((y < 0) | (y > 1)).any():
                raise UserError("y_support must lie in [0, 1] for this model; divide 8-bit pixels by 255.")
            used.append(np.sort(np.random.default_rng(seed).permutation(len(x))[:most]))
            questions.append(
                Question(schema.encode_inputs(x[used[-1]]), y[used[-1]], schema.encode_inputs(queries))
            )
        answers = self._answer(questions, adapt, alpha, seed)
        widths = np.asarray(
            self._answer.model.calibration.widths_at(np.array([len(rows) for rows in used]), level)
        )

        def prediction(answer: Answer, width: np.ndarray, rows: np.ndarray, task: tuple) -> Prediction:
            samples, std = (
                schema.decode_targets(np.asarray(answer.forecast.samples)),
                answer.forecast.std * schema.target_scale,
            )
            mean, reach = samples.mean(0), answer.widening * width * np.asarray(std)
            lower, upper = likelihood.interval(mean, reach)
            fields = verdict_fields(answer, len(rows), alpha, self._method.ebml is not None)
            energies = np.full(len(task[0]), np.nan)
            energies[rows] = fields.pop("support_energy")
            return Prediction(
                mean=mean,
                lower=lower,
                upper=upper,
                std=np.asarray(std),
                samples=samples,
                support_energy=energies,
                **fields,
            )

        return list(map(prediction, answers, widths, used, tasks))


def _require_level(level: float) -> None:
    require_share("level", level)
    require_range("", 0, LEVELS[-1], level=level)
