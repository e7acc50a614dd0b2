"""Answers tasks of any sizes with a few compiled programs and bounded memory."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from ebml_jax.data.schema import unpack_bits
from ebml_jax.errors import require_choice, require_range, require_share
from ebml_jax.inference.alarm import Verdict, representative
from ebml_jax.inference.answer import LEVEL, MODES, Answer, Calibrated, Forecast, Inference
from ebml_jax.inference.by_energy import EnergyForecast, energy_forecast
from ebml_jax.inference.calibration import at_most
from ebml_jax.numerics.keys import new_key
from ebml_jax.serving.programs import Programs
from ebml_jax.task import Points
from ebml_jax.training.runtime import float32_products

SMALLEST_BUCKET = 16
NUMBERS_AT_ONCE = 2**20
"""A batch of tasks holds about this many input numbers, or this many pairs of support points."""
MOST_TASKS_AT_ONCE = {"never": 64, "always": 64, "auto": 4}
QUERIES_AT_ONCE = 64
FEW_NUMBERS = 2_000

_log = logging.getLogger(__name__)


class Question(NamedTuple):
    """One task in encoded units. `subsets` are those of `alarm.assess`, if random ones will not do."""

    x: np.ndarray
    y: np.ndarray
    queries: np.ndarray
    subsets: np.ndarray | None = None


Reply = tuple[Answer, Forecast]
"""In NumPy arrays, and without the answer's solutions."""


class Reading(NamedTuple):
    """How queries are read from an answer, and the level or the values that this takes."""

    program: Callable[..., Any]
    asked: ArrayLike


class Answerer:
    """All tasks share one key, so an answer does not depend on the other tasks or on its place among them."""

    def __init__(self, inference: Inference, model: Calibrated, programs: Programs) -> None:
        bits = inference.schema.bits
        self.inference, self.model = inference, jax.device_put(model)

        def answer(adapt: str, model: Calibrated, seed: Array, support: Points, subsets: Array) -> Answer:
            support = support._replace(x=unpack_bits(support.x, bits))
            return jax.vmap(functools.partial(inference.answer, adapt, model, new_key(seed)))(
                support, subsets
            )

        def in_blocks(
            forecast: Callable, model: Calibrated, answers: Answer, owners: Array, x: Array, asked: Array
        ) -> Any:
            own = jax.tree.map(lambda part: part[owners], answers)
            return jax.vmap(forecast, (None, 0, 0, None))(model, own, unpack_bits(x, bits), asked)

        self._answer = {
            (adapt, in_haste): programs.jit(functools.partial(answer, adapt), f"answer {adapt}", in_haste)
            for adapt in MODES
            for in_haste in (False, True)
        }
        self._forecast = programs.jit(functools.partial(in_blocks, inference.forecast), "forecast")
        by_energy = functools.partial(energy_forecast, inference)
        self._by_energy = programs.jit(functools.partial(in_blocks, by_energy), "by energy")
        self._assess_inputs = programs.jit(inference.assess_inputs, "assess inputs", in_haste=True)

    @float32_products()
    def __call__(
        self, questions: Sequence[Question], adapt: str, alpha: float, seed: int, level: float = LEVEL
    ) -> list[Reply]:
        require_share("alpha", alpha)
        replies = self._each_reply(questions, adapt, seed, Reading(self._forecast, np.float32(level)))
        if self.model.calibration.alarm is not None:
            for number, question in enumerate(questions):
                if not len(question.x) and len(question.queries):
                    answer, forecast = replies[number]
                    replies[number] = answer._replace(verdict=self._of_inputs(question.queries)), forecast
        _warn_of_few_tasks([answer.verdict for answer, _ in replies.values()], alpha)
        return [replies[number] for number in range(len(questions))]

    @float32_products()
    def by_energy(
        self, questions: Sequence[Question], adapt: str, seed: int, values: np.ndarray
    ) -> list[EnergyForecast]:
        replies = self._each_reply(questions, adapt, seed, Reading(self._by_energy, values))
        return [cast(EnergyForecast, replies[number][1]) for number in range(len(questions))]

    def _each_reply(
        self, questions: Sequence[Question], adapt: str, seed: int, reading: Reading
    ) -> dict[int, Reply]:
        require_choice("adapt", adapt, MODES)
        require_range("", 0, 2**31 - 1, seed=seed)
        ask = functools.partial(self._replies, seed, reading)
        always = {number: each for number, each in enumerate(questions) if adapt == "always" and len(each.x)}
        others = {number: each for number, each in enumerate(questions) if number not in always}
        replies = ask(always, "always") | ask(others, "never")
        if adapt == "auto":
            doubtful = {
                number: questions[number] for number, (answer, _) in replies.items() if answer.doubtful
            }
            replies |= ask(doubtful, self.inference.selection.mode)
        return replies

    def _of_inputs(self, x: np.ndarray) -> Verdict:
        rows, size = representative(x, self.model.calibration, self.inference.schema)
        return jax.device_get(self._assess_inputs(self.model, rows, np.int32(size)))

    def _replies(
        self, seed: int, reading: Reading, questions: dict[int, Question], adapt: str
    ) -> dict[int, Reply]:
        replies, numbers_in_all = {}, sum(question.x.size for question in questions.values())
        # Adapting several members takes far longer to compile than to run on a few small tasks.
        brief = adapt != "never" and np.ndim(self.model.trained.margin) and numbers_in_all < FEW_NUMBERS
        for numbers, support, subsets in self._batches(questions, MOST_TASKS_AT_ONCE[adapt]):
            answers = self._answer[adapt, bool(brief)](self.model, np.int32(seed), support, subsets)
            forecasts = self._forecasts(answers, [questions[number].queries for number in numbers], reading)
            leaves, structure = jax.tree.flatten(
                jax.device_get(answers._replace(solutions=None, span=None, support=None))
            )
            for row, number in enumerate(numbers):
                replies[number] = (
                    jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]),
                    forecasts[row],
                )
        return replies

    def _batches(
        self, questions: dict[int, Question], most: int
    ) -> Iterator[tuple[list[int], Points, np.ndarray | None]]:
        """Support sets of like size, padded. A short batch repeats its last task."""
        calibrated, by_width = self.model.calibration.every_size_up_to, dict[int, list[int]]()
        for number, question in questions.items():
            width = bucket(len(question.x), SMALLEST_BUCKET)
            # Padding past the calibrated sizes would have the alarm read the task in subsets for nothing.
            by_width.setdefault(
                min(width, calibrated) if len(question.x) <= calibrated else width, []
            ).append(number)
        for width, members in by_width.items():
            fitting = NUMBERS_AT_ONCE // (width * max(width, math.prod(questions[members[0]].x.shape[1:])))
            size = bucket(min(len(members), fitting, most))
            for start in range(0, len(members), size):
                tasks = _filled([questions[number] for number in members[start : start + size]], size)
                columns = zip(*((task.x, task.y, np.ones(len(task.x), bool)) for task in tasks), strict=True)
                support = Points._make(np.stack([padded(part, width) for part in parts]) for parts in columns)
                subsets = jax.tree.map(lambda *parts: np.stack(parts), *(task.subsets for task in tasks))
                yield members[start : start + size], support, subsets

    def _forecasts(self, answers: Answer, queries: list[np.ndarray], reading: Reading) -> list[Forecast]:
        """Cuts the queries into equal blocks, so that their number needs no new compilation."""
        blocks = [
            (owner, padded(x[start : start + QUERIES_AT_ONCE], QUERIES_AT_ONCE))
            for owner, x in enumerate(queries)
            for start in range(0, max(len(x), 1), QUERIES_AT_ONCE)
        ]
        parts, size = [list[Forecast]() for _ in queries], len(answers.size)
        for start in range(0, len(blocks), size):
            owners, x = map(np.stack, zip(*_filled(blocks[start : start + size], size), strict=True))
            batch = jax.device_get(reading.program(self.model, answers, owners, x, reading.asked))
            for row, (owner, _) in enumerate(blocks[start : start + size]):
                parts[owner].append(batch._make(field[row] for field in batch))
        return [
            type(own[0])._make(
                np.concatenate(field, axis=-2, dtype=float)[..., : len(x), :]
                for field in zip(*own, strict=True)
            )
            for own, x in zip(parts, queries, strict=True)
        ]


def bucket(count: int, smallest: int = 1) -> int:
    """The first of `smallest`, 4·`smallest`, 16·`smallest`, ... that holds `count`."""
    while smallest < count:
        smallest *= 4
    return smallest


def _filled(items: list, count: int) -> list:
    return items + items[-1:] * (count - len(items))


def padded(rows: np.ndarray, count: int) -> np.ndarray:
    padded = np.zeros((count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _warn_of_few_tasks(verdicts: Sequence[Verdict], alpha: float) -> None:
    smallest = max(float(verdict.smallest_p_value) for verdict in verdicts)
    if smallest > 0 and not at_most(smallest, alpha):  # NaN, without calibration, is neither.
        _log.warning(
            "Warning: too few calibration tasks for alpha = %g, so only far-off values raise an alarm. "
            "There are %d, and it takes %d; train on more tasks, or choose an alpha of at least %.3f.",
            *(
                alpha,
                round(1 / smallest - 1),
                math.ceil(1 / alpha - 1 - 1e-9),
                math.ceil(1000 * smallest) / 1000,
            ),
        )
