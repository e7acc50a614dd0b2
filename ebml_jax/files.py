"""Writing a file so that a reader finds the old one or the new one, and never half of one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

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
