"""Joins the tasks of a request with the rows that a model holds of them, and of their relatives."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from ebml_jax.numerics.arrays import joined, stacked, taken
from ebml_jax.tables.answerer import TableAnswerer
from ebml_jax.tables.arguments import Arrays, with_carried_values
from ebml_jax.tables.engine import Asked, Engines
from ebml_jax.tables.held_rows import HeldRows
from ebml_jax.tables.naming import TaskPath, lineage, name_of
from ebml_jax.tables.process.nesting import Message

_log = logging.getLogger(__name__)


class Memory:
    """Without `held` rows every task is new, and only the tasks of one request are related."""

    def __init__(self, engines: Engines, held: HeldRows | None) -> None:
        self.engines, self.held = engines, held
        self._messages: dict[int, Message] = {}

    def recognised(self, paths: Sequence[TaskPath]) -> list[TaskPath]:
        """Each in the spelling of training, unless the request has that spelling too."""
        if self.held is None:
            return list(paths)
        taken_paths, found = set(paths), []
        for path in paths:
            held = self.held.spelled_as_held(path)
            found.append(path if held in taken_paths else held)
            taken_paths.add(held)
        if changed := [(path, held) for path, held in zip(paths, found, strict=True) if path != held]:
            message = "Warning: %s of the tasks are spelled otherwise in training: %r is taken to be %r."
            _log.warning(message, f"{len(changed):,}", *map(name_of, changed[0]))
        return found

    def completed(self, path: TaskPath, task: Arrays) -> Arrays:
        """With the task's training rows after those that were given."""
        if self.held is None or path not in self.held.numbers:
            return task
        held = self.held.of(self.held.numbers[path])
        task = with_carried_values(self.engines.schema, task, held.x)
        return task._replace(support=task.support.followed_by(held))

    def task(self, number: int) -> Arrays:
        """One that is held, with its own rows as the queries."""
        assert self.held is not None
        rows = self.held.of(number)
        return Arrays(rows, rows.x, rows.weights)

    def ask(self, paths: Sequence[TaskPath], tasks: Sequence[Arrays], adapt: str, seed: int = 0) -> Asked:
        """The tasks have been `completed`."""
        asked = self.engines.ask(tasks, adapt, seed)
        if asked.engine.process is None or (nesting := asked.engine.process.prior.nesting).levels == 1:
            return asked
        relatives = self._relatives(paths)
        messages = stacked([*_messages_of(asked), *(self._messages[number] for number in relatives)])
        kin = nesting.kin(messages, lineage([*paths, *relatives.values()]))
        questions = [question._replace(kin=taken(kin, task)) for task, question in enumerate(asked.questions)]
        return dataclasses.replace(asked, questions=questions)

    def _relatives(self, paths: Sequence[TaskPath]) -> dict[int, TaskPath]:
        """The other held tasks in the same outermost groups, by their numbers. Their messages are kept."""
        if self.held is None:
            return {}
        held, asked = self.held, set(paths)
        numbers = (
            number
            for name in sorted({path[0] for path in paths})
            for number in held.by_outermost.get(name, ())
        )
        relatives = {number: held.paths[number] for number in numbers if held.paths[number] not in asked}
        if new := [number for number in relatives if number not in self._messages]:
            self._messages |= zip(new, _messages_of(self.engines.ask(list(map(self.task, new)))), strict=True)
        return relatives


def _messages_of(asked: Asked) -> list[Message]:
    answer, process = asked.engine.answer, asked.engine.process
    assert process is not None
    supports = [question._replace(queries=question.queries[:0]) for question in asked.questions]
    parts = []
    for numbers, support, _ in TableAnswerer(answer).batches(supports):
        parts.append((np.array(numbers), process.messages(support)))
    order, messages = joined(parts)
    return [taken(messages, place) for place in np.argsort(order)]
