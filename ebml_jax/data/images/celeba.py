"""CelebA (Liu et al., 2015) as tasks: faces with both of two attributes, against faces with neither."""

import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np

from ebml_jax.data.images.catalog import Catalog, Entry, stamp
from ebml_jax.data.images.recipe import ImageData, Part, Plan
from ebml_jax.data.images.store import Store
from ebml_jax.data.rows import deal
from ebml_jax.errors import UserError
from ebml_jax.settings import Range

if TYPE_CHECKING:
    import pandas as pd

PARTITIONS = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CelebA(ImageData):
    """`path` holds `img_align_celeba/`, `list_attr_celeba.txt` and `list_eval_partition.txt`, at any depth.

    Faces follow CelebA's own partition, and the pairs of attributes are split 60/20/20.
    """

    ways: Annotated[int, Range(2, 2)] = 2
    shots: int = 5
    backbone: Literal["resnet18", "conv4"] = "conv4"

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
            pairs = (" ".join(pair) for pair in itertools.combinations(attributes.columns, 2))
            test, validation, train = deal(pairs, (0.2, 0.2), self.split_seed)
            parts = {}
            for number, (split, chosen) in enumerate(zip(PARTITIONS, (train, validation, test), strict=True)):
                inside = (partitions.loc[list(read)] == number).to_numpy()
                counts = (has[pair.split()].to_numpy().sum(1) for pair in sorted(chosen))
                sides = ([rows[inside & (count == wanted)] for wanted in (0, 2)] for count in counts)
                parts[split] = [Part("celeba", side) for side in sides if min(map(len, side)) > self.shots]
                if not parts[split]:
                    needed = f"{self.shots + 1} faces on each side"
                    raise UserError(f"No pair of attributes has {needed} in the {split} split.")
            return parts

        return Plan({"celeba": catalog}, 1, divide)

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
