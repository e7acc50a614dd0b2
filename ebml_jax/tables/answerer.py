"""Answers tasks of any sizes on the host, in batches of like size."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ebml_jax.errors import UserError
from ebml_jax.inference.replies import ADAPTATIONS, EnergyForecast, Forecast, Question, Reply, Verdict
from ebml_jax.numerics.arrays import Array, joined, logsumexp, map_fields, padded, stacked, taken
from ebml_jax.tables.alarm.judging import Judge
from ebml_jax.tables.answer import Solved, TableAnswer
from ebml_jax.tables.predictor import EnergyReader
from ebml_jax.tables.rows import RowSets

NUMBERS_AT_ONCE = 2**17
"""A batch of tasks holds about this many input numbers, or this many pairs of a row and a support row."""
QUERIES_AT_ONCE = 4_096
DOUBTFUL_NUMBERS_AT_ONCE = 2**14
"""Cross-validating every option takes many times the memory of a plain answer."""


@dataclasses.dataclass(frozen=True)
class TableAnswerer:
    """No answer depends on the other tasks of a call."""

    answer: TableAnswer
    energy: EnergyReader | None = None
    """Reads a learned data energy. Without one the energy is a Gaussian's."""

    def __call__(self, questions: Sequence[Question], adapt: str, level: float) -> list[Reply]:
        replies = {}
        for numbers, support, x in self.batches(questions):
            verdict, evidence = self.judge_of(questions[numbers[0]])(support)
            solved = self.solve(support, verdict, x, adapt, kin_of(questions, numbers))
            batch = Reply(
                verdict, solved.adaptation, self.answer.forecast(solved, x, level), evidence, solved
            )
            for row, number in enumerate(numbers):
                reply, count = taken(batch, row), len(questions[number].queries)
                forecast = taken(reply.forecast, np.s_[..., :count, :])
                replies[number] = reply._replace(forecast=forecast, solved=reply.solved.first(count))
        unlabelled = [
            number for number, each in enumerate(questions) if not len(each.x) and len(each.queries)
        ]
        if unlabelled and self.answer.judge.calibration.alarm is not None:
            rows = [self.answer.judge.representative(questions[number].queries) for number in unlabelled]
            verdicts, evidence = self.answer.judge.of_inputs(*map(np.stack, zip(*rows, strict=True)))
            for row, number in enumerate(unlabelled):
                replies[number] = replies[number]._replace(
                    verdict=taken(verdicts, row), evidence=taken(evidence, row)
                )
        return [replies[number] for number in range(len(questions))]

    def judge_of(self, question: Question) -> Judge:
        """A member that was fitted to a task would find it too familiar."""
        return self.answer.judge if question.judge < 0 else self.answer.judge.member(question.judge)

    def member(self, number: int) -> "TableAnswerer":
        judge = self.answer.judge.member(number)
        return TableAnswerer(dataclasses.replace(self.answer, judge=judge))

    def batches(self, questions: Sequence[Question]) -> Iterator[tuple[list[int], RowSets, np.ndarray]]:
        """Tasks with equally many labels and about as many queries, with their numbers."""
        by_size = collections.defaultdict(list)
        for number, question in enumerate(questions):
            by_size[len(question.x), len(question.queries).bit_length(), question.judge].append(number)
        for (labels, *_), members in by_size.items():
            rows, queries = max(labels, 1), max(max(len(questions[number].queries) for number in members), 1)
            width = max(rows, questions[members[0]].x.shape[1])
            size = max(NUMBERS_AT_ONCE // ((rows + queries) * width), 1)
            for start in range(0, len(members), size):
                tasks = [questions[number] for number in members[start : start + size]]
                x = np.stack([padded(task.x, rows) for task in tasks])
                y = np.stack([padded(task.y, rows) for task in tasks])
                support = RowSets(x, y, np.full(y.shape[:2], labels > 0))
                yield (
                    members[start : start + size],
                    support,
                    np.stack([padded(task.queries, queries) for task in tasks]),
                )

    def solve(self, support: RowSets, verdict: Verdict, x: np.ndarray, adapt: str, kin: Any = None) -> Solved:
        """Only the tasks that may adapt get the work that it takes."""
        adapting = {
            "never": False,
            "always": support.size > 0,
            "auto": self.answer.doubtful(support, verdict),
        }[adapt]
        adapting = np.broadcast_to(adapting, support.size.shape)
        at_once = max(DOUBTFUL_NUMBERS_AT_ONCE // (support.x[0].size + support.mask.shape[1] * x.shape[1]), 1)
        if kin is not None:  # Cross-validation repeats a task, and its kin must hold for all the copies.
            at_once = 1
        plain, others = np.flatnonzero(~adapting), np.flatnonzero(adapting)
        work = [(plain, "never"), *((others[n : n + at_once], adapt) for n in range(0, len(others), at_once))]
        parts = [
            self.in_blocks(*taken((support, verdict.far_off, x, kin), some), mode)
            for some, mode in work
            if len(some)
        ]
        solved = taken(joined(parts), np.argsort(np.append(plain, others)))
        if not all(np.isfinite(part).all() for part in solved.belief):
            raise UserError(
                "The model gives a prediction that is not finite; check the rows, or fit it again."
            )
        return solved

    def in_blocks(self, support: RowSets, far_off: np.ndarray, x: np.ndarray, kin: Any, adapt: str) -> Solved:
        # Each block solves the support set again, so the time is linear only if a block is as long.
        answer, size = self.answer.given(kin), max(QUERIES_AT_ONCE, support.mask.shape[1])
        blocks = [
            answer.solve(support, far_off, x[:, start : start + size], adapt)
            for start in range(0, x.shape[1], size)
        ]
        belief, ignorance = joined([(block.belief, block.ignorance) for block in blocks], axis=-2)
        return blocks[0]._replace(belief=belief, ignorance=ignorance)

    def by_energy(
        self, questions: Sequence[Question], adapt: str, values: np.ndarray
    ) -> list[EnergyForecast]:
        forecasts = {}
        for numbers, support, x in self.batches(questions):
            batch = self.energy_forecast(
                support,
                self.judge_of(questions[numbers[0]])(support)[0],
                x,
                adapt,
                values[None, :, None],
                kin_of(questions, numbers),
            )
            for row, number in enumerate(numbers):
                forecasts[number] = taken(batch, np.s_[row, : len(questions[number].queries)])
        return [forecasts[number] for number in range(len(questions))]

    def energy_forecast(
        self, support: RowSets, verdict: Verdict, x: np.ndarray, adapt: str, y: np.ndarray, kin: Any
    ) -> EnergyForecast:
        """The density is at y, (tasks, values, queries, targets). The members' likeliest minimum counts."""
        solved = self.solve(support, verdict, x, adapt, kin)
        mean, std = solved.belief.mean, np.hypot(solved.belief.std, solved.ignorance)
        y = np.broadcast_to(y, (len(mean), y.shape[1], *mean.shape[1:]))
        log_density = -self.answer.schema.labels.nll(mean[:, None], std[:, None], x, y)
        if self.energy is None:
            return EnergyForecast(mean, np.exp(log_density).mT)
        layout, (given, _, units, span) = (
            self.answer.schema.layout,
            self.answer.situation(support, verdict.far_off),
        )
        asked = given, layout.with_dense(x, span.clip(layout.dense(x))), adapt == "always"
        minima = self.energy.minimum(*asked).swapaxes(0, 1)
        each = self.energy.log_density(
            *asked, np.concatenate([minima, (y - units.shift[:, None]) / units.scale[:, None]], 1)
        )
        mixture = logsumexp(each, 0) - np.log(len(each)) - np.log(units.scale).sum(-1, keepdims=True)
        likeliest = mixture[:, : len(each)].argmax(1)[:, None, :, None]
        minimum = units.shift + units.scale * np.take_along_axis(minima, likeliest, 1)[:, 0]
        # The energy says nothing of a mixture of options, or far from all that it has seen.
        is_plain = np.isin(solved.adaptation, [0, ADAPTATIONS.index("into range")]) | (adapt == "always")
        is_informed = (solved.size > 0) | self.energy.solves_empty
        own = (is_plain & is_informed)[:, None] & ~solved.ignorance.any(-1) & np.isfinite(minimum).all(-1)
        log_density = np.where(own[:, None], mixture[:, len(each) :], log_density)
        return EnergyForecast(np.where(own[..., None], minimum, mean), np.exp(log_density).mT)

    def traced(self, task: Question, mask: Array, adapt: str, level: float) -> Reply:
        """The same answer for one padded task as a program of JAX, with any number of queries."""
        import jax

        answer, judge = self.answer, self.answer.judge
        support = RowSets(task.x[None], task.y[None], mask[None])
        verdict, _ = judge(support)

        def at_queries(mode: str) -> tuple[Array, Forecast]:
            def at_query(x: Array) -> tuple[Array, Forecast]:
                solved = answer.solve(support, verdict.far_off, x[None, None], mode)
                forecast = answer.forecast(solved, x[None, None], level)
                return solved.adaptation[0], taken(forecast, np.s_[0, ..., 0, :])

            # One query at a time, so that no model meets a symbolic size. The task is solved only once.
            return jax.vmap(at_query, out_axes=(None, -2))(task.queries)

        if adapt == "never":
            adaptation, forecast = at_queries(adapt)
        else:
            adapts = answer.doubtful(support, verdict) if adapt == "auto" else support.size > 0
            adaptation, forecast = jax.lax.cond(
                adapts[0], lambda: at_queries(adapt), lambda: at_queries("never")
            )
        if judge.calibration.alarm is not None:
            of_inputs, _ = judge.of_inputs(*taken(judge.representative(task.queries), None))
            score, p_value = map_fields(
                lambda *both: jax.numpy.where(mask.any(), *both), verdict[:2], of_inputs[:2]
            )
            verdict = verdict._replace(score=score, p_value=p_value)
        return Reply(taken(verdict, 0), adaptation, forecast)


def kin_of(questions: Sequence[Question], numbers: Sequence[int]) -> Any:
    return stacked([questions[number].kin for number in numbers])
