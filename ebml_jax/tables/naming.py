"""The names of tasks, and how nested ones are related."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

TaskPath = tuple[str, ...]
"""The names of a task's outer groups, the outermost first, and then its own."""

FEWEST_FAMILIES = 8


def name_of(path: TaskPath) -> str:
    return " / ".join(path)


def plain_name(name: str) -> str:
    """Without quotes, letter case or spare spaces."""
    return " ".join(name.strip().strip('"').split()).casefold()


def loosely(name: str) -> str:
    """The same for names that a spreadsheet or a typist may have made of one, such as 001, 1 and 1.0."""
    plain = plain_name(unicodedata.normalize("NFKC", name))
    return re.sub(r"(?<![\d.,])0+(?=\d)|(?<=\d)[.,]0+$", "", plain)


def lineage(paths: Sequence[TaskPath]) -> np.ndarray:
    """(tasks, outer levels): a number for each of a task's outer groups."""
    numbers: dict[TaskPath, int] = {}
    groups = [[numbers.setdefault(path[:end], len(numbers)) for end in range(1, len(path))] for path in paths]
    return np.array(groups, np.int32)


def family_depth(paths: Sequence[TaskPath]) -> int:
    """The outermost level that has enough groups to be held out whole, counted from 1."""
    depth = len(paths[0])
    enough = (end for end in range(1, depth) if len({path[:end] for path in paths}) >= FEWEST_FAMILIES)
    return next(enough, depth)
