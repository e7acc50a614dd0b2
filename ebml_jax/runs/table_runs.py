"""A table from its rows to a model, and with a work directory to its report."""

import functools
import logging
import platform
import tempfile
from collections.abc import Collection
from typing import TYPE_CHECKING

import joblib
from ml_collections import ConfigDict

from ebml_jax.config_keys import AUTOMATIC, CLOSED_FORM, FOR_MOLECULES, PLACE_KEYS, flatten, update
from ebml_jax.errors import UserError, require_range
from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.files import as_npz, fingerprint
from ebml_jax.runs import closed_form
from ebml_jax.runs.fitted_table import FittedTable
from ebml_jax.runs.folder import Folder, as_json, description
from ebml_jax.runs.loading import Snapshot, Unsaved
from ebml_jax.runs.options import with_absolute_paths
from ebml_jax.serving.run_files import CONFIG, PROCESS
from ebml_jax.tables.adapting import Auto
from ebml_jax.tables.cross_fitting import CrossFit
from ebml_jax.tables.model import Model
from ebml_jax.tables.process.model import Process
from ebml_jax.tables.reading.recipe import TableRecipe
from ebml_jax.tables.rows import SplitTable
from ebml_jax.tables.settings import section_of

if TYPE_CHECKING:
    from ebml_jax.tables.reading.sources import Rows

_log = logging.getLogger(__name__)


def run(
    config: ConfigDict, folder: Folder, rows: "Rows | None" = None, passed: Collection[str] = ()
) -> dict[str, float]:
    """Fits or resumes the model in `folder`, and writes its report. Returns the metrics.

    `rows` stand in for the table at `data.path`. `passed` are the keys that the user has set.
    """
    spans_hosts = "runtime" in config and (config.runtime.cluster or config.runtime.coordinator)
    if spans_hosts or folder.learner() not in ("", CLOSED_FORM):
        from ebml_jax.runs import trained_tables

        config = trained_tables.joined_and_resumed(config, folder, passed)
    config, table = _read(config, rows, passed)
    if config.learner.name != CLOSED_FORM:
        from ebml_jax.runs import trained_tables

        return trained_tables.run(config, table, folder, passed)
    if spans_hosts:
        from ebml_jax.training.mesh import on_leader

        return on_leader(lambda: _run_closed_form(config, table, folder)) or {}
    return _run_closed_form(config, table, folder)


def _run_closed_form(config: ConfigDict, table: SplitTable, folder: Folder) -> dict[str, float]:
    def require_same_run() -> None:
        folder.require_settings(flatten(config), PLACE_KEYS)
        folder.require_same_data(fingerprint(table.identity()))
        folder.require_same_rows(table)

    require_same_run()  # Before the lock, whose file would be left in a folder that is not ours.
    with folder.lock():
        require_same_run()
        _tell(table)
        folder.write(CONFIG, _described(config, table))
        folder.keep_rows(table.held)
        if not (folder.path / PROCESS).exists():
            folder.write(PROCESS, as_npz(_fit(config, table).to_arrays()))
        return _fitted(config, table, closed_form.stored_process(folder)).write(folder)


def in_memory(config: ConfigDict, rows: "Rows | None", passed: Collection[str]) -> Model:
    """The model alone. Its report is made only if it is saved."""
    config, table = _read(config, rows, passed)
    if config.learner.name == CLOSED_FORM:
        _tell(table)
        process = _fit(config, table)
        fitted = _fitted(config, table, process)
        snapshot = Snapshot(0, {PROCESS: as_npz(process.to_arrays()), CONFIG: _described(config, table)})
    else:
        from ebml_jax.runs import trained_tables

        with tempfile.TemporaryDirectory() as checkpoints:
            fitted, snapshot = trained_tables.unreported(config, table, Folder(checkpoints))
    snapshot = snapshot.with_files(fitted.model_files())
    origin = Unsaved(snapshot, table.held, lambda: fitted.summary, lambda: fitted.report[2])
    return Model(fitted.engines, config.data.task, origin)


def evaluate(folder: Folder, config: ConfigDict, destination: Folder) -> dict[str, float]:
    """Calibrates and evaluates the model in `folder` again, and writes the results to `destination`."""
    config, table = _read(config, None, ())
    folder.require_same_rows(table, may_be_updated=True)
    if config.learner.name != CLOSED_FORM:
        from ebml_jax.runs import trained_tables

        return trained_tables.evaluate(config, table, folder, destination)
    folder.require_same_data(fingerprint(table.identity()))
    with destination.for_results(config.to_dict()):
        return _fitted(config, table, closed_form.stored_process(folder)).write(destination)


def settled(config: ConfigDict, has_molecules: bool, passed: Collection[str] = ()) -> ConfigDict:
    """With the learner that the default comes to."""
    if config.learner.name != AUTOMATIC:
        return config
    if not has_molecules:
        return closed_form.narrowed(config, passed)
    from ebml_jax.config import read_config

    return update(read_config(f"table:{FOR_MOLECULES}"), flatten(config) | {"learner.name": FOR_MOLECULES})


def _read(config: ConfigDict, rows: "Rows | None", passed: Collection[str]) -> tuple[ConfigDict, SplitTable]:
    # A bad setting is refused before the table is read.
    require_range("", 0, 2**31 - 1, seed=config.seed)
    section_of(config, "eval", Evaluation)
    section_of(config, "auto", Auto)
    table = section_of(config, "data", TableRecipe).read(rows)
    config = settled(config, bool(table.schema.bits), passed)
    if table.schema.weights and config.learner.name != CLOSED_FORM:
        raise UserError(f"Only the default model takes row weights, and this one is {config.learner.name}.")
    return with_absolute_paths(config), table


def _tell(table: SplitTable) -> None:
    for note in table.notes:
        _log.info("%s", note)
    for warning in table.warnings:
        _log.warning("Warning: %s", warning)


def _described(config: ConfigDict, table: SplitTable) -> bytes:
    machine = f"{joblib.cpu_count()} {platform.machine()} cores"
    return as_json(description(config.to_dict(), table.schema, fingerprint(table.identity()), machine))


def _fit(config: ConfigDict, table: SplitTable) -> Process:
    from ebml_jax.numerics.compiling import quick_tracing
    from ebml_jax.tables.process.fitting import fit_process

    with quick_tracing():
        return fit_process(table, config.seed)


def _fitted(config: ConfigDict, table: SplitTable, process: Process) -> FittedTable:
    engine = functools.partial(closed_form.engine, config, process)
    return FittedTable(config, table, CrossFit(process, table.folds), engine, [closed_form.ABOUT])
