"""Figures of single tasks of a table."""

import numpy as np

from ebml_jax.columns.inputs import Cyclic, Date, Numeric
from ebml_jax.columns.schema import Schema, is_choice
from ebml_jax.inference.replies import LEVEL, Question
from ebml_jax.numerics.arrays import taken
from ebml_jax.report.canvas import ID_COLOUR, Plot, finish, panels
from ebml_jax.tables.evaluating import TableEvaluator
from ebml_jax.tables.rows import Episodes

SHOWN_TASKS = 4
FEWEST_PLACES = 3
"""A task with fewer values of an input makes no curve in it."""
LONGEST_NAME = 24


def example_fits(evaluator: TableEvaluator) -> Plot | None:
    """The first target against the input that matters most, of those that vary smoothly within tasks."""
    schema, splits = evaluator.schema, evaluator.tasks
    by_importance = [each.input for each in evaluator.importances]
    numbers = [
        place for place, column in enumerate(schema.inputs) if isinstance(column, Numeric | Cyclic | Date)
    ]
    numbers = [place for place in numbers if len(_with_curves(schema, splits["id"], place))]
    if is_choice(schema.targets[0]) or not numbers:
        return None
    across = min(numbers, key=lambda place: by_importance.index(schema.inputs[place].name))
    column = schema.inputs[across]

    def horizontal(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        values = schema.decode(x, y)[:, across]
        return 1970 + values / 365.25 if isinstance(column, Date) else values

    figure, grid = panels(len(splits), SHOWN_TASKS, height=2.4)
    for row, (split, tasks) in zip(grid, splits.items(), strict=True):
        chosen = _with_curves(schema, tasks, across)
        for axes, place in zip(row, chosen, strict=False):
            support, query = (taken(rows, np.s_[place, rows.mask[place]]) for rows in tasks[:2])
            query = taken(query, horizontal(query.x, query.y).argsort())
            answerer = evaluator.answerer.member(evaluator.fit.members_of(tasks.group)[place])
            (reply,) = answerer([Question(support.x, support.y, query.x)], "never", LEVEL)
            forecast, places = reply.forecast.decoded(schema), horizontal(query.x, query.y)
            mean, lower, upper = (forecast[name][:, 0] for name in ("mean", "lower", "upper"))
            axes.plot(places, mean, color=ID_COLOUR, linewidth=1.3, label="prediction")
            axes.fill_between(places, lower, upper, color=ID_COLOUR, alpha=0.15, lw=0)
            if not np.ptp(places):  # A line through one place would not show.
                axes.plot(places, mean, "_", color=ID_COLOUR, markersize=9)
                axes.vlines(places, lower, upper, color=ID_COLOUR, alpha=0.3, linewidth=4)
            for rows, label, style in (support, "support set", "ko"), (query, "queries", "kx"):
                heights = schema.decode_targets(schema.labels.of(rows.y))[:, 0]
                axes.plot(horizontal(rows.x, rows.y), heights, style, markersize=4, label=label)
            name = evaluator.table.names[tasks.group[place]][-LONGEST_NAME:]
            axes.set(title=f"{split.upper()}: {name}", xlabel=column.name, ylabel=schema.targets[0].name)
            axes.locator_params(axis="x", nbins=4)
        for axes in row[len(chosen) :]:
            axes.remove()
    caption = "The prediction and its 90% interval on the first held-out tasks."
    if len(schema.inputs) > 1:
        caption += " Each query has its own values of the other inputs, which may make the picture jagged."
    return finish(figure, "Fits", caption)


def _with_curves(schema: Schema, tasks: Episodes, column: int) -> np.ndarray:
    """The first few episodes, each of another task, in which this input takes enough values."""
    _, firsts = np.unique(tasks.group, return_index=True)
    chosen: list[int] = []
    for place in np.sort(firsts)[: 10 * SHOWN_TASKS]:
        rows = [taken(part, np.s_[place, part.mask[place]]) for part in tasks[:2]]
        values = np.concatenate([schema.decode(part.x, part.y)[:, column] for part in rows])
        chosen += [place] * (len(np.unique(values[~np.isnan(values)])) >= FEWEST_PLACES)
    return np.array(chosen[:SHOWN_TASKS], int)
