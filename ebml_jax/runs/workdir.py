"""A work directory: its description in config.json, and safe writing to it."""

import contextlib
import importlib.metadata
import json
import os
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from ebml_jax import __version__
from ebml_jax.config import PLACE_KEYS, flatten, from_stored, read_config, update
from ebml_jax.data import Schema
from ebml_jax.data.images import backbone
from ebml_jax.errors import UserError, as_user_error, require_extra
from ebml_jax.files import replacing
from ebml_jax.former import LENGTHENED, REVISED_DEFAULTS
from ebml_jax.inference.answer import Calibrated
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.far_off import NARROWEST_LIMIT, Limits
from ebml_jax.inference.method import Trained
from ebml_jax.networks.backbone import Frozen
from ebml_jax.training.checkpoints import Checkpoints
from ebml_jax.training.runtime import describe_devices

FORMAT_VERSION = 2
"""2 adds members, kinds of target and a time. Each has a default, so 1 is read as it is."""
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
FREE_KEYS = (*PLACE_KEYS, "train.steps", "train.checkpoint_every", "train.patience", "paper")
"""Keys that may differ when a run resumes."""
EVALUATED = "evaluated.json"
"""The config behind results that `eval` wrote outside their work directory."""
CALIBRATION = "calibration.npz"
UNREADABLE = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error)
BACKBONE = "backbone.npz"
IMPORTANCE = "importance.json"
PROTOCOL = "protocol.csv"
"""Each task's figures in a benchmark's own test."""
MEMBERS = "members.json"
"""Marks a folder of runs that train together, and names those of the last call."""
ASSUMED_LIMITS = dict.fromkeys(("table", "drug", "weather", "sinusoids"), NARROWEST_LIMIT) | {"curves": 16.0}
"""For a calibration that records none. A user's own kind of data may not be standardised at all."""
OUTPUTS = ("metrics.json", "tasks.csv", "report.html")


class Description(NamedTuple):
    """What config.json says."""

    config: ConfigDict
    schema: Schema
    fingerprint: str


class Workdir:
    """A local folder, or a gs:// path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.remote = "://" in str(path)
        if self.remote:
            require_extra("gcsfs", "gcs", str(path))
        self.path = epath.Path(path if self.remote else Path(path).expanduser().resolve())

    def read_stored(self) -> dict[str, Any]:
        """config.json as it is, which needs no learner to be registered."""
        file = self.path / "config.json"
        if not file.exists():
            raise UserError(f"{self.path} is not a work directory: it has no config.json. Check --workdir.")
        with self._reading():
            stored = json.loads(file.read_text())
            if stored["format_version"] > FORMAT_VERSION:
                versions = f"{stored['format_version']}, and this release reads up to {FORMAT_VERSION}"
                raise UserError(f"{self.path} has format version {versions}; upgrade ebml-jax.")
            return stored

    def read(self) -> Description:
        stored = self.read_stored()
        with self._reading():
            config, schema = from_stored(stored["config"]), Schema.from_json(stored["schema"])
            return Description(config, schema, stored["data"])

    def read_settings(self) -> dict[str, Any]:
        """The settings behind this folder's results, by their dotted keys."""
        file = self.path / EVALUATED
        stored = json.loads(file.read_text()) if file.exists() else self.read_stored()["config"]
        # A learner or data of the user's own may not be registered, and then has no defaults to fill in.
        with contextlib.suppress(UserError):
            stored = from_stored(stored)
        return flatten(stored)

    def calibrated(self, trained: Trained, stored: Description) -> Calibrated:
        """With an absent calibration if the run has none yet."""
        limit = np.float32(ASSUMED_LIMITS.get(stored.config.data.name, 1e4))
        limits = Limits(np.float32(np.inf) if stored.schema.picture else limit, limit)
        if not (file := self.path / CALIBRATION).exists():
            return Calibrated(trained, Calibration.absent(stored.schema.target_width, limits))
        cure = "copy it again, or make it anew with `ebml-jax eval`"
        with as_user_error(f"{file} is damaged; {cure}.", *UNREADABLE):
            return Calibrated.from_bytes(trained, file.read_bytes(), limits)

    def read_backbone(self) -> Frozen:
        cure = "copy it again, or rerun the training command"
        with as_user_error(f"{self.path / BACKBONE} is missing or damaged; {cure}.", *UNREADABLE):
            return backbone.from_bytes((self.path / BACKBONE).read_bytes())

    def resumed(self, config: ConfigDict, passed: Collection[str]) -> ConfigDict:
        """For a table, the stored config with the user's keys: those `passed`, or not at their default.

        The defaults for tables change between versions, and a new one must not make this another run. For
        other data that holds for the keys that the run has inherited.
        """
        if not (self.path / "config.json").exists():
            return config
        if config.data.name != "table":
            return self._with_former_defaults(config, passed)
        stored, new = self.read().config, flatten(config)
        defaults = flatten(read_config(f"table:{config.learner.name}"))
        defaults["learner.name"] = read_config("table").learner.name
        own = {key: value for key, value in new.items() if key in passed or value != defaults.get(key)}
        if stored.data.name != "table" or own.get("learner.name", stored.learner.name) != stored.learner.name:
            return config
        of_this_call = {key: value for key, value in new.items() if key.startswith(("runtime.", "data.path"))}
        return update(stored, of_this_call | own)

    def _with_former_defaults(self, config: ConfigDict, passed: Collection[str]) -> ConfigDict:
        stored, kept = flatten(self.read().config), self._inherited(config)
        if kept and (config.data.name, stored["train.steps"], config.train.steps) in LENGTHENED:
            kept.add("train.steps")
        as_it_was = {key: stored[key] for key in (kept & stored.keys()) - set(passed)}
        return update(config.copy_and_resolve_references(), as_it_was)

    def _inherited(self, config: ConfigDict) -> set[str]:
        """The keys that are newer than the run, or whose default has changed since it began."""
        if not (self.path / "config.json").exists():
            return set()
        written, keys = self.read_stored(), flatten(config).keys()
        revised = REVISED_DEFAULTS if written["format_version"] == 1 else written.get("inherited", ())
        return (keys - flatten(written["config"]).keys()) | (keys & revised)

    def require_same_run(self, config: ConfigDict) -> None:
        """Refuses a directory that holds anything but an earlier part of the run that `config` describes."""
        if not (self.path / "config.json").exists():
            if (self.path / MEMBERS).exists():
                cure = "resume them with --seeds or --sweep, or name one of their folders"
                raise UserError(f"{self.path} holds several runs; {cure}.")
            if taken := [name for name in ("checkpoints", *OUTPUTS) if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {taken[0]} but no config.json; use a new --workdir.")
            return
        old, new = flatten(self.read().config), flatten(config)
        changed = [key for key in new if not key.startswith(FREE_KEYS) and old.get(key) != new[key]]
        if changed:
            key, more = changed[0], f", and {len(changed) - 1} more keys differ" if changed[1:] else ""
            difference = f"{key} is {old.get(key)!r} there and {new[key]!r} here{more}"
            raise UserError(f"{self.path} holds another run: {difference}. Use a new --workdir.")
        reached = max(Checkpoints(self.path / "checkpoints").steps(), default=0)
        if 0 < new["train.steps"] < reached:
            rule = "train.steps can be raised but not lowered below that"
            cure = "Pass that number, or use a new --workdir"
            raise UserError(f"{self.path} holds a run of {reached} steps; {rule}. {cure}.")

    def require_same_data(self, fingerprint: str) -> None:
        if (self.path / "config.json").exists() and self.read().fingerprint != fingerprint:
            cure = "point --config.data.path at the same files, or train in a new --workdir"
            raise UserError(f"The training data differ from those that {self.path} was trained on; {cure}.")

    def describe(self, description: Description) -> None:
        versions = {"ebml-jax": __version__, **{name: importlib.metadata.version(name) for name in LIBRARIES}}
        stored = {
            "format_version": FORMAT_VERSION,
            "versions": versions,
            "machine": describe_devices(),
            "config": description.config.to_dict(),
            "schema": description.schema.to_json(),
            "data": description.fingerprint,
            "inherited": sorted(self._inherited(description.config)),
        }
        self.write_json("config.json", stored)

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, json.dumps(content, indent=2, allow_nan=False) + "\n")

    def write(self, name: str, content: str | bytes) -> None:
        with replacing(self.path / name) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps other runs out until it is exited, or this process dies. Buckets have no locks."""
        held = contextlib.ExitStack()
        if self.remote:
            return held
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(str(self.path / ".lock"), blocking=False))
        except filelock.Timeout as error:
            raise UserError(f"Another run is using {self.path}; wait, or use a new --workdir.") from error
        except OSError as error:
            cure = "Cure that, and run again."
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. {cure}") from error
        return held

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        message = f"{self.path / 'config.json'} is damaged; restore it, or use a new --workdir."
        return as_user_error(message, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError)
