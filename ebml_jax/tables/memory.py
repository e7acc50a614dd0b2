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

COINCIDENCE_MARGIN = 1.5
"""Equal rows are taken for a coincidence up to this multiple of the number that chance gives."""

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

    def completed(self, paths: Sequence[TaskPath], tasks: Sequence[Arrays]) -> list[Arrays]:
        """Each with its training rows after those that were given. A row that is passed again counts once."""
        completed = list(tasks)
        if self.held is None:
            return completed
        numbers = self.held.numbers
        held = {task: self.held.of(numbers[path]) for task, path in enumerate(paths) if path in numbers}
        for task, rows in held.items():
            completed[task] = with_carried_values(self.engines.schema, tasks[task], rows.x)
        places = {task: completed[task].support.places_in(rows) for task, rows in held.items()}
        held_count = sum(len(held[task].x) for task in held if len(places[task]))
        are_new = self._is_coincidence(np.concatenate([[], *places.values()]) >= 0, held_count)
        for task, rows in held.items():
            repeated = np.full_like(places[task], -1) if are_new else places[task]
            support = completed[task].support.followed_by(rows, repeated)
            completed[task] = completed[task]._replace(support=support)
        return completed

    def _is_coincidence(self, is_equal: np.ndarray, held_count: int) -> bool:
        """Where inputs and labels take few values, as with yes and no, many new rows equal old ones.

        Rows were passed again if all of them are held, if all that are held were given, or if more are equal
        than chance explains.
        """
        assert self.held is not None
        if (equal := is_equal.sum()) in (0, len(is_equal), held_count):
            return False
        return bool(equal <= COINCIDENCE_MARGIN * self.held.coincidence * len(is_equal))

    def task(self, number: int) -> Arrays:
        """One that is held, with its own rows as the queries."""
        assert self.held is not None
        rows = self.held.of(number)
        return Arrays(rows, rows.x, rows.weights)

    def ask(self, paths: Sequence[TaskPath], tasks: Sequence[Arrays], adapt: str, seed: int = 0) -> Asked:
        """The tasks have been `completed`."""
        asked = self.engines.ask(tasks, adapt, seed)
        if self.held is not None:
            judged = zip(asked.questions, map(self.held.fold_of, paths), strict=True)
            asked = dataclasses.replace(asked, questions=[each._replace(judge=fold) for each, fold in judged])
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
