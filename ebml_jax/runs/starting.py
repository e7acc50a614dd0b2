"""Starts any config's run or evaluation. A table goes to its own engine, and other data to the trainer."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from ebml_jax.config_keys import CLOSED_FORM
from ebml_jax.errors import UserError
from ebml_jax.runs import closed_form, table_runs
from ebml_jax.runs.folder import Folder
from ebml_jax.runs.options import Place, for_evaluation

if TYPE_CHECKING:
    from ebml_jax.data import Splits


def train(
    config: ConfigDict,
    workdir: Place,
    load_data: Callable[[], "Splits"] | None = None,
    *,
    passed: Collection[str] = (),
) -> dict[str, float]:
    """Trains or resumes the run in `workdir`, evaluates it and writes its report. Returns the metrics.

    `load_data` gives data that are not in files, in place of those that the config names. `passed` are keys
    that the user has set, whether or not to their defaults.
    """
    if config.data.name == "table" and load_data is None:
        return table_runs.run(config, Folder(workdir), passed=passed)
    from ebml_jax.runs import experiment

    return experiment.train(config, workdir, load_data, passed=passed)


def stored_settings(workdir: Place) -> dict[str, Any]:
    """By their dotted keys, with those that are newer than the run."""
    if (folder := Folder(workdir)).learner() in ("", CLOSED_FORM):
        return folder.stored_settings()
    from ebml_jax.runs.workdir import Workdir

    return Workdir(workdir).stored_settings()


def evaluate(
    workdir: Place, overrides: Mapping[str, Any] | None = None, output: Place | None = None
) -> dict[str, float]:
    """Calibrates and evaluates the model in `workdir` again, and writes the results there or to `output`."""
    folder, destination = Folder(workdir), Folder(workdir if output is None else output)
    in_place, overrides = destination.path == folder.path, overrides or {}
    if not in_place and destination.holds_run:
        raise UserError(f"--output {destination.path} holds another run; choose a new folder.")
    if folder.learner() == CLOSED_FORM:
        stored, overrides = closed_form.stored_config(folder), closed_form.own_keys(overrides, overrides)
        return table_runs.evaluate(folder, for_evaluation(stored, overrides, in_place), destination)
    from ebml_jax.runs import experiment
    from ebml_jax.runs.workdir import Workdir
    from ebml_jax.training.runtime import Runtime

    stored = Workdir(workdir).read().config
    # How the run was spread over machines says nothing about this call.
    stored.runtime.update(dataclasses.asdict(Runtime(stored.runtime.micro_batch)))
    config = for_evaluation(stored, overrides, in_place)
    if config.data.name == "table":
        return table_runs.evaluate(folder, config, destination)
    return experiment.evaluate(Workdir(workdir), config, Workdir(destination.path))
