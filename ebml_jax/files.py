"""Writing a file so that a reader never finds half of one, and recognising the data behind it."""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from etils import epath

from ebml_jax.errors import UserError

AnyPath = TypeVar("AnyPath", Path, epath.Path)


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[AnyPath]:
    """Gives a place to write to, with the same suffix, which takes the place of `path` on success."""
    partial = path.parent / f".partial-{os.getpid()}-{path.name}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"Cannot write {path}: {reason}. Cure that, and run again.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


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
