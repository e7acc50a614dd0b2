"""CelebA (Liu et al., 2015) as tasks: faces with some attributes, against faces with none of them."""

import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np

from ebml_jax.data.images.ambiguous import ATTRIBUTES, AttributeEpisodes
from ebml_jax.data.images.catalog import Catalog, Entry, stamp
from ebml_jax.data.images.episodes import Episodes
from ebml_jax.data.images.recipe import ImageData, Part, Plan
from ebml_jax.data.images.store import Store
from ebml_jax.errors import UserError
from ebml_jax.numerics.dealing import deal, shuffled
from ebml_jax.settings import Range

if TYPE_CHECKING:
    import pandas as pd

PARTITIONS = ("train", "validation", "test")
HELD_OUT_ATTRIBUTES = (0.25, 0.125)
"""For testing and validation: 10 and 5 of the 40."""
MOST_TRIPLES = 400
"""Of one split. Each keeps its own faces in memory."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CelebA(ImageData):
    """`path` holds `img_align_celeba/`, `list_attr_celeba.txt` and `list_eval_partition.txt`, at any depth.

    Faces follow CelebA's own partition.

    Attributes:
        ambiguous: The support set fits three attributes, each pair of which is a test, and the splits share
            no attribute. With False a task is one pair, and the pairs are split 60/20/20.
    """

    ways: Annotated[int, Range(2, 2)] = 2
    shots: int = 5
    backbone: Literal["pretrained", "resnet18", "conv4"] = "conv4"
    ambiguous: bool = True

    @property
    def episodes(self) -> type[Episodes]:
        return AttributeEpisodes if self.ambiguous else Episodes

    def plan(self) -> Plan:
        attributes = self.read_list("list_attr_celeba.txt", skiprows=1)
        partitions = self.read_list("list_eval_partition.txt", header=None, index_col=0).iloc[:, 0]
        images = self.find("img_align_celeba")
        names = [str(name) for name in attributes.index.intersection(partitions.index)]
        signature = f"{stamp([images])} {names}"
        catalog = Catalog(lambda: (Entry(n, str(images / n), images / n) for n in names), signature)

        def divide(stores: dict[str, Store], warnings: list[str]) -> dict[str, list[Part]]:
            read = stores["celeba"].classes
            rows, has = np.concatenate(list(read.values())), attributes.loc[list(read)] > 0
            parts = {}
            for number, (split, chosen) in enumerate(zip(PARTITIONS, self.dealt(list(has)), strict=True)):
                inside = (partitions.loc[list(read)] == number).to_numpy()
                each = (self.classes(rows[inside], has[names.split()].to_numpy()[inside]) for names in chosen)
                usable = (Part("celeba", classes) for classes in each if classes)
                parts[split] = list(itertools.islice(usable, MOST_TRIPLES if self.ambiguous else None))
                if not parts[split]:
                    needed = f"{self.shots + 1} faces on each side"
                    kind = "triple" if self.ambiguous else "pair"
                    raise UserError(f"No {kind} of attributes has {needed} in the {split} split.")
            return parts

        return Plan({"celeba": catalog}, 1, divide)

    def dealt(self, attributes: list[str]) -> list[list[str]]:
        """For each partition, its tasks' attributes between spaces."""
        if not self.ambiguous:
            pairs = map(" ".join, itertools.combinations(attributes, 2))
            return list(map(sorted, deal(pairs, (0.2, 0.2), self.split_seed)))[::-1]
        shares = [max(share, ATTRIBUTES / len(attributes)) for share in HELD_OUT_ATTRIBUTES]
        parts = deal(attributes, shares, self.split_seed)[::-1]
        triples = (map(" ".join, itertools.combinations(sorted(part), ATTRIBUTES)) for part in parts)
        return [shuffled(each, self.split_seed) for each in triples]

    def classes(self, rows: np.ndarray, has: np.ndarray) -> list[np.ndarray]:
        """The faces of each combination that a task needs, or nothing if there are too few."""
        codes = has @ 2 ** np.arange(has.shape[1])[::-1]
        classes = [rows[codes == code] for code in (range(2**ATTRIBUTES) if self.ambiguous else (0, 3))]
        enough = all(map(len, classes)) and min(len(classes[0]), len(classes[-1])) > self.shots
        return classes if enough else []

    def find(self, name: str) -> Path:
        found = [path for depth in range(3) for path in self.folder().glob("*/" * depth + name)]
        if not found:
            cure = "unpack CelebA's aligned images and its lists there"
            raise UserError(f"Found no {name} under {self.path}; {cure}.")
        return found[-1]

    def read_list(self, name: str, **options: object) -> "pd.DataFrame":
        import pandas as pd

        path = self.find(name)
        try:
            return pd.read_csv(path, sep=r"\s+", **options).astype(int)
        except ValueError as error:
            raise UserError(f"{path} is not in CelebA's format ({error}); download it again.") from error
