"""Opening a trained run's checkpoints as the model that users hold."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping

import jax
from etils import epath
from flax import serialization
from ml_collections import ConfigDict

from ebml_jax.columns.schema import Schema
from ebml_jax.config import build_data, build_inference
from ebml_jax.energy.params import Params
from ebml_jax.errors import UserError
from ebml_jax.inference.answer import Calibrated, Inference
from ebml_jax.learners.profiles import recalls_labels
from ebml_jax.migrations.stacked_members import unstacked
from ebml_jax.runs.folder import FORMAT_VERSION, as_json
from ebml_jax.runs.method_engines import method_engine, table_engine
from ebml_jax.runs.workdir import Workdir
from ebml_jax.serving.classifier import Classifier
from ebml_jax.serving.run_files import CALIBRATION, CALIBRATION_WITHOUT_ROWS, CONFIG, PARAMETERS
from ebml_jax.tables.adapting import Auto
from ebml_jax.tables.calibration import TableCalibration
from ebml_jax.tables.engine import Engine, Engines
from ebml_jax.tables.model import Model, TableOrigin
from ebml_jax.tables.settings import section_of
from ebml_jax.tables.trained import Programs, TrainedPredictor
from ebml_jax.training.checkpoints import History


def _cross_fits(config: ConfigDict) -> bool:
    return config.data.name == "table" and build_data(config).cross_fits  # type: ignore[attr-defined]


def holds_stacked_members(folder: Workdir) -> bool:
    return folder.holds_run and (folder.path / "checkpoints").exists() and _cross_fits(folder.read().config)


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    config: ConfigDict
    members: tuple[Params, ...]
    history: History
    """That of the first member."""
    step: int
    """That of the member that has trained longest."""
    checkpoints: list[epath.Path]
    """The folders that were read."""

    @staticmethod
    def read(folder: Workdir, config: ConfigDict | None = None) -> "TrainedModel":
        """`config` stands in for the stored one."""
        config, stores = config or folder.read().config, folder.checkpoints()
        if (folder.path / PARAMETERS).exists():
            stored = serialization.msgpack_restore(folder.read_file(PARAMETERS))
            handed_on = tuple(Params(**member) for member in stored["members"])
            return TrainedModel(config, jax.device_put(handed_on), [], stored["step"], [])
        members, histories, steps = zip(*(each.restore_model() for each in stores), strict=True)
        if holds_stacked_members(folder):
            members = tuple(unstacked(members[0], config.data.folds))
        if _cross_fits(config) and len(members) < config.data.folds:
            raise UserError(
                f"{folder.path} has not trained all its members yet; run its training command again."
            )
        paths = [store.folder / str(step) for store, step in zip(stores, steps, strict=True)]
        return TrainedModel(config, jax.device_put(members), histories[0], max(steps), paths)

    @functools.cached_property
    def inference(self) -> Callable[[Schema], Inference]:
        return functools.cache(functools.partial(build_inference, self.config))

    @functools.cached_property
    def predictor(self) -> Callable[[Schema], TrainedPredictor]:
        @functools.cache
        def predictor(schema: Schema) -> TrainedPredictor:
            programs = Programs(self.inference(schema).method, schema.bits)
            return TrainedPredictor(programs, self.members, centred=_cross_fits(self.config))

        return predictor

    def engine(self, calibration: TableCalibration, schema: Schema, seed: int) -> Engine:
        """By the answer for tables."""
        predictor = dataclasses.replace(self.predictor(schema), seed=seed)
        return table_engine(predictor, calibration, schema, section_of(self.config, "auto", Auto))

    def open(self, folder: Workdir, origin: TableOrigin) -> Model | Classifier:
        stored = folder.read()
        calibration, picture = folder.calibration(stored), stored.schema.picture
        if int(calibration.by_size.step) != self.step:
            problem = f"{folder.path} is not calibrated for its last checkpoint, of step {self.step:,}"
            raise UserError(f"{problem}; finish it by its training command, or run `ebml-jax eval`.")
        model = Calibrated(self.members[0], calibration.by_size)
        if picture:
            backbone = folder.read_backbone() if picture.backbone != "conv4" else None
            inference = build_inference(self.config, stored.schema, backbone)
            return Classifier(inference, model, picture, backbone, folder.temperatures(), origin)
        is_table = self.config.data.name == "table" or calibration.alarm is not None
        by_method = functools.cache(lambda schema: method_engine(self.inference(schema), model))

        def engine(schema: Schema, seed: int) -> Engine:
            return self.engine(calibration, schema, seed) if is_table else by_method(schema)(schema, seed)

        return Model(Engines(engine, stored.schema), self.config.data.get("task"), origin)


def without_training(workdir: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The `files` of this folder, with the bare parameters in place of its checkpoints."""
    model = TrainedModel.read(Workdir(workdir))
    members = [
        member._replace(learner={name: part for name, part in member.learner.items() if name != "memory"})
        if isinstance(member.learner, dict)
        else member
        for member in jax.device_get(model.members)
    ]
    parameters = {"members": [member._asdict() for member in members], "step": model.step}
    own = {
        PARAMETERS: serialization.msgpack_serialize(parameters),
        CONFIG: as_json(json.loads(files[CONFIG]) | {"format_version": FORMAT_VERSION}),
    }
    if not any(map(recalls_labels, model.members)):
        return {**files, **own}
    if CALIBRATION_WITHOUT_ROWS not in files:
        problem = "This model recalls its training labels, and its intervals would be too narrow without them"
        raise UserError(f"{problem}; run `ebml-jax eval` on its work directory, which calibrates for that.")
    # Its metrics, importances and verdict were measured with the labels, and so no longer hold.
    return own | {CALIBRATION: files[CALIBRATION_WITHOUT_ROWS]}
