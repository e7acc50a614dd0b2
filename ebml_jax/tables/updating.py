"""Adds labelled rows to those that a model holds, and says when a new fit is due."""

import logging

import numpy as np

from ebml_jax.errors import UserError
from ebml_jax.inference.calibration import at_most
from ebml_jax.inference.replies import ALPHA
from ebml_jax.numerics.arrays import taken
from ebml_jax.tables.arguments import Arrays
from ebml_jax.tables.explaining import is_beyond_chance
from ebml_jax.tables.held_rows import HeldRows
from ebml_jax.tables.memory import Memory
from ebml_jax.tables.naming import plain_name
from ebml_jax.tables.reading.sheet import listed
from ebml_jax.tables.requests import TableOfTasks

JUDGED_TASKS, JUDGED_ROWS = 40, 32
"""So many of the tasks that gain rows, and of their new rows, are compared with training."""
CHANCE = 0.01
"""So seldom do familiar tasks call for a new fit."""
OUTSIDE_SHARE = 0.2
"""Of the new rows, so many may have inputs far from those of training."""

_log = logging.getLogger(__name__)


def updated(memory: Memory, rows: TableOfTasks) -> HeldRows:
    if rows.schema.weights and not rows.has_weights:
        rows.sheet.find(rows.schema.weights)  # It raises the error for a missing column.
    schema = rows.schema
    used = [*(column.name for column in schema.columns), *rows.tasks.columns, schema.weights, schema.relation]
    if others := [name for name in rows.sheet.names if plain_name(name) not in map(plain_name, used)]:
        _log.warning("Warning: the model does not use %s, and so does not keep it.", listed(others))
    if not rows.labelled.any():
        raise UserError(f"{rows.sheet.source} has no labelled row, so there is nothing to add.")
    rows.sheet.warn(~rows.labelled, "the row has no label or no weight, and is not added")
    every = zip(memory.recognised(rows.tasks.paths), rows.arrays(), strict=True)
    given = {path: task for path, task in every if len(task.support.x)}
    before = memory.held or HeldRows(
        rows.tasks.columns,
        [],
        np.zeros(0, int),
        taken(next(iter(given.values())).support, np.s_[:0]),
        0,
        np.zeros(0, int),
    )
    if before.paths and len(before.paths[0]) != len(next(iter(given))):
        raise UserError(
            f"In training the tasks were named by: {', '.join(before.columns)}; name as many columns."
        )
    completed = memory.completed(list(given), list(given.values()))
    held = before.with_more(list(given), [task.support for task in completed])
    added, new = held.lengths.sum() - before.lengths.sum(), len(held.paths) - len(before.paths)
    _log.info("Added %s rows, with %s new tasks.", f"{added:,}", f"{new:,}")
    if repeated := rows.labelled.sum() - added:
        said = f"{repeated:,} rows equal ones that the model holds, and count once"
        if before.coincidence:
            _log.warning("Warning: %s. If they are new, fit again with all the rows.", said)
        else:
            _log.info("%s.", said)
    if reason := held.outgrown() or _unfamiliar(memory, list(given.values())):
        _log.warning("Warning: a new fit is due, since %s.", reason)
    return held


def _unfamiliar(memory: Memory, tasks: list[Arrays]) -> str:
    """Why the new rows are unlike those of the fit, if they are."""
    some = [taken(task.support, np.s_[-JUDGED_ROWS:]) for task in tasks[:: -(-len(tasks) // JUDGED_TASKS)]]
    replies = memory.engines.ask([Arrays(rows, rows.x, rows.weights) for rows in some], "never").replies()
    p_values = np.array([reply.verdict.p_value for reply in replies])
    if is_beyond_chance(p_values, CHANCE):
        flagged = at_most(p_values, ALPHA).sum()
        return f"{flagged} of {len(replies)} tasks that were checked are unlike the training tasks"
    outside = 1 - np.concatenate([reply.forecast.in_range for reply in replies]).mean()
    return (
        f"{outside:.0%} of the new rows lie outside the inputs of training" if outside > OUTSIDE_SHARE else ""
    )
