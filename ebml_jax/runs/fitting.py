"""From a table to a model in one call."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ebml_jax.config_keys import flatten, update
from ebml_jax.runs import table_runs
from ebml_jax.runs.folder import Folder
from ebml_jax.runs.loading import load
from ebml_jax.settings import as_names
from ebml_jax.tables.model import Model
from ebml_jax.tables.reading.sources import Rows
from ebml_jax.tables.settings import closed_form_config


def fit(
    table: Rows,
    *,
    task: str | Sequence[str] = "",
    target: str | Sequence[str],
    workdir: str | os.PathLike[str] | None = None,
    inputs: Sequence[str] = (),
    time: str = "",
    target_kind: str = "",
    weights: str = "",
    learner: str = "",
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Fits and calibrates a model on a table of many tasks, with the config `table`.

    Args:
        table: A DataFrame, a CSV, TSV or Parquet file, or a folder of such files.
        task: The column that names each row's task. Leave it out if each file is one task. For nested
            tasks it is a list, such as ["school", "child"], with the outermost first.
        target: The column to predict, or a list of them.
        workdir: Where the model and its report are kept, and from where the same call resumes. With None,
            nothing is written or drawn until `save` is called.
        inputs: The columns to predict from; by default all the others.
        time: A column that orders each task's rows, to forecast its later rows from its earliest.
        target_kind: "number", "positive", "count", "proportion" or "class"; by default the labels tell.
        weights: A column of row weights. A row of weight w has 1/w of the noise variance, as in lme4.
        learner: A network to train in place of the default, such as "ebml_st_maml".
        settings: Other config keys, such as {"data.ignore": "notes"}.
    """
    from_file = isinstance(table, str | os.PathLike)
    own: dict[str, Any] = {
        "data.task": as_names(task),
        "data.target": as_names(_each(target)),
        "data.inputs": as_names(_each(inputs)),
    }
    optional = {"data.time": str(time), "data.target_kind": target_kind, "data.weights": str(weights)}
    own |= {key: value for key, value in optional.items() if value} | dict(settings or {})
    config = closed_form_config()
    if learner or own.keys() - flatten(config).keys():
        from ebml_jax.config import read_config  # The networks' libraries take seconds to import.

        config = read_config(f"table:{learner}")
    update(config, {"data.path": str(table) if from_file else ""} | own)
    rows, passed = None if from_file else table, [*own, "learner.name"] if learner else list(own)
    if workdir is None:
        return table_runs.in_memory(config, rows, passed)
    table_runs.run(config, Folder(workdir), rows, passed)
    return cast(Model, load(workdir))


def _each(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str | int) else names
