"""Orbax checkpoints. They hold plain arrays and JSON, so they restore on any devices and run no code."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from ebml_jax.energy.params import MARGIN, Params
from ebml_jax.errors import UserError
from ebml_jax.task import PyTree
from ebml_jax.training.step import TrainState

KEPT = 2
"""A damaged checkpoint can fall back on the one before."""

History = list[dict[str, float]]
Restored = TypeVar("Restored")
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
        with self._manager(read_only=True) as manager:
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
            self._set_aside([saved for saved in self.steps() if saved >= step])
            with self._manager(max_to_keep=KEPT, cleanup_tmp_directories=True) as manager:
                manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:
            cure = "Earlier ones are intact; free some space, and run the same command to resume."
            problem = f"Cannot write a checkpoint to {self.folder} ({_first_line(error)})"
            raise UserError(f"{problem}. {cure}") from error

    def restore(self, template: TrainState) -> Checkpoint | None:
        """The newest checkpoint that can be read, or None if there is none yet."""

        def read(step: int) -> Checkpoint:
            stored = self._read(step, state=ocp.args.StandardRestore()).state
            leaves = [np.asarray(stored[name]) for name in _by_path(template)]
            model, history, _ = self._read_model(step)
            return Checkpoint(jax.tree.unflatten(jax.tree.structure(template), leaves), model, history)

        return self._newest(read)

    def restore_model(self) -> tuple[Params, History, int]:
        """The model of the newest checkpoint that can be read, its history and its step."""
        restored = self._newest(self._read_model)
        if restored is None:
            raise UserError(f"{self.folder.parent} has no checkpoint yet; run its training command first.")
        return restored

    def _set_aside(self, steps: list[int]) -> None:
        """The run fell back from these. The fault may have been a passing one, so they are not deleted."""
        for step in steps:
            aside = self.folder / f"unreadable_{time.strftime('%Y-%m-%dT%H-%M-%S')}"
            aside.mkdir(exist_ok=True)
            # A bucket has no empty folder to move into, and Orbax clears away one that lacks this file.
            (aside / "commit_success.txt").write_text("")
            (self.folder / str(step)).rename(aside / str(step))

    def _read_model(self, step: int) -> tuple[Params, History, int]:
        items = self._read(step, model=ocp.args.StandardRestore(), history=ocp.args.JsonRestore())
        params = Params(*(items.model[name] for name in Params._fields))
        return params.with_margin(np.asarray(items.model[MARGIN])), items.history["records"], step

    def _read(self, step: int, **items: Any) -> Any:
        with self._manager(read_only=True) as manager:
            return manager.restore(step, args=ocp.args.Composite(**items))

    def _newest(self, read: Callable[[int], Restored]) -> Restored | None:
        steps = self.steps()
        for step in steps:
            try:
                return read(step)
            except Exception as error:  # Orbax reports a damaged file with any type of exception.
                _log.warning("Warning: cannot read the checkpoint of step %d (%s).", step, _first_line(error))
        if steps:
            cure = "copy it again, or use a new --workdir"
            raise UserError(f"No checkpoint in {self.folder} can be read; {cure}.")
        return None

    @contextlib.contextmanager
    def _manager(self, read_only: bool = False, **options: Any) -> Iterator[ocp.CheckpointManager]:
        if not read_only:
            self.folder.mkdir(parents=True, exist_ok=True)
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        # Orbax warns of things that are as they should be here, such as a restore without a target.
        orbax_log = logging.getLogger("absl")
        disabled, orbax_log.disabled = orbax_log.disabled, True
        try:
            options |= {"create": False, "read_only": read_only, "enable_async_checkpointing": False}
            settings = ocp.CheckpointManagerOptions(multiprocessing_options=alone, **options)
            with ocp.CheckpointManager(self.folder, options=settings) as manager:
                yield manager
        finally:
            orbax_log.disabled = disabled


def _by_path(tree: PyTree) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:160]
