"""The settings that all image data share, and the way from pools of classes to `Splits`."""

import abc
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import platformdirs

from ebml_jax.columns.inputs import Numeric, Picture
from ebml_jax.columns.schema import Schema
from ebml_jax.data.base import Data, Splits, Stream
from ebml_jax.data.images.backbone import Extractor, pretrained
from ebml_jax.data.images.blur import Blur, blur_reference
from ebml_jax.data.images.catalog import Catalog
from ebml_jax.data.images.decoding import Decoder
from ebml_jax.data.images.episodes import Episodes, Pool, most_per_class
from ebml_jax.data.images.store import Store, open_store
from ebml_jax.errors import UserError
from ebml_jax.settings import Count, Natural, NonNegative, Range

MOST_NAMED = 10


class Part(NamedTuple):
    """Classes of one domain that may meet in a task: each one's rows of that domain's store."""

    domain: str
    classes: list[np.ndarray]


class Plan(NamedTuple):
    catalogs: dict[str, Catalog]
    familiar: int
    """The first so many catalogs are the domains of training."""
    divide: Callable[[dict[str, Store], list[str]], dict[str, list[Part]]]
    """From the stores to the parts of each split. It may add to the warnings."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageData(Data):
    """N-way K-shot tasks, each from one domain. Training, validation and test classes are kept apart.

    Attributes:
        path: Where the images are.
        ways: Classes in a task.
        shots: Support images of each class.
        queries: Query images of each class in a training task.
        test_queries: The same in a held-out task, if the class has so many.
        size: Images are stretched to squares of this many pixels a side.
        resolution: Every image first passes through this size; 0 for no such step.
        same_spectrum: Every image gets one brightness, contrast and spectrum there, so that sharpness cannot
            tell domains apart.
        backbone: "pretrained", which is frozen, or "conv4", which is trained with the learner. "resnet18" is
            another name for the first.
        channels: The width of Conv4.
        strided: Give Conv4 strides in place of max pooling, which costs far less.
        weights: A ResNet-18 or a DINOv2, such as facebook/dinov2-small: its name on the Hugging Face hub,
            optionally with @REVISION, or a local safetensors file.
        pixels: Which tasks give the learner pixels, and not the cached features: "none", the
            "held_out" ones, which lets TSA adapt inside ResNet-18, or "all", which Simple CNAPs needs.
        augment: Shift training images, and mirror and recolour whole classes. It needs pixels.
        cache: The folder for decoded images and features; by default one in the user's cache folder.
        memory_gb: A split with more data holds only some images of each class at a time.
        refresh_every: Training then moves on to other images after this many steps.
        split_seed: Decides which classes are held out, where the data set does not; `seed` does not.
    """

    path: str = ""
    ways: Annotated[int, Range(2, 100)] = 5
    shots: Annotated[int, Range(1, 100)] = 1
    queries: Annotated[int, Range(1, 100)] = 5
    test_queries: Annotated[int, Range(1, 100)] = 10
    size: Annotated[int, Range(16, 512)] = 84
    resolution: Annotated[int, Range(0, 512)] = 0
    same_spectrum: bool = False
    backbone: Literal["pretrained", "resnet18", "conv4"] = "pretrained"
    channels: Annotated[int, Range(1, 1024)] = 32
    strided: bool = False
    weights: str = "timm/resnet18.a1_in1k"
    pixels: Literal["none", "held_out", "all"] = "none"
    augment: bool = False
    cache: str = ""
    memory_gb: NonNegative = 1.0
    refresh_every: Count = 500
    split_seed: Natural = 0

    likelihoods = ("categorical",)

    def __post_init__(self) -> None:
        if self.augment and self.backbone != "conv4" and self.pixels != "all":
            raise UserError("data.augment needs pixels; set data.backbone=conv4 or data.pixels=all.")
        if self.same_spectrum and self.resolution == 1:
            raise UserError("One pixel has no spectrum; raise data.resolution, or unset data.same_spectrum.")

    @abc.abstractmethod
    def plan(self) -> Plan: ...

    @property
    def episodes(self) -> type[Episodes]:
        return Episodes

    def load(self) -> Splits:
        plan, warnings = self.plan(), list[str]()
        extractor = None if self.backbone == "conv4" else Extractor(pretrained(self.weights))
        cache = Path(self.cache or platformdirs.user_cache_path("ebml-jax") / "images").expanduser()
        names, decoder = list(plan.catalogs), Decoder(self.size, self.resolution, self.same_spectrum)

        @functools.cache
        def store(domain: str, held_out: bool) -> Store:
            as_pixels = self.pixels == "all" or (held_out and self.pixels == "held_out")
            encoder = None if as_pixels else extractor
            return open_store(domain, plan.catalogs[domain], decoder, encoder, cache)

        stores = {name: store(name, held_out=index >= plan.familiar) for index, name in enumerate(names)}
        if broken := [message for each in stores.values() for message in each.broken]:
            warnings.append(f"Left out {len(broken):,} of the images: {' '.join(broken[:MOST_NAMED])}")
        parts = plan.divide(stores, warnings)
        tests = self.episodes.tests

        def episodes(split: str, seed: int = 0) -> Episodes:
            held_out = split not in ("train", "calibration")
            chosen = parts["validation" if split == "calibration" else split]
            pools = [Pool(store(name, held_out).rows, classes, names.index(name)) for name, classes in chosen]
            queries = self.test_queries if held_out else self.queries
            most = most_per_class(pools, self.memory_gb * 2**30, self.shots + tests * queries)
            source = self.episodes.gather(pools, self.ways, self.shots, queries, most, seed)
            source = source.replace(every_pair=held_out) if tests > 1 else source
            return source.replace(augment=self.augment and split == "train")

        def with_blur() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for name, catalog in plan.catalogs.items():
                blurs = open_store(name, catalog, decoder, Blur(), cache)
                yield store(name, True).rows, blurs.rows

        sources = {split: episodes(split) for split in (*parts, "calibration")}
        whole = len(sources["train"].x) == sum(len(rows) for part in parts["train"] for rows in part.classes)
        content = [stores[name].digest for name in names[: plan.familiar]]
        content.append(extractor.digest if extractor else "")
        picture = Picture(
            "image",
            backbone=self.backbone,
            channels=self.channels,
            strided=self.strided,
            as_features=bool(extractor) and self.pixels == "none",
            domains=plan.familiar,
            **decoder._asdict(),
        )
        has_others = len(names) > plan.familiar
        counts = ", ".join(f"{len(sources[s].starts):,} {s.replace('_', ' ')}" for s in parts)
        return Splits(
            **sources,  # type: ignore[arg-type]
            schema=Schema((picture,), tuple(Numeric(f"class {number}") for number in range(self.ways))),
            references={"blur": blur_reference(with_blur)} if has_others and tests == 1 else {},
            families=tuple(names),
            notes=(f"{self.ways}-way {self.shots}-shot tasks. Classes: {counts}.",),
            warnings=tuple(warnings),
            stream=None if whole else Stream(self.refresh_every, functools.partial(episodes, "train")),
            backbone=extractor.backbone if extractor else None,
            identity=hashlib.sha256(" ".join(content).encode()).hexdigest()[:16],
            classifiers=tests,
        )

    def folder(self) -> Path:
        if not self.path:
            raise UserError("This benchmark reads images; pass --config.data.path=FOLDER.")
        if not (path := Path(self.path).expanduser()).exists():
            raise UserError(f"There is no folder {path}; check data.path.")
        return path
