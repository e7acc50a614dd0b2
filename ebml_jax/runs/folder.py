"""The folder of a run: its description in config.json, and safe writing to it. Nothing here imports JAX."""

import contextlib
import importlib.metadata
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from etils import epath

from ebml_jax import __version__
from ebml_jax.columns.schema import Schema
from ebml_jax.config_keys import flatten
from ebml_jax.errors import UserError, as_user_error, require_extra
from ebml_jax.files import Checksums, as_npz
from ebml_jax.serving.outputs import require_outside_runs
from ebml_jax.serving.run_files import (
    CONFIG,
    EVALUATED,
    FILES,
    MEMBERS,
    PARAMETERS,
    PRIVATE,
    RESULTS,
    ROWS,
    TRAINING_FOLDERS,
)
from ebml_jax.tables.held_rows import HeldRows
from ebml_jax.tables.rows import SplitTable

FORMAT_VERSION = 3
"""3 adds the closed-form model for tables, checksums, and a folder for each trained member of a table."""
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
ROUNDING = 1e-12
"""Saving a table and reading it again may change its numbers by this share."""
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
        self.checksums = Checksums(self.path)

    def read_file(self, name: str) -> bytes:
        """One that does not match its checksum is refused."""
        return self.checksums.read(name)

    def read_stored(self) -> dict[str, Any]:
        """config.json as it is, which needs no learner to be registered."""
        file = self.path / "config.json"
        if not file.exists():
            raise UserError(f"{self.path} is not a work directory: it has no config.json. Check --workdir.")
        with self._reading():
            stored = json.loads(file.read_bytes())  # A newer format may have other checksums.
            if stored["format_version"] > FORMAT_VERSION:
                versions = f"{stored['format_version']}, and this release reads up to {FORMAT_VERSION}"
                raise UserError(f"{self.path} has format version {versions}; upgrade ebml-jax.")
            return json.loads(self.read_file(CONFIG))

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
            yield dict(np.load(io.BytesIO(self.read_file(name)), allow_pickle=False))

    def require_settings(self, settings: Mapping[str, Any], free: tuple[str, ...]) -> None:
        """Refuses a folder that holds anything but a run with these settings, apart from the `free` keys."""
        if not self.holds_run:
            if (self.path / MEMBERS).exists():
                cure = "resume them with --seeds or --sweep, or name one of their folders"
                raise UserError(f"{self.path} holds several runs; {cure}.")
            if taken := [name for name in (*TRAINING_FOLDERS, *FILES) if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {taken[0]} but no config.json; use a new --workdir.")
            return
        if (self.path / PARAMETERS).exists():
            raise UserError(f"{self.path} holds a model to hand on, which cannot train; use a new --workdir.")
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
            raise self._other_data()

    def require_same_rows(self, table: SplitTable, may_be_updated: bool = False) -> None:
        """The fingerprint is of scaled and rounded numbers, so it misses a change of unit or of a name."""
        if not self.holds_run:
            return
        with self._reading():
            old, new = _scaling(self.read_stored()["schema"]), _scaling(table.schema.to_json())
        if not _are_close([old], [new], 1e-4):
            raise self._other_data()
        if (held := table.held) is None or not (self.path / ROWS).exists():
            return
        with self.arrays(ROWS, "copy it again, or fit again in a new --workdir") as arrays:
            stored = HeldRows.from_arrays(arrays)
        if stored.lengths.sum() > stored.fitted:
            if not may_be_updated:
                raise UserError(f"{self.path} holds rows that `update` added; fit in a new --workdir.")
        elif (stored.columns, stored.paths) != (held.columns, held.paths) or not _are_close(
            [stored.lengths, *stored.rows], [held.lengths, *held.rows], ROUNDING
        ):
            raise self._other_data()

    def keep_rows(self, held: HeldRows | None) -> None:
        if held is not None:
            self.write(ROWS, as_npz(held.to_arrays()))

    def _other_data(self) -> UserError:
        cure = "point --config.data.path at the same files, or train in a new --workdir"
        return UserError(f"The training data differ from those that {self.path} was trained on; {cure}.")

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, as_json(content))

    def write(self, name: str, content: str | bytes) -> None:
        """With its checksum, and never over a file that is not the run's."""
        self.require_own([name])
        if not self.checksums.exist:
            self.adopt(self._own())
        self.checksums.write(name, content.encode() if isinstance(content, str) else content, name in PRIVATE)

    def adopt(self, names: Iterable[str]) -> None:
        """Takes these files as they are now, and no others, for the run's."""
        self.checksums.begin(self.path / name for name in names if _is_file(self.path / name))

    def require_own(self, names: Iterable[str]) -> None:
        own = self._own()
        if taken := [name for name in names if name not in own and (self.path / name).exists()]:
            raise UserError(f"{self.path / taken[0]} exists, and no run wrote it; choose another folder.")

    def _own(self) -> set[str]:
        """The files that a run wrote. A folder of an earlier release has no list, and is known by a mark."""
        if self.checksums.exist:
            return self.checksums.names()
        if self._has(CONFIG, b'"format_version"') or self._has(EVALUATED, b'"learner"'):
            return {*FILES, EVALUATED}
        return {MEMBERS} if self._has(MEMBERS, b"seed_") else set()

    def _has(self, name: str, mark: bytes) -> bool:
        return _is_file(self.path / name) and mark in (self.path / name).read_bytes()

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps other runs out until it is exited, or this process dies. Buckets have no locks."""
        held = contextlib.ExitStack()
        if self.remote:
            return held
        require_outside_runs(Path(self.path))
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(str(self.path / ".lock"), blocking=False))
        except filelock.Timeout as error:
            raise UserError(f"Another run is using {self.path}; wait, or use a new --workdir.") from error
        except OSError as error:
            cure = "Cure that, and run again."
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. {cure}") from error
        return held

    def for_results(self, config: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """`lock`, for an evaluation. Outside a work directory its results replace only earlier ones."""
        self.require_own((*FILES, EVALUATED))
        with contextlib.ExitStack() as held:
            held.enter_context(self.lock())
            if not self.holds_run:
                for name in RESULTS:  # They must not pass for those of this config.
                    (self.path / name).unlink(missing_ok=True)
                self.write_json(EVALUATED, config)
            return held.pop_all()

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        message = f"{self.path / 'config.json'} is damaged; restore it, or use a new --workdir."
        return as_user_error(message, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, OSError)


def _is_file(path: epath.Path) -> bool:
    return path.exists() and not path.is_dir()


def _scaling(schema: Mapping[str, Any]) -> np.ndarray:
    """Each column's scale, and its centre added to that, since a centre near zero is all rounding error."""
    columns = [column for column in (*schema["inputs"], *schema["targets"]) if "scale" in column]
    return np.array([(column["scale"], abs(column["center"]) + column["scale"]) for column in columns])


def _are_close(olds: list[np.ndarray], news: list[np.ndarray], share: float) -> bool:
    return all(
        old.shape == new.shape and np.allclose(old, new, rtol=share, atol=0, equal_nan=True)
        for old, new in zip(olds, news, strict=True)
    )
