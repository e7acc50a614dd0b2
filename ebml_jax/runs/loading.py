"""Opening a work directory as a model, and writing it again. Pickles name `Snapshot` at this path."""

import dataclasses
import io
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from etils import epath

from ebml_jax.columns.schema import Schema
from ebml_jax.config_keys import CLOSED_FORM
from ebml_jax.errors import UserError, as_user_error
from ebml_jax.evaluation.importance import Importance
from ebml_jax.files import Damaged, as_npz, files_in, write_file
from ebml_jax.runs import closed_form
from ebml_jax.runs.folder import UNREADABLE, Folder, as_json
from ebml_jax.runs.handing_on import handed_on
from ebml_jax.serving.run_files import CONFIG, FILES, IMPORTANCE, PARAMETERS, PROCESS, RESULTS, ROWS, SUMMARY
from ebml_jax.tables.held_rows import HeldRows
from ebml_jax.tables.model import Model

if TYPE_CHECKING:
    from ebml_jax.serving.classifier import Classifier

_log = logging.getLogger(__name__)


def load(workdir: str | os.PathLike[str]) -> "Model | Classifier":
    """Opens the model of a work directory. It needs no training data, and runs no code from it."""
    folder = Folder(workdir)
    if folder.learner() == CLOSED_FORM:
        return closed_form.open_model(folder, Snapshot.of(folder))
    from ebml_jax.runs.trained_models import TrainedModel  # Only a trained model needs JAX.
    from ebml_jax.runs.workdir import Workdir

    trained = TrainedModel.read(Workdir(workdir))
    return trained.open(Workdir(workdir), Snapshot.of(folder, trained.step, trained.checkpoints))


@dataclasses.dataclass(frozen=True, repr=False)
class Snapshot:
    """A work directory in memory, so that a model outlives its folder, and further training in it."""

    step: int
    files: dict[str, bytes]

    @staticmethod
    def of(folder: Folder, step: int = 0, checkpoints: Sequence[epath.Path] = ()) -> "Snapshot":
        root = folder.path
        events = (file for each in checkpoints for file in each.parent.parent.glob("events.*"))
        files = dict(_read_files(folder))
        for file in (file for path in (*checkpoints, *events) for file in files_in(path)):
            with as_user_error(f"Cannot read {file}; check its permissions, or copy it again.", OSError):
                files[file.relative_to(root).as_posix()] = file.read_bytes()
        return Snapshot(step, files)

    def with_files(self, files: dict[str, bytes]) -> "Snapshot":
        return Snapshot(self.step, self.files | files)

    def save(self, workdir: str | os.PathLike[str]) -> None:
        folder = Folder(workdir)
        with folder.lock():
            present = {name for name in {*FILES, *self.files} if (folder.path / name).exists()}
            patterns = "checkpoints/*", "folds/*/checkpoints/*"
            steps = [
                int(path.name) for each in patterns for path in folder.path.glob(each) if path.name.isdigit()
            ]
            if max(steps, default=self.step) != self.step or any(
                self._differs(folder, name) for name in present
            ):
                raise UserError(f"{folder.path} holds another run; save to a new folder.")
            # A molecule model's checkpoints may hold labels.
            has_molecules = Schema.from_json(json.loads(self.files[CONFIG])["schema"]).bits > 0
            for name in sorted(self.files.keys() - present - {*FILES}):
                write_file(folder.path / name, self.files[name], private=has_molecules)
            # Without config.json a folder is not taken for a work directory, so that file comes last.
            folder.adopt(present & {*FILES})
            for name in (name for name in FILES if name in self.files.keys() - present):
                folder.write(name, self.files[name])

    def _differs(self, folder: Folder, name: str) -> bool:
        return (folder.path / name).is_dir() or (folder.path / name).read_bytes() != self.files.get(name)

    def open(self) -> "Model | Classifier":
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            return load(folder)

    def importance(self) -> list[dict[str, Any]]:
        cure = "run `ebml-jax eval --workdir=FOLDER` on its work directory, or the same `ebml_jax.fit` again"
        if IMPORTANCE not in self.files:
            raise UserError(f"The importances of this model's inputs have not been measured; {cure}.")
        with as_user_error(f"{IMPORTANCE} is damaged; {cure}.", ValueError, TypeError, KeyError):
            return [Importance(**record)._asdict() for record in json.loads(self.files[IMPORTANCE])]

    def summary(self) -> dict[str, Any] | None:
        with as_user_error(f"{SUMMARY} is damaged; run `ebml-jax eval` on its work directory.", ValueError):
            return json.loads(self.files[SUMMARY]) if SUMMARY in self.files else None

    def held_rows(self) -> HeldRows | None:
        if ROWS not in self.files:
            return None
        with as_user_error(f"{ROWS} is damaged; copy it again, or fit again.", *UNREADABLE):
            return HeldRows.from_arrays(np.load(io.BytesIO(self.files[ROWS]), allow_pickle=False))

    def with_rows(self, held: HeldRows) -> "Unsaved":
        return Unsaved(self, held, self.summary, dict)

    def without_rows(self) -> Model:
        files, step = self.files, self.step
        if PROCESS not in files and PARAMETERS not in files:
            from ebml_jax.runs.trained_models import without_training

            with tempfile.TemporaryDirectory() as folder:
                self.save(folder)
                files, step = without_training(folder, files), 0
        return cast(Model, Snapshot(step, handed_on(files)).open())


@dataclasses.dataclass(frozen=True, repr=False)
class Unsaved:
    """A work directory that is not written yet. Its slow parts are made when they are first needed."""

    snapshot: Snapshot
    held: HeldRows | None
    summary: Callable[[], dict[str, Any] | None]
    report: Callable[[], dict[str, bytes]]

    def save(self, workdir: str | os.PathLike[str]) -> None:
        self.unreported().with_files(self.report()).save(workdir)

    def importance(self) -> list[dict[str, Any]]:
        return self.snapshot.importance()

    def held_rows(self) -> HeldRows | None:
        return self.held

    def with_rows(self, held: HeldRows) -> "Unsaved":
        return dataclasses.replace(self, held=held)

    def without_rows(self) -> Model:
        return dataclasses.replace(self, held=None).unreported().without_rows()

    def unreported(self) -> Snapshot:
        rows = {ROWS: as_npz(self.held.to_arrays())} if self.held else {}
        summary = self.summary()
        return self.snapshot.with_files(rows | ({SUMMARY: as_json(summary)} if summary else {}))

    def __reduce__(self) -> tuple:
        snapshot = self.unreported()
        return Snapshot, (snapshot.step, snapshot.files)


def _read_files(folder: Folder) -> Iterator[tuple[str, bytes]]:
    """A result that cannot be read is left out, since the model answers without it."""
    if ROWS in folder.checksums.names() and not (folder.path / ROWS).exists():
        _log.warning("Warning: %s has been removed, so every task is taken to be new.", folder.path / ROWS)
    for name in (name for name in FILES if (folder.path / name).exists()):
        try:
            yield name, folder.read_file(name)
        except Damaged:
            if name not in RESULTS:
                raise
            _log.warning("Warning: %s does not match its checksum, and is left out.", folder.path / name)
        except OSError as error:
            if name not in RESULTS:
                cure = "ask its owner for permission, or for a copy by `ebml-jax save --norows`"
                raise UserError(f"Cannot read {folder.path / name} ({error.strerror}); {cure}.") from error
