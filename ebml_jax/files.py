"""Writing a file so that a reader never finds half of one, and recognising files and data again."""

import contextlib
import dataclasses
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from ebml_jax.errors import UserError

CHECKSUMS = "stored_files.sha256"


class Damaged(UserError):
    """A stored file is not what was written."""


@contextlib.contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Gives a place to write to, which nobody else can read, and which takes that of `path` on success.

    A file that is replaced keeps its mode and its group. A new one that is `private` is its owner's alone.
    """
    target = Path(os.path.realpath(path))
    with _naming_failure(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            yield (partial := Path(folder, path.name))
            if target.exists():
                _copy_permissions(target, partial)
            elif private:
                partial.chmod(0o600)
            partial.replace(target)


def write_file(path: epath.Path, content: bytes, private: bool = False) -> None:
    """On a disk, or in a bucket, whose files appear whole and have no modes."""
    if "://" in str(path):
        with _naming_failure(path):
            path.write_bytes(content)
    else:
        with replacing(Path(path), private) as partial:
            partial.write_bytes(content)


@contextlib.contextmanager
def _naming_failure(path: os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"Cannot write {path}: {reason}. Cure that, and run again.") from error


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    try:
        if new.stat().st_gid != status.st_gid:
            shutil.chown(new, group=status.st_gid)
        new.chmod(status.st_mode)
    except PermissionError:  # What the old group could do must not pass to another.
        new.chmod(status.st_mode & ~0o070)


def files_in(path: epath.Path) -> Iterator[epath.Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from files_in(child)
    elif path.exists():
        yield path


@dataclasses.dataclass(frozen=True)
class Checksums:
    """The list of a folder's files, as `sha256sum` writes it. What earlier releases stored has none."""

    folder: epath.Path

    @property
    def exist(self) -> bool:
        return (self.folder / CHECKSUMS).exists()

    def listed(self) -> set[tuple[str, str]]:
        """Pairs of a name and a checksum. A file that is being replaced has two."""
        lines = (self.folder / CHECKSUMS).read_bytes().splitlines() if self.exist else []
        pairs = (line.decode(errors="replace").partition("  ") for line in lines)
        return {(name, checksum) for checksum, _, name in pairs}

    def names(self) -> set[str]:
        return {name for name, _ in self.listed()}

    def read(self, name: str) -> bytes:
        # A run may replace the file meanwhile, so the list counts as it was before and after.
        before, content = self.listed(), (self.folder / name).read_bytes()
        if self.exist and _entry(name, content) not in before | self.listed():
            problem = f"{self.folder / name} is damaged or was edited: it does not match its checksum"
            raise Damaged(f"{problem}. Copy it again, or fit again in a new --workdir.")
        return content

    def write(self, name: str, content: bytes, private: bool = False) -> None:
        """Both versions are listed while one replaces the other, so a kill leaves a file that matches."""
        before, entry = self.listed(), _entry(name, content)
        self._store(before | {entry})
        write_file(self.folder / name, content, private)
        if stale := {other for other in before if other[0] == name and other != entry}:
            self._store((before | {entry}) - stale)

    def begin(self, files: Iterable[epath.Path]) -> None:
        """Lists these files as they are now."""
        self._store({_entry(file.relative_to(self.folder).as_posix(), file.read_bytes()) for file in files})

    def _store(self, entries: set[tuple[str, str]]) -> None:
        lines = (f"{checksum}  {name}\n" for name, checksum in sorted(entries))
        write_file(self.folder / CHECKSUMS, "".join(lines).encode())


def _entry(name: str, content: bytes) -> tuple[str, str]:
    return name, hashlib.sha256(content).hexdigest()


def as_npz(arrays: Mapping[str, Any]) -> bytes:
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def fingerprint(arrays: Iterable[Any]) -> str:
    """Changes when the arrays do. Half precision hides the last bits, in which machines may differ."""
    digest = hashlib.sha256()
    for array in map(np.asarray, arrays):
        with np.errstate(over="ignore"):
            digest.update((array.astype(np.float16) if array.dtype.kind == "f" else array).tobytes())
    return digest.hexdigest()[:16]
