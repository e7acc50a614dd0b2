"""Opening a work directory as a model."""

import functools
import logging
import os

from ebml_jax.config import build_inference
from ebml_jax.runs.workdir import Workdir
from ebml_jax.serving.classifier import Classifier
from ebml_jax.serving.model import Model
from ebml_jax.training.checkpoints import Checkpoints

_log = logging.getLogger(__name__)


def load(workdir: str | os.PathLike[str]) -> Model | Classifier:
    """Opens the last checkpoint of a work directory. It needs no training data, and runs no code from it."""
    folder = Workdir(workdir)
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
    picture = stored.schema.picture
    backbone = folder.read_backbone() if picture and picture.backbone != "conv4" else None
    build = functools.partial(build_inference, stored.config, backbone=backbone)
    if picture:
        return Classifier(build(stored.schema), model, picture, backbone)
    return Model(build, model, stored.schema, stored.config.data.get("task"))
