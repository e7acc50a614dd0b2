"""What a model says of the tasks that it holds: how far each lies from an average task, and its p-value."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ebml_jax.inference.replies import ALPHA, Reply
from ebml_jax.numerics.arrays import taken
from ebml_jax.serving.results import result_fields
from ebml_jax.tables.engine import Asked
from ebml_jax.tables.explaining import Explainer
from ebml_jax.tables.memory import Memory

MOST_QUERIES = 64
"""A deviation is averaged over so many of a task's rows."""


def held_tasks(memory: Memory, numbers: Sequence[int]) -> pd.DataFrame:
    """Each is judged on all its rows, as `predict_table` would judge it."""
    assert memory.held is not None
    paths, tasks = [memory.held.paths[number] for number in numbers], []
    for task in map(memory.task, numbers):
        some = slice(None, None, -(-len(task.queries) // MOST_QUERIES))
        tasks.append(task._replace(queries=task.queries[some], query_weights=task.query_weights[some]))
    asked = memory.ask(paths, tasks, "never")
    as_new = memory.engines.ask(
        [task._replace(support=taken(task.support, np.s_[:0])) for task in tasks], "never"
    )
    replies = asked.replies()
    deviations = _means(asked, replies) - _means(as_new, as_new.replies())

    schema, judge = asked.schema, asked.engine.answer.judge
    explainer = Explainer(judge.statistics, judge.calibration, tasks, lambda *_: "one row")
    verdicts = pd.DataFrame([result_fields(reply, 0, ALPHA) for reply in replies])
    names = schema.labels.classes or [target.name for target in schema.targets]
    by_name = {f"deviation_{name}": column for name, column in zip(names, deviations.T, strict=True)}
    is_single = len(names) == 1 or len(schema.labels.classes) == 2
    own = {
        "labelled_rows": memory.held.lengths[numbers],
        **({"deviation": deviations[:, -1]} if is_single else by_name),
        "p_value": verdicts.ood_p_value,
        "is_ood": verdicts.is_ood,
        "reason": [
            explainer.reason(task, replies[task]) if flagged else ""
            for task, flagged in enumerate(verdicts.is_ood)
        ],
    }
    frame = pd.DataFrame(paths, columns=memory.held.columns or ["task"])
    return frame.assign(**{f"ebml_{name}" if name in frame else name: values for name, values in own.items()})


def _means(asked: Asked, replies: Sequence[Reply]) -> np.ndarray:
    """(tasks, targets or classes): over each task's queries."""
    return asked.schema.decode_targets(np.array([reply.forecast.samples.mean((0, 1)) for reply in replies]))
