"""What computes for a model, and how tasks in the data's own units are put to it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ebml_jax.columns.schema import Schema
from ebml_jax.errors import UserError
from ebml_jax.inference.replies import LEVEL, EnergyForecast, Question, Reply
from ebml_jax.numerics.arrays import Array, taken
from ebml_jax.numerics.threads import one_blas_thread
from ebml_jax.serving.results import Prediction, require_options, result_fields, warn_of_few_tasks
from ebml_jax.tables.answer import Solved, TableAnswer
from ebml_jax.tables.answerer import TableAnswerer, kin_of
from ebml_jax.tables.arguments import Arrays, as_target_values
from ebml_jax.tables.explaining import Explainer, Place
from ebml_jax.tables.process.model import Process
from ebml_jax.tables.quantiles import labels_at, quantiles_of

MOST_DRAWN = 200_000_000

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

    @property
    def process(self) -> Process | None:
        """The default model, unless a trained learner is in its place."""
        predictor = self.answer.judge.predictor
        return predictor if isinstance(predictor, Process) else None

    def question(self, task: Arrays) -> Question:
        schema, (x, y, relations, weights) = self.answer.schema, task.support
        queries = schema.encode_inputs(task.queries, weights=task.query_weights)
        question = Question(schema.encode_inputs(x, relations, weights), schema.encode_targets(y), queries)
        self.require_targets(question.y)
        return question


class Engines:
    """A model's engines. There is one for labels that may be bounds, and one for each seed."""

    def __init__(self, make: Callable[[Schema, int], Engine], schema: Schema) -> None:
        self.schema = dataclasses.replace(schema, bounded=False)
        schemas = {False: self.schema, True: dataclasses.replace(schema, bounded=True)}
        self.get = functools.lru_cache(8)(lambda bounded, seed: make(schemas[bounded], seed))

    def ask(self, tasks: Sequence[Arrays], adapt: str = "auto", seed: int = 0) -> "Asked":
        require_options(adapt, seed=seed)
        engine = self.get(any(task.support.relations.any() for task in tasks), seed)
        return Asked(engine, tasks, list(map(engine.question, tasks)), adapt)


@dataclasses.dataclass(frozen=True)
class Asked:
    """Some tasks, as they were given and as the engine reads them."""

    engine: Engine
    tasks: Sequence[Arrays]
    questions: Sequence[Question]
    adapt: str

    @property
    def schema(self) -> Schema:
        return self.engine.answer.schema

    def replies(self, level: float = LEVEL) -> list[Reply]:
        require_options(level=level)
        if (largest := max(len(question.x) for question in self.questions)) > self.engine.most_support:
            message = "Warning: a task has %d labelled rows; this learner predicts from a random %d."
            _log.warning(message, largest, self.engine.most_support)
        with one_blas_thread():
            return self.engine.answerer(self.questions, self.adapt, level)

    def predictions(self, replies: Sequence[Reply], place: Place, alpha: float) -> list[Prediction]:
        """They warn of what is unusual."""
        judge = self.engine.answer.judge
        warn_of_few_tasks(replies, alpha)
        explainer = Explainer(judge.statistics, judge.calibration, self.tasks, place)
        explainer.warn_of_far_values(replies)
        results = []
        for number, (reply, question) in enumerate(zip(replies, self.questions, strict=True)):
            fields = reply.forecast.decoded(self.schema) | result_fields(reply, len(question.x), alpha)
            fields["ood_reason"] = np.str_(explainer.reason(number, reply) if fields["is_ood"] else "")
            results.append(Prediction(**fields))
        return results

    def solved(self, replies: Sequence[Reply]) -> list[Solved]:
        if replies[0].solved is None:  # A method's own answerer keeps no beliefs.
            replies = TableAnswerer(self.engine.answer)(self.questions, self.adapt, LEVEL)
        return [reply.solved for reply in replies]

    def intervals(self, replies: Sequence[Reply], level: float) -> list[dict[str, Any]]:
        """Each task's forecast at another level."""
        self._refuse_classes("intervals")
        require_options(level=level)
        return [
            taken(self.engine.answer.forecast(*taken((solved, question.queries), None), level), 0).decoded(
                self.schema
            )
            for solved, question in zip(self.solved(replies), self.questions, strict=True)
        ]

    def with_quantiles(
        self, results: Sequence[Prediction], replies: Sequence[Reply], shares: Sequence[float]
    ) -> list[Prediction]:
        self._refuse_classes("quantiles")
        return [
            dataclasses.replace(result, quantiles=quantiles_of(self.engine.answer, solved, shares))
            for result, solved in zip(results, self.solved(replies), strict=True)
        ]

    def _refuse_classes(self, what: str) -> None:
        if self.schema.labels.classes:
            raise UserError(f"A class has no {what}; its probabilities say how sure the model is.")

    def with_energy(self, results: Sequence[Prediction], values: Any = None) -> list[Prediction]:
        schema = self.schema
        if not self.engine.has_density:
            needs = "labels that are plain numbers, and the default model or a learner with the prefix ebml_"
            raise UserError(f"The energy's minimum and its density need {needs}.")
        asked = schema.encode_targets(as_target_values(schema, () if values is None else values))
        return [
            dataclasses.replace(
                result,
                minimum=schema.decode_targets(found.minimum),
                density=found.density / schema.target_scale.prod(),
            )
            for result, found in zip(
                results, self.engine.answerer.by_energy(self.questions, self.adapt, asked), strict=True
            )
        ]

    def draws(self, count: int, seed: int) -> list[np.ndarray]:
        """(count, queries, targets) for each task. The process gives only the correlation."""
        answer, process = self.engine.answer, self.engine.process
        if process is None:
            raise UserError("Joint draws need the default model; a trained learner gives quantiles.")
        if (numbers := count * sum(len(question.queries) for question in self.questions)) > MOST_DRAWN:
            raise UserError(f"That is {numbers:,} labels, above the limit of {MOST_DRAWN:,}; lower n.")
        random, solved, draws = np.random.default_rng(seed), self.solved(self.replies()), {}
        for tasks, support, x in TableAnswerer(answer).batches(self.questions):
            informed = process.given(kin_of(self.questions, tasks))
            x = self.schema.layout.with_dense(x, answer.span.clip(self.schema.layout.dense(x)))
            for task, scores in zip(
                tasks, informed.standard_draws(support, x, count, random).swapaxes(0, 1), strict=True
            ):
                draws[task] = labels_at(answer, solved[task], scores[:, : len(self.questions[task].queries)])
        return [draws[task] for task in range(len(self.questions))]
