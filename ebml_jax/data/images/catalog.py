"""What a domain holds in any format, and the catalog of a tree or archive with a folder per class."""

import dataclasses
import functools
import itertools
import os
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ebml_jax.data.images.decoding import is_image_name
from ebml_jax.errors import UserError

ARCHIVES = (".tar.gz", ".tgz", ".tar")
SPLIT_FOLDERS = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
MOST_FILES = 20_000_000

Item = TypeVar("Item")


class Entry(NamedTuple):
    label: str
    name: str
    """What an error calls it."""
    picture: Any


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The images of one domain.

    Attributes:
        entries: Reads them, always in the same order.
        signature: Changes whenever they do.
        splits: The split of each class, if the data set has its own.
    """

    entries: Callable[[], Iterable[Entry]]
    signature: str
    splits: Mapping[str, str] = dataclasses.field(default_factory=dict)


def sample_of(items: Iterable[Item], most: int) -> list[Item]:
    """At most `most` of them, picked evenly in one pass: neighbours in a data set are often near copies."""
    generator, kept = np.random.default_rng(0), list[Item]()
    for index, item in enumerate(items):
        if index < most:
            kept.append(item)
        elif (slot := generator.integers(index + 1)) < most:
            kept[slot] = item
    return kept


def stamp(files: Iterable[Path]) -> str:
    return str([(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files])


def image_paths(folder: Path) -> list[str]:
    """Relative to `folder`, in order."""
    walk = os.walk(folder, followlinks=True)
    files = (Path(parent, name).relative_to(folder).as_posix() for parent, _, names in walk for name in names)
    names = filter(is_image_name, files)
    paths = sorted(itertools.islice(names, MOST_FILES + 1))
    if len(paths) > MOST_FILES:
        raise UserError(f"{folder} holds more than the limit of {MOST_FILES:,} images.")
    return paths


def folder_catalog(folder: Path, most_per_class: int) -> Catalog:
    labels, splits = _classes(image_paths(folder), most_per_class, folder)

    def entries() -> Iterator[Entry]:
        return (Entry(label, str(folder / path), folder / path) for path, label in labels.items())

    return Catalog(entries, stamp(folder / path for path in labels if (folder / path).exists()), splits)


def archive_catalog(archive: Path, most_per_class: int) -> Catalog:
    """Reads a tar file in place."""

    def members() -> Iterator[tuple[str, Callable[[], Any]]]:
        try:
            with tarfile.open(archive) as opened:
                for member in (each for each in opened if each.isfile() and is_image_name(each.name)):
                    yield posixpath.normpath(member.name), functools.partial(opened.extractfile, member)
        except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
            raise UserError(f"Cannot read {archive} ({error}); download it again.") from error

    names = sorted(name for name, _ in members())
    top = posixpath.commonpath([posixpath.dirname(name) for name in names]) if names else ""
    labels, splits = _classes(
        [posixpath.relpath(name, top or ".") for name in names], most_per_class, archive
    )

    def entries() -> Iterator[Entry]:
        for name, extract in members():
            if label := labels.get(posixpath.relpath(name, top or ".")):
                yield Entry(label, f"{archive}: {name}", extract().read())

    return Catalog(entries, f"{stamp([archive])} {most_per_class}", splits)


def _classes(paths: Sequence[str], most: int, source: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The class of each chosen path, which is its folder, and any splits that top folders name."""
    members: dict[str, list[str]] = {}
    parts: dict[str, set[str]] = {}
    for path in paths:
        first, _, rest = posixpath.dirname(path).partition("/")
        split = SPLIT_FOLDERS.get(first.lower(), "") if rest else ""
        if label := rest if split else posixpath.dirname(path):
            members.setdefault(label, []).append(path)
            parts.setdefault(label, set()).add(split)
    if not members:
        raise UserError(f"{source} has no folder with images in it; put each class in a folder of its own.")
    # Folders train/ and test/ that share their classes split images, and few-shot tasks need classes apart.
    apart = all(len(found) == 1 and "" not in found for found in parts.values())
    splits = {label: min(found) for label, found in parts.items()} if apart else {}
    labels = {path: label for label, chosen in members.items() for path in sample_of(chosen, most)}
    return labels, splits if {"train", "test"} <= set(splits.values()) else {}
