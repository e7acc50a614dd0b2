"""A table with a trained learner. Each cross-fitted member is an ordinary run of the trainer."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator

import jax
from ml_collections import ConfigDict

from ebml_jax.config import build
from ebml_jax.data.table import Table
from ebml_jax.errors import UserError
from ebml_jax.learners.deep_mixed import confirmed_parts
from ebml_jax.numerics.compiling import quick_tracing
from ebml_jax.numerics.keys import new_key
from ebml_jax.runs.experiment import claimed
from ebml_jax.runs.fitted_table import FittedTable
from ebml_jax.runs.folder import Folder
from ebml_jax.runs.loading import Snapshot
from ebml_jax.runs.trained_models import TrainedModel, holds_stacked_members
from ebml_jax.runs.workdir import Workdir
from ebml_jax.tables.cross_fitting import CrossFit
from ebml_jax.tables.rows import SplitTable
from ebml_jax.training.mesh import on_leader
from ebml_jax.training.runtime import Runtime, restoring_precision

_log = logging.getLogger(__name__)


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
    with on_leader(destination.lock) or contextlib.nullcontext():
        return on_leader(lambda: _fitted(config, table, Workdir(folder.path)).write(destination)) or {}


@contextlib.contextmanager
def _trained(
    config: ConfigDict, table: SplitTable, folder: Workdir, passed: Collection[str]
) -> Iterator[Workdir]:
    """Trains or resumes each member, and keeps the folder locked."""
    data, is_stacked = build(Table(), config.data, "data"), holds_stacked_members(folder)
    if is_stacked:
        _require_finished(folder, config)
    load_data = functools.partial(data.splits, table)
    with (
        restoring_precision(),
        quick_tracing(),
        claimed([(config, folder)], load_data, passed) as (experiment,),
    ):
        if table.folds is None:
            experiment.loop(folder.path).run(new_key(config.seed))
        elif not is_stacked:
            for member in range(data.folds):
                _log.info("Member %d of %d:", member + 1, data.folds)
                loop = experiment.on(data.splits(table, member)).loop(folder.path / "folds" / str(member))
                loop.run(jax.random.fold_in(new_key(config.seed), member))
        yield folder


def _require_finished(folder: Workdir, config: ConfigDict) -> None:
    """The trainer cannot continue members that an earlier release trained side by side."""
    stored, (step, *_) = folder.read(), [*folder.checkpoints()[0].steps(), 0]
    if folder.calibration(stored).by_size.step != step or config.train.steps > stored.config.train.steps:
        problem = f"{folder.path} was begun by an earlier release, and its training cannot be continued"
        raise UserError(f"{problem}; fit again in a new --workdir.")


def _fitted(config: ConfigDict, table: SplitTable, folder: Workdir) -> FittedTable:
    model = TrainedModel.read(folder, config)
    predictor = model.predictor(table.schema)
    about = [f"The model is {config.learner.name}, after step {model.step:,} of {config.train.steps:,}."]
    about += confirmed_parts(predictor.programs.method.learner, [each.learner for each in model.members])
    return FittedTable(
        config, table, CrossFit(predictor, table.folds), model.engine, about, model.step, model.history
    )
