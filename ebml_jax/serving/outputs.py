"""The one way to a file that a user names. It replaces only what the same command wrote."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ebml_jax.errors import UserError
from ebml_jax.files import CHECKSUMS, replacing
from ebml_jax.serving.run_files import CONFIG, RESERVED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

IsOwn = Callable[[Path], bool]
"""Tells by its content whether the same command wrote a file, so that this holds on any machine."""


@contextlib.contextmanager
def output(path: Path, is_own: IsOwn) -> Iterator[Path]:
    """Gives a place to write to, as `replacing` does."""
    require_replaceable(path, is_own)
    with replacing(path) as partial:
        yield partial


def require_replaceable(path: Path, is_own: IsOwn) -> None:
    require_outside_runs(path)
    try:
        # An empty file, such as `mktemp` makes, has nothing to lose.
        is_free = not path.exists() or (path.is_file() and (not path.stat().st_size or is_own(path)))
    except OSError:
        is_free = False
    if not is_free:
        problem = f"{path} exists, and is not an earlier output of this command"
        raise UserError(f"{problem}; choose another place, or remove it first.")


def require_outside_runs(path: Path) -> None:
    """Refuses the names that a work directory uses, or may use later. Other files may lie beside them."""
    target = Path(os.path.realpath(path))
    for place in target, *target.parents:
        if place.name.casefold() in RESERVED and _is_of_a_run(place.parent):
            raise UserError(f"{path} belongs to the work directory {place.parent}; choose another place.")


def _is_of_a_run(folder: Path) -> bool:
    config = folder / CONFIG
    return (folder / CHECKSUMS).exists() or (config.is_file() and b'"format_version"' in config.read_bytes())


def holding(*marks: bytes) -> IsOwn:
    return lambda path: all(map(path.read_bytes().__contains__, marks))


def write_figure(figure: "Figure", path: Path, command: str, dpi: int, is_own: IsOwn | None = None) -> None:
    """The picture's metadata name the command."""
    creator = f"ebml-jax {command}"
    with output(path, is_own or holding(creator.encode())) as partial:
        figure.savefig(partial, dpi=dpi, metadata={"Creator": creator})
