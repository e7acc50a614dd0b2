"""A table with a trained learner. Each cross-fitted member is an ordinary run of the trainer."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection, Iterator
from typing import cast

import jax
from ml_collections import ConfigDict

from ebml_jax.config import build
from ebml_jax.data.table import Table
from ebml_jax.errors import UserError
from ebml_jax.learners.deep_mixed import confirmed_parts
from ebml_jax.learners.profiles import recalls_labels, without_labels
from ebml_jax.numerics.compiling import quick_tracing
from ebml_jax.numerics.keys import new_key
from ebml_jax.runs.experiment import claimed, resumed
from ebml_jax.runs.fitted_table import FittedTable
from ebml_jax.runs.folder import Folder
from ebml_jax.runs.hosts import told_by_leader
from ebml_jax.runs.loading import Snapshot
from ebml_jax.runs.trained_models import TrainedModel, holds_stacked_members
from ebml_jax.runs.workdir import Workdir
from ebml_jax.serving.run_files import CALIBRATION_WITHOUT_ROWS
from ebml_jax.tables.calibrating import calibrate
from ebml_jax.tables.cross_fitting import CrossFit
from ebml_jax.tables.rows import SplitTable
from ebml_jax.tables.trained import TrainedPredictor
from ebml_jax.training.mesh import on_leader
from ebml_jax.training.runtime import Runtime, restoring_precision
from ebml_jax.training.settings import steps_for

_log = logging.getLogger(__name__)


@restoring_precision()
def joined_and_resumed(config: ConfigDict, folder: Folder, passed: Collection[str]) -> ConfigDict:
    """The config that all processes read the table by."""
    build(Runtime(), config.get("runtime", {}), "runtime").start()
    return resumed(config, Workdir(folder.path), passed)


def run(config: ConfigDict, table: SplitTable, folder: Folder, passed: Collection[str]) -> dict[str, float]:
    with _trained(config, table, Workdir(folder.path), passed) as workdir:
        return on_leader(lambda: _fitted(workdir.read().config, table, workdir).write(workdir)) or {}


def unreported(config: ConfigDict, table: SplitTable, folder: Folder) -> tuple[FittedTable, Snapshot]:
    """Trains in a folder that will not last."""
    with _trained(config, table, Workdir(folder.path), ()) as workdir:
        fitted = _fitted(workdir.read().config, table, workdir)
        return fitted, Snapshot.of(workdir, fitted.step, TrainedModel.read(workdir).checkpoints)


@restoring_precision()
def evaluate(config: ConfigDict, table: SplitTable, folder: Folder, destination: Folder) -> dict[str, float]:
    build(Runtime(), config.runtime, "runtime").start()
    folder.require_same_data(build(Table(), config.data, "data").splits(table).fingerprint())
    with on_leader(lambda: destination.for_results(config.to_dict())) or contextlib.nullcontext():
        return on_leader(lambda: _fitted(config, table, Workdir(folder.path)).write(destination)) or {}


@contextlib.contextmanager
def _trained(
    config: ConfigDict, table: SplitTable, folder: Workdir, passed: Collection[str]
) -> Iterator[Workdir]:
    """Trains or resumes each member, and keeps the folder locked."""
    data, is_stacked = (
        build(Table(), config.data, "data"),
        told_by_leader(lambda: holds_stacked_members(folder)),
    )
    if is_stacked:
        on_leader(
            lambda: _require_finished(folder, config.train.steps or steps_for(len(table.parts["train"].x)))
        )
    load_data = functools.partial(data.splits, table)
    with (
        restoring_precision(),
        quick_tracing(),
        claimed([(config, folder)], load_data, passed, lambda: folder.require_same_rows(table)) as (
            experiment,
        ),
    ):
        on_leader(lambda: folder.keep_rows(table.held))
        if table.folds is None:
            experiment.loop(folder.path).run(new_key(config.seed))
        elif not is_stacked:
            for member in range(data.folds):
                _log.info("Member %d of %d:", member + 1, data.folds)
                loop = experiment.on(data.splits(table, member)).loop(folder.path / "folds" / str(member))
                loop.run(jax.random.fold_in(new_key(config.seed), member))
        yield folder


def _require_finished(folder: Workdir, steps: int) -> None:
    """The trainer cannot continue members that an earlier release trained side by side."""
    stored, (step, *_) = folder.read(), [*folder.checkpoints()[0].steps(), 0]
    if folder.calibration(stored).by_size.step != step or steps > stored.config.train.steps:
        problem = f"{folder.path} was begun by an earlier release, and its training cannot be continued"
        raise UserError(f"{problem}; fit again in a new --workdir.")


class _TrainedTable(FittedTable):
    def model_files(self) -> dict[str, bytes]:
        """A model that recalls training labels is handed on without them, and then needs wider intervals.

        Its p-values stay as they are, because a support set is judged without those labels.
        """
        predictor = cast(TrainedPredictor, self.fit.predictor)
        if not any(map(recalls_labels, predictor.trained)):
            return super().model_files()
        forgetful = dataclasses.replace(predictor, trained=tuple(map(without_labels, predictor.trained)))
        settings = dataclasses.replace(self.evaluator.settings, task_energy=False)
        wider = calibrate(self.table, CrossFit(forgetful, self.fit.folds), settings, self.step).calibration
        own = self.calibrated.calibration
        by_size = own.by_size._replace(widths=wider.by_size.widths, empty_widths=wider.by_size.empty_widths)
        without_rows = own._replace(by_size=by_size, errors=wider.errors)
        return {CALIBRATION_WITHOUT_ROWS: without_rows.to_bytes()} | super().model_files()


def _fitted(config: ConfigDict, table: SplitTable, folder: Workdir) -> FittedTable:
    model = TrainedModel.read(folder, config)
    predictor = model.predictor(table.schema)
    about = [f"The model is {config.learner.name}, after step {model.step:,} of {config.train.steps:,}."]
    about += confirmed_parts(predictor.programs.method.learner, [each.learner for each in model.members])
    return _TrainedTable(
        config, table, CrossFit(predictor, table.folds), model.engine, about, model.step, model.history
    )
