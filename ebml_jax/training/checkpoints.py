"""Orbax checkpoints. They hold plain arrays and JSON, so they restore on any devices and run no code."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from ebml_jax.energy.params import MARGIN, Params
from ebml_jax.errors import UserError, as_user_error
from ebml_jax.files import Checksums, Damaged, files_in
from ebml_jax.learners.profiles import recalls_labels
from ebml_jax.task import PyTree
from ebml_jax.training.step import TrainState

KEPT = 2
"""Training can go on from the one before a damaged checkpoint."""

History = list[dict[str, float]]
_log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    state: TrainState
    model: Params
    """The parameters that `train.keep` selects, with their margin."""
    history: History
    """One record for each validation so far."""


class Checkpoints:
    """The folder `checkpoints/` of a work directory. Only the leader uses it."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, newest first."""
        if not self.folder.exists():
            return []
        closed = f"Cannot read {self.folder}; ask its owner for `ebml-jax save --norows`, or for permission."
        with as_user_error(closed, PermissionError), self._manager(read_only=True) as manager:
            return sorted(manager.all_steps(), reverse=True)

    def save(self, checkpoint: Checkpoint) -> None:
        state, model, history = checkpoint
        margin = np.asarray(model.prior_energy[MARGIN])
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_path(state)),
            model=ocp.args.StandardSave(model.without_margin()._asdict() | {MARGIN: margin}),
            history=ocp.args.JsonSave({"records": history}),
        )
        step = int(state.step)
        try:
            if recalls_labels(model) and "://" not in str(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                Path(self.folder).chmod(0o700)
            self._set_aside([saved for saved in self.steps() if saved >= step])
            with self._manager(max_to_keep=KEPT, cleanup_tmp_directories=True) as manager:
                manager.save(step, args=items, force=True)
            Checksums(self.folder / str(step)).begin(files_in(self.folder / str(step)))
        except (OSError, ValueError) as error:
            cure = "Earlier ones are intact; free some space, and run the same command to resume."
            problem = f"Cannot write a checkpoint to {self.folder} ({_first_line(error)})"
            raise UserError(f"{problem}. {cure}") from error

    def restore(self, template: TrainState) -> Checkpoint | None:
        """The newest checkpoint that can be read, or None if there is none yet."""
        steps = self.steps()
        for step in steps:
            try:
                model, history, _ = self._read_model(step)
                stored = self._read(step, state=ocp.args.StandardRestore()).state
                leaves = [np.asarray(stored[name]) for name in _by_path(template)]
                return Checkpoint(jax.tree.unflatten(jax.tree.structure(template), leaves), model, history)
            except Exception as error:  # Orbax reports a damaged file with any type of exception.
                _log.warning("Warning: cannot read the checkpoint of step %d (%s).", step, _first_line(error))
        if steps:
            cure = "copy it again, or use a new --workdir"
            raise UserError(f"No checkpoint in {self.folder} can be read; {cure}.")
        return None

    def restore_model(self) -> tuple[Params, History, int]:
        """The newest model, its history and its step. An older one would silently give other answers."""
        if not (steps := self.steps()):
            raise UserError(f"{self.folder.parent} has no checkpoint yet; run its training command first.")
        try:
            return self._read_model(steps[0])
        except PermissionError as error:
            raise UserError(f"Cannot read {self.folder}; check its permissions.") from error
        except Exception as error:
            problem = f"The checkpoint {self.folder / str(steps[0])} is damaged ({_first_line(error)})"
            raise UserError(f"{problem}. Copy it again, or run its training command again.") from error

    def _set_aside(self, steps: list[int]) -> None:
        """The run fell back from these. The fault may have been a passing one, so they are not deleted."""
        for step in steps:
            aside = self.folder / f"unreadable_{time.strftime('%Y-%m-%dT%H-%M-%S')}"
            aside.mkdir(exist_ok=True)
            # A bucket has no empty folder to move into, and Orbax clears away one that lacks this file.
            (aside / "commit_success.txt").write_text("")
            (self.folder / str(step)).rename(aside / str(step))

    def _read_model(self, step: int) -> tuple[Params, History, int]:
        _verify(self.folder / str(step))
        items = self._read(step, model=ocp.args.StandardRestore(), history=ocp.args.JsonRestore())
        params = Params(*(items.model[name] for name in Params._fields))
        return params.with_margin(np.asarray(items.model[MARGIN])), items.history["records"], step

    def _read(self, step: int, **items: Any) -> Any:
        with self._manager(read_only=True) as manager:
            return manager.restore(step, args=ocp.args.Composite(**items))

    @contextlib.contextmanager
    def _manager(self, read_only: bool = False, **options: Any) -> Iterator[ocp.CheckpointManager]:
        if not read_only:
            self.folder.mkdir(parents=True, exist_ok=True)
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        # Orbax warns of things that are as they should be here, such as a restore without a target.
        # Its asyncio tasks would each log a traceback for one damaged file.
        with _silenced("absl"), _silenced("asyncio"):
            options |= {"create": False, "read_only": read_only, "enable_async_checkpointing": False}
            settings = ocp.CheckpointManagerOptions(multiprocessing_options=alone, **options)
            with ocp.CheckpointManager(self.folder, options=settings) as manager:
                yield manager


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    log = logging.getLogger(name)
    disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = disabled


def _verify(folder: epath.Path) -> None:
    """Before Orbax reads anything."""
    checksums = Checksums(folder)
    for name in sorted(checksums.names()):
        try:
            checksums.read(name)
        except (Damaged, FileNotFoundError) as error:
            raise ValueError(f"{name} does not match its checksum") from error


def _by_path(tree: PyTree) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:160]
