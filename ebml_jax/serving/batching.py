"""Answers tasks of any sizes with a few compiled programs and bounded memory."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ebml_jax.data.schema import unpack_bits
from ebml_jax.energy.adaptation import Solution
from ebml_jax.errors import UserError, require_choice, require_range
from ebml_jax.inference.answer import MODES, Assessment, Calibrated, Forecast, Inference
from ebml_jax.inference.calibration import at_most
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Points, PyTree

SMALLEST_BUCKET = 16
NUMBERS_AT_ONCE = 2**20
"""A batch of tasks holds about this many input numbers, or this many pairs of support points."""
MOST_TASKS_AT_ONCE = 64
QUERIES_AT_ONCE = 64

_log = logging.getLogger(__name__)


class Question(NamedTuple):
    """One task in encoded units. `scored` picks the support rows for the p-value, if not at random."""

    x: np.ndarray
    y: np.ndarray
    queries: np.ndarray
    scored: np.ndarray | None = None


class Answer(NamedTuple):
    assessment: Assessment
    forecast: Forecast
    adaptation: int
    widening: float


class Answerer:
    """All tasks share one key, so an answer does not depend on the other tasks or on its place among them."""

    def __init__(self, inference: Inference, model: Calibrated) -> None:
        self.inference, self.model = inference, jax.device_put(model)
        method, bits = inference.method, inference.method.learner.bits

        def over_tasks(function: Callable) -> Callable:
            def each(model: Calibrated, key: PRNGKeyArray, support: Points, *rest: PyTree) -> PyTree:
                support = support._replace(x=unpack_bits(support.x, bits))
                return jax.vmap(lambda *task: function(model, key, *task))(support, *rest)

            return jax.jit(each)

        def forecast(model: Calibrated, solutions: Solution, owners: jax.Array, x: jax.Array) -> Forecast:
            own = jax.tree.map(lambda part: part[owners], solutions)
            return jax.vmap(inference.forecast, (None, 0, 0))(model.trained, own, unpack_bits(x, bits))

        self._assess, self._select = over_tasks(inference.assess), over_tasks(inference.select)
        self._solve = over_tasks(lambda model, *task: method.solve(model.trained.params, *task))
        self._adapt = over_tasks(lambda model, *task: method.adapt(model.trained, *task))
        self._forecast = jax.jit(forecast)

    def __call__(self, questions: Sequence[Question], adapt: str, alpha: float, seed: int) -> list[Answer]:
        require_choice("adapt", adapt, MODES)
        require_range("", 0, 2**31 - 1, seed=seed)
        require_share("alpha", alpha)
        key, everyone = new_key(seed), range(len(questions))
        assessments: dict[int, Assessment] = {}
        for numbers, support, scored in _batches(questions, everyone):
            assessments |= _by_number(numbers, self._assess(self.model, key, support, scored))
        _warn_of_few_tasks(max(float(each.smallest_p_value) for each in assessments.values()), alpha)

        forecasts: dict[int, Forecast] = {}
        choices = dict.fromkeys(everyone, (int(adapt == "always"), 1.0))
        doubtful = [number for number in everyone if adapt == "auto" and assessments[number].may_adapt]
        for numbers, support, _ in _batches(questions, doubtful, most=4):
            chosen, solutions = self._select(self.model, key, support)
            choices |= {number: (int(a), float(w)) for number, (a, w) in _by_number(numbers, chosen).items()}
            forecasts |= self._forecasts(questions, numbers, solutions, {n for n in numbers if choices[n][0]})
        solve = self._adapt if adapt == "always" else self._solve
        for numbers, support, _ in _batches(
            questions, [number for number in everyone if number not in forecasts]
        ):
            forecasts |= self._forecasts(questions, numbers, solve(self.model, key, support), set(numbers))
        return [Answer(assessments[number], forecasts[number], *choices[number]) for number in everyone]

    def _forecasts(
        self,
        questions: Sequence[Question],
        numbers: list[int],
        solutions: Solution,
        wanted: set[int],
    ) -> dict[int, Forecast]:
        """Cuts the queries into equal blocks, so that their number needs no new compilation."""
        owners = {number: place for place, number in enumerate(numbers) if number in wanted}
        blocks = [
            (number, start)
            for number in owners
            for start in range(0, max(len(questions[number].queries), 1), QUERIES_AT_ONCE)
        ]
        parts: dict[int, list[Forecast]] = {number: [] for number in owners}
        for first in range(0, len(blocks), len(numbers)):
            batch = blocks[first : first + len(numbers)]
            full = _filled(batch, len(numbers))
            x = [
                _padded(questions[n].queries[start : start + QUERIES_AT_ONCE], QUERIES_AT_ONCE)
                for n, start in full
            ]
            places = np.array([owners[number] for number, _ in full])
            samples, std = jax.device_get(self._forecast(self.model, solutions, places, np.stack(x)))
            for row, (number, _) in enumerate(batch):
                parts[number].append(Forecast(samples[row], std[row]))

        def joined(number: int) -> Forecast:
            pieces, count = zip(*parts[number], strict=True), len(questions[number].queries)
            return Forecast._make(np.concatenate(piece, axis=-2)[..., :count, :] for piece in pieces)

        return {number: joined(number) for number in owners}


def require_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise UserError(f"{name} is {value}; it must lie between 0 and 1, as 0.05 stands for 5%.")


def bucket(count: int, smallest: int = 1) -> int:
    """The first of `smallest`, 4·`smallest`, 16·`smallest`, ... that holds `count`."""
    while smallest < count:
        smallest *= 4
    return smallest


def _batches(
    questions: Sequence[Question], numbers: Sequence[int], most: int = MOST_TASKS_AT_ONCE
) -> Iterator[tuple[list[int], Points, np.ndarray | None]]:
    """Support sets of like size, padded. A short batch repeats its last task."""
    by_width: dict[int, list[int]] = {}
    for number in numbers:
        by_width.setdefault(bucket(len(questions[number].x), SMALLEST_BUCKET), []).append(number)
    for width, members in by_width.items():
        fitting = NUMBERS_AT_ONCE // (width * max(width, questions[members[0]].x[0].size))
        size = bucket(min(len(members), fitting, most))
        for start in range(0, len(members), size):
            batch = _filled(members[start : start + size], size)
            tasks = [questions[number] for number in batch]
            columns = [(task.x, task.y, np.ones(len(task.x), bool), task.scored) for task in tasks]
            *support, scored = jax.tree.map(functools.partial(_stacked, width), *columns)
            yield batch, Points(*support), scored


def _stacked(width: int, *parts: np.ndarray) -> np.ndarray:
    return np.stack([_padded(part, width) for part in parts])


def _filled(items: list, count: int) -> list:
    return items + items[-1:] * (count - len(items))


def _padded(rows: np.ndarray, count: int) -> np.ndarray:
    padded = np.zeros((count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _by_number(numbers: list[int], batch: PyTree) -> dict[int, PyTree]:
    batch = jax.device_get(batch)
    return {number: type(batch)(*(part[row] for part in batch)) for row, number in enumerate(numbers)}


def _warn_of_few_tasks(smallest_p_value: float, alpha: float) -> None:
    if smallest_p_value > 0 and not at_most(smallest_p_value, alpha):  # NaN, without calibration, is neither.
        _log.warning(
            "Warning: too few calibration tasks for alpha = %g, so none is flagged. There are %d, and it "
            "takes %d; train on more tasks, or choose an alpha of at least %.3f.",
            *(
                alpha,
                round(1 / smallest_p_value - 1),
                math.ceil(1 / alpha - 1 - 1e-9),
                math.ceil(1000 * smallest_p_value) / 1000,
            ),
        )
