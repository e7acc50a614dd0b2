"""Ambiguous tasks from any images in classes."""

import dataclasses
from typing import Annotated, Literal

from ebml_jax.data.images.ambiguous import TintedEpisodes
from ebml_jax.data.images.domains import Images
from ebml_jax.data.images.episodes import Episodes
from ebml_jax.settings import Range


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tinted(Images):
    """The two sides of a task differ in their class, their colour and their rotation. It suits grey images.

    Attributes:
        test_queries: The same for each of a held-out task's three tests.
    """

    ways: Annotated[int, Range(2, 2)] = 2
    shots: int = 5
    queries: int = 4
    test_queries: int = 4
    backbone: Literal["conv4"] = "conv4"

    unread_keys = ("data.augment", "data.weights", "data.pixels")

    @property
    def episodes(self) -> type[Episodes]:
        return TintedEpisodes
