"""The folder of a run: its description in config.json, and safe writing to it. Nothing here imports JAX."""

import contextlib
import importlib.metadata
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from etils import epath

from ebml_jax import __version__
from ebml_jax.columns.schema import Schema
from ebml_jax.config_keys import flatten
from ebml_jax.errors import UserError, as_user_error, require_extra
from ebml_jax.files import replacing

FORMAT_VERSION = 3
"""3 adds the closed-form model for tables, and gives each trained member of a table a folder of its own."""
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
CONFIG = "config.json"
EVALUATED = "evaluated.json"
"""The config behind results that `eval` wrote outside their work directory."""
CALIBRATION = "calibration.npz"
PROCESS = "process.npz"
BACKBONE = "backbone.npz"
IMPORTANCE = "importance.json"
SUMMARY = "summary.json"
ROWS = "training_rows.npz"
"""The labelled rows and the names of their tasks. Only its owner may read it."""
PROTOCOL = "protocol.csv"
"""Each task's figures in a benchmark's own test."""
MEMBERS = "members.json"
"""Marks a folder of runs that train together, and names those of the last call."""
OUTPUTS: tuple[str, ...] = ("metrics.json", "tasks.csv", "report.html")
UNREADABLE = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error)


def as_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def description(config: Mapping[str, Any], schema: Schema, fingerprint: str, machine: str) -> dict[str, Any]:
    """The content of config.json."""
    return {
        "format_version": FORMAT_VERSION,
        "versions": {
            "ebml-jax": __version__,
            **{name: importlib.metadata.version(name) for name in LIBRARIES},
        },
        "machine": machine,
        "config": config,
        "schema": schema.to_json(),
        "data": fingerprint,
    }


class Folder:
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

    @property
    def holds_run(self) -> bool:
        return (self.path / CONFIG).exists()

    def learner(self) -> str:
        """The stored `learner.name`, or nothing if the folder holds no run."""
        with self._reading():
            return self.read_stored()["config"]["learner"]["name"] if self.holds_run else ""

    @contextlib.contextmanager
    def arrays(self, name: str, cure: str) -> Iterator[Mapping[str, np.ndarray]]:
        """Those of an .npz file. One that is damaged, or lacks an array that is asked for, is refused."""
        with as_user_error(f"{self.path / name} is missing or damaged; {cure}.", *UNREADABLE):
            yield dict(np.load(io.BytesIO((self.path / name).read_bytes()), allow_pickle=False))

    def require_settings(self, settings: Mapping[str, Any], free: tuple[str, ...]) -> None:
        """Refuses a folder that holds anything but a run with these settings, apart from the `free` keys."""
        if not self.holds_run:
            if (self.path / MEMBERS).exists():
                cure = "resume them with --seeds or --sweep, or name one of their folders"
                raise UserError(f"{self.path} holds several runs; {cure}.")
            ours = ("checkpoints", "folds", PROCESS, CALIBRATION, *OUTPUTS)
            if taken := [name for name in ours if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {taken[0]} but no config.json; use a new --workdir.")
            return
        old = self.stored_settings()
        changed = [key for key in settings if not key.startswith(free) and old.get(key) != settings[key]]
        if changed:
            key = "learner.name" if "learner.name" in changed else changed[0]
            more = f", and {len(changed) - 1} more keys differ" if changed[1:] else ""
            difference = f"{key} is {old.get(key)!r} there and {settings[key]!r} here{more}"
            raise UserError(f"{self.path} holds another run: {difference}. Use a new --workdir.")

    def stored_settings(self) -> dict[str, Any]:
        with self._reading():
            return flatten(self.read_stored()["config"])

    def require_same_data(self, fingerprint: str) -> None:
        if self.holds_run and self.read_stored().get("data") != fingerprint:
            cure = "point --config.data.path at the same files, or train in a new --workdir"
            raise UserError(f"The training data differ from those that {self.path} was trained on; {cure}.")

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, as_json(content))

    def write(self, name: str, content: str | bytes) -> None:
        with replacing(self.path / name) as partial:
            if name == ROWS and not self.remote:
                Path(partial).touch(0o600)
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
