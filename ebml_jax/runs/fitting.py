"""From a table to a model in one call."""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ebml_jax.config import read_config, update
from ebml_jax.data.tables.reading import Rows
from ebml_jax.runs import experiment
from ebml_jax.runs.loading import open_model
from ebml_jax.runs.workdir import Workdir
from ebml_jax.serving.model import Model


def fit(
    table: Rows,
    *,
    task: str = "",
    target: str | Sequence[str],
    workdir: str | os.PathLike[str] | None = None,
    inputs: Sequence[str] = (),
    time: str = "",
    target_kind: str = "",
    learner: str = "",
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Trains, calibrates and evaluates a model on a table of many tasks, with the config `table`.

    Args:
        table: A DataFrame, a CSV, TSV or Parquet file, or a folder of such files.
        task: The column that names each row's task. Leave it out if each file is one task.
        target: The column to predict, or a list of them.
        workdir: Where the model and its report are kept, and from where the same call resumes. With None,
            they are kept in the model alone, until `save` is called.
        inputs: The columns to predict from; by default all the others.
        time: A column that orders each task's rows, to forecast its later rows from its earliest.
        target_kind: "number", "positive", "count" or "class"; by default the labels tell.
        learner: Another learner than the default, such as "ebml_st_maml".
        settings: Other config keys, such as {"train.steps": 2000}.
    """
    from_file = isinstance(table, str | os.PathLike)
    own = _keys(task, target, inputs, time, target_kind, settings)
    config = update(read_config(f"table:{learner}"), {"data.path": str(table) if from_file else ""} | own)
    passed = [*own, "learner.name"] if learner else list(own)
    with tempfile.TemporaryDirectory() if workdir is None else contextlib.nullcontext(workdir) as folder:
        experiment.train(config, folder, rows=None if from_file else table, passed=passed)
        return cast(Model, open_model(Workdir(folder)))


def fit_unevaluated(
    frame: Rows,
    task: str,
    target: Sequence[str],
    time: str,
    target_kind: str,
    learner: str,
    settings: Mapping[str, Any],
) -> Model:
    """`fit` without metrics, importances and a report, for a caller who scores the model."""
    config = update(read_config(f"table:{learner}"), _keys(task, target, (), time, target_kind, settings))
    with tempfile.TemporaryDirectory() as folder:
        experiment.train_unevaluated(config, folder, frame)
        return cast(Model, open_model(Workdir(folder)))


def _keys(
    task: str,
    target: str | Sequence[str],
    inputs: Sequence[str],
    time: str,
    target_kind: str,
    settings: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Those of the config that the user has set."""
    columns = {"data.task": str(task), "data.target": _joined(target), "data.inputs": _joined(inputs)}
    optional = {"data.time": str(time), "data.target_kind": target_kind}
    return columns | {key: value for key, value in optional.items() if value} | dict(settings or {})


def _joined(names: str | Sequence[str]) -> str:
    """As `data.base.names_in` reads them."""
    texts = map(str, [names] if isinstance(names, str | int) else names)
    return ",".join('"' + text.replace('"', '""') + '"' if {",", '"'} & set(text) else text for text in texts)
