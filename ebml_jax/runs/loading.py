"""Opening a work directory as a model, and writing it again. Pickles name `Snapshot` at this path."""

import dataclasses
import functools
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from ebml_jax.config import PLACE_KEYS, base_learner, build_inference, flatten
from ebml_jax.data import DATA
from ebml_jax.errors import UserError, as_user_error
from ebml_jax.evaluation.importance import Importance
from ebml_jax.learners import LEARNERS
from ebml_jax.learners.released import Released
from ebml_jax.runs.workdir import BACKBONE, CALIBRATION, IMPORTANCE, OUTPUTS, PROTOCOL, Workdir
from ebml_jax.serving.classifier import Classifier
from ebml_jax.serving.model import Model
from ebml_jax.serving.programs import Programs
from ebml_jax.training.checkpoints import Checkpoints
from ebml_jax.training.runtime import use_compilation_cache

FILES = (BACKBONE, CALIBRATION, IMPORTANCE, PROTOCOL, *OUTPUTS, "config.json")
"""In the order of writing: without the last, a folder is not taken for a work directory."""

_log = logging.getLogger(__name__)


def load(workdir: str | os.PathLike[str]) -> Model | Classifier:
    """Opens the last checkpoint of a work directory. It needs no training data, and runs no code from it."""
    use_compilation_cache()
    return open_model(Workdir(workdir))


def open_model(folder: Workdir) -> Model | Classifier:
    stored = folder.read()
    trained, _, step = Checkpoints(folder.path / "checkpoints").restore_model()
    model = folder.calibrated(trained, stored)
    calibration = model.calibration
    cure = "Run its training command again, or `ebml-jax eval`."
    if calibration.step < 0:
        message = "Warning: %s is not calibrated, so p-values are NaN and intervals a guess. %s"
        _log.warning(message, folder.path, cure)
    elif calibration.step != step:
        message = "Warning: the model is of step %d, and its calibration of step %d. %s"
        _log.warning(message, step, calibration.step, cure)
    picture, origin = stored.schema.picture, Snapshot.of(folder, step)
    backbone = folder.read_backbone() if picture and picture.backbone != "conv4" else None
    build = functools.partial(build_inference, stored.config, backbone=backbone)
    # A frozen backbone's weights would be constants of the programs.
    programs = Programs(None if backbone else _identity(stored.config, stored.schema.to_json()))
    if picture:
        return Classifier(build(stored.schema), model, picture, backbone, origin, programs)
    return Model(build, model, stored.schema, stored.config.data.get("task"), origin, programs)


def _identity(config: ConfigDict, schema: dict[str, Any]) -> str | None:
    """None for a learner or data that a user has registered, whose code may change unseen."""
    data, learner = DATA[config.data.name], LEARNERS[base_learner(config.learner.name)]
    if issubclass(learner, Released) or any(
        not kind.__module__.startswith("ebml_jax.") for kind in (data, learner)
    ):
        return None
    settings = {key: value for key, value in flatten(config).items() if not key.startswith(PLACE_KEYS)}
    return json.dumps([data.__name__, settings, schema], sort_keys=True)


@dataclasses.dataclass(frozen=True, repr=False)
class Snapshot:
    """A work directory in memory, so that a model outlives its folder, and further training in it."""

    step: int
    files: dict[str, bytes]

    @staticmethod
    def of(folder: Workdir, step: int) -> "Snapshot":
        root = folder.path
        paths = root / "checkpoints" / str(step), *root.glob("events.*"), *(root / name for name in FILES)
        files = {}
        for file in (file for path in paths for file in _files_in(path)):
            with as_user_error(f"Cannot read {file}; check its permissions, or copy it again.", OSError):
                files[file.relative_to(root).as_posix()] = file.read_bytes()
        return Snapshot(step, files)

    def save(self, workdir: str | os.PathLike[str]) -> None:
        folder = Workdir(workdir)
        with folder.lock():
            present = {name for name in {*FILES, *self.files} if (folder.path / name).exists()}
            newest = max(Checkpoints(folder.path / "checkpoints").steps(), default=self.step)
            if newest != self.step or any(self._differs(folder, name) for name in present):
                raise UserError(f"{folder.path} holds another run; save to a new folder.")
            for name, content in self.files.items():
                if name not in present:
                    folder.write(name, content)

    def _differs(self, folder: Workdir, name: str) -> bool:
        return (folder.path / name).is_dir() or (folder.path / name).read_bytes() != self.files.get(name)

    def open(self) -> Model | Classifier:
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            return load(folder)

    def importance(self) -> list[dict[str, Any]]:
        cure = "run `ebml-jax eval --workdir=FOLDER` on its work directory, or the same `ebml_jax.fit` again"
        if IMPORTANCE not in self.files:
            raise UserError(f"The importances of this model's inputs have not been measured; {cure}.")
        with as_user_error(f"{IMPORTANCE} is damaged; {cure}.", ValueError, TypeError, KeyError):
            return [Importance(**record)._asdict() for record in json.loads(self.files[IMPORTANCE])]


def _files_in(path: epath.Path) -> Iterator[epath.Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _files_in(child)
    elif path.exists():
        yield path
