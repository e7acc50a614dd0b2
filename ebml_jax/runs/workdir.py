"""The work directory of a trained run."""

import contextlib
import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from ebml_jax.columns.schema import Schema
from ebml_jax.config import read_config
from ebml_jax.config_keys import AUTOMATIC, CLOSED_FORM, PLACE_KEYS, flatten, update
from ebml_jax.data.images import backbone
from ebml_jax.errors import UserError, as_user_error
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.far_off import Limits
from ebml_jax.inference.temperature import Temperatures
from ebml_jax.migrations.former_settings import (
    ASSUMED_LIMITS,
    from_stored,
    inherited_keys,
    inherits_learner,
    with_former_defaults,
)
from ebml_jax.networks.backbone import Frozen
from ebml_jax.runs.folder import UNREADABLE, Folder, description
from ebml_jax.serving.run_files import BACKBONE, CALIBRATION, CONFIG, EVALUATED
from ebml_jax.tables.calibration import TableCalibration
from ebml_jax.training.checkpoints import Checkpoints
from ebml_jax.training.runtime import describe_devices

FREE_KEYS = (*PLACE_KEYS, "train.steps", "train.checkpoint_every", "train.patience", "paper")
"""Keys that may differ when a run resumes."""


class Description(NamedTuple):
    """What config.json says."""

    config: ConfigDict
    schema: Schema
    fingerprint: str


class Workdir(Folder):
    def read(self) -> Description:
        stored = self.read_stored()
        with self._reading():
            config, schema = from_stored(stored["config"]), Schema.from_json(stored["schema"])
            return Description(config, schema, stored["data"])

    def read_settings(self) -> dict[str, Any]:
        """The settings behind this folder's results, by their dotted keys."""
        is_apart = (self.path / EVALUATED).exists() and not self.holds_run
        stored = json.loads(self.read_file(EVALUATED)) if is_apart else self.read_stored()["config"]
        # A learner or data of the user's own may not be registered, and then has no defaults to fill in.
        with contextlib.suppress(UserError):
            stored = from_stored(stored)
        return flatten(stored)

    def calibration(self, stored: Description) -> TableCalibration:
        """An absent one if the run has none yet. Only a table's has more than its part `by_size`."""
        limit = np.float32(ASSUMED_LIMITS.get(stored.config.data.name, 1e4))
        limits = Limits(np.float32(np.inf) if stored.schema.picture else limit, limit)
        if not (self.path / CALIBRATION).exists():
            return TableCalibration(Calibration.absent(stored.schema.target_width, limits))
        with self.arrays(CALIBRATION, "copy it again, or make it anew with `ebml-jax eval`") as arrays:
            return TableCalibration.from_arrays(arrays, limits)

    def temperatures(self) -> Temperatures:
        with self.arrays(CALIBRATION, "copy it again") as arrays:
            return Temperatures.from_arrays(arrays)

    def checkpoints(self) -> list[Checkpoints]:
        """Those of each member of a cross-fitted table, or else the only ones."""
        members = (
            sorted((self.path / "folds").glob("[0-9]")) if (self.path / "folds").exists() else [self.path]
        )
        return [Checkpoints(folder / "checkpoints") for folder in members]

    def stored_settings(self) -> dict[str, Any]:
        """With the defaults of keys that are newer than the run."""
        return super().stored_settings() if self.learner() == CLOSED_FORM else flatten(self.read().config)

    def read_backbone(self) -> Frozen:
        cure = "copy it again, or rerun the training command"
        with as_user_error(f"{self.path / BACKBONE} is missing or damaged; {cure}.", *UNREADABLE):
            return backbone.from_bytes(self.read_file(BACKBONE))

    def resumed(self, config: ConfigDict, passed: Collection[str]) -> ConfigDict:
        """Where the run is older than a default, its own value stands, unless the user has `passed` the key.

        Nothing else is taken from the folder, so a run with other options is refused.
        """
        if self.learner() in ("", CLOSED_FORM):
            return config
        with self._reading():
            written = self.read_stored()
            if config.learner.name == AUTOMATIC and inherits_learner(written):
                config = _with_learner(config, self.learner(), passed)
            return with_former_defaults(config, written, passed)

    def require_same_run(self, config: ConfigDict) -> None:
        """Refuses a directory that holds anything but an earlier part of the run that `config` describes."""
        new = flatten(config)
        self.require_settings(new, FREE_KEYS)
        reached = max((step for each in self.checkpoints() for step in each.steps()), default=0)
        if 0 < new["train.steps"] < reached:
            rule = "train.steps can be raised but not lowered below that"
            cure = "Pass that number, or use a new --workdir"
            raise UserError(f"{self.path} holds a run of {reached} steps; {rule}. {cure}.")

    def describe(self, run: Description) -> None:
        stored = description(run.config.to_dict(), run.schema, run.fingerprint, describe_devices())
        inherited = inherited_keys(self.read_stored(), run.config) if self.holds_run else ()
        self.write_json(CONFIG, stored | {"inherited": sorted(inherited)})


def _with_learner(config: ConfigDict, learner: str, passed: Collection[str]) -> ConfigDict:
    """That learner's config for tables, with the user's keys: those `passed`, or not at their default."""
    defaults = flatten(read_config("table"))
    own = {
        key: value for key, value in flatten(config).items() if key in passed or value != defaults.get(key)
    }
    return update(read_config(f"table:{learner}"), own | {"learner.name": learner})
