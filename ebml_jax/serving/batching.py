"""Answers tasks of any sizes by a trained method, with a few compiled programs and bounded memory."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from ebml_jax.columns.schema import unpack_bits
from ebml_jax.inference.answer import Answer, Calibrated, Inference
from ebml_jax.inference.by_energy import energy_forecast
from ebml_jax.inference.replies import LEVEL, MODES, EnergyForecast, Forecast, Question, Reply
from ebml_jax.numerics.arrays import padded, taken
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Points
from ebml_jax.training.runtime import float32_products

SMALLEST_BUCKET = 16
NUMBERS_AT_ONCE = 2**20
"""A batch of tasks holds about this many input numbers, or this many pairs of support points."""
MOST_TASKS_AT_ONCE = {"never": 64, "always": 64, "auto": 4}
QUERIES_AT_ONCE = 64


class Readout(NamedTuple):
    """How queries are read from an answer, and the level or the values that this takes."""

    program: Callable[..., Any]
    asked: ArrayLike


class MethodAnswerer:
    """All tasks share one key, so an answer does not depend on the other tasks or on its place among them."""

    def __init__(self, inference: Inference, model: Calibrated) -> None:
        bits = inference.schema.bits
        self.inference, self.model, self.seed = inference, jax.device_put(model), 0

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

        self._answer = {adapt: jax.jit(functools.partial(answer, adapt)) for adapt in MODES}
        self._forecast = jax.jit(functools.partial(in_blocks, inference.forecast))
        self._by_energy = jax.jit(functools.partial(in_blocks, functools.partial(energy_forecast, inference)))

    def seeded(self, seed: int) -> "MethodAnswerer":
        other = copy.copy(self)
        other.seed = seed
        return other

    @float32_products()
    def __call__(self, questions: Sequence[Question], adapt: str, level: float = LEVEL) -> list[Reply]:
        return self._each_reply(questions, adapt, Readout(self._forecast, np.float32(level)))

    @float32_products()
    def by_energy(
        self, questions: Sequence[Question], adapt: str, values: np.ndarray
    ) -> list[EnergyForecast]:
        replies = self._each_reply(questions, adapt, Readout(self._by_energy, values))
        return [cast(EnergyForecast, reply.forecast) for reply in replies]

    def traced(self, task: Question, mask: Array, adapt: str, level: float) -> Reply:
        """The same answer for one padded task as a program of JAX, with any number of queries."""
        inference, bits = self.inference, self.inference.schema.bits
        answer = inference.answer(
            adapt, self.model, new_key(self.seed), Points(unpack_bits(task.x, bits), task.y, mask)
        )

        def at_query(x: Array) -> Forecast:
            return taken(inference.forecast(self.model, answer, x[None], level), np.s_[..., 0, :])

        # One query at a time, so that no learner meets a symbolic size.
        return Reply(
            answer.verdict,
            answer.adaptation,
            jax.vmap(at_query, out_axes=-2)(unpack_bits(task.queries, bits)),
        )

    def _each_reply(self, questions: Sequence[Question], adapt: str, readout: Readout) -> list[Reply]:
        ask, selection = functools.partial(self._replies, readout), self.inference.selection
        always = {number: each for number, each in enumerate(questions) if adapt == "always" and len(each.x)}
        others = {number: each for number, each in enumerate(questions) if number not in always}
        replies = ask(always, "always") | ask(others, "never")
        if adapt == "auto":
            passing = (number for number, reply in replies.items() if reply.verdict.passes(selection.gate))
            replies |= ask(
                {number: questions[number] for number in passing if len(questions[number].x)}, selection.mode
            )
        return [replies[number] for number in range(len(questions))]

    def _replies(self, readout: Readout, questions: dict[int, Question], adapt: str) -> dict[int, Reply]:
        replies = {}
        for numbers, support, subsets in self._batches(questions, MOST_TASKS_AT_ONCE[adapt]):
            answers = self._answer[adapt](self.model, np.int32(self.seed), support, subsets)
            forecasts = self._forecasts(answers, [questions[number].queries for number in numbers], readout)
            verdicts, adaptations = jax.device_get((answers.verdict, answers.adaptation))
            for row, number in enumerate(numbers):
                replies[number] = Reply(taken(verdicts, row), adaptations[row], forecasts[row])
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

    def _forecasts(self, answers: Answer, queries: list[np.ndarray], readout: Readout) -> list[Forecast]:
        """Cuts the queries into equal blocks, so that their number needs no new compilation."""
        blocks = [
            (owner, padded(x[start : start + QUERIES_AT_ONCE], QUERIES_AT_ONCE))
            for owner, x in enumerate(queries)
            for start in range(0, max(len(x), 1), QUERIES_AT_ONCE)
        ]
        parts, size = [list[Forecast]() for _ in queries], len(answers.size)
        for start in range(0, len(blocks), size):
            owners, x = map(np.stack, zip(*_filled(blocks[start : start + size], size), strict=True))
            batch = jax.device_get(readout.program(self.model, answers, owners, x, readout.asked))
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
