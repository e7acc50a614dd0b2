"""Catalogs of data sets that are stored as records: TensorFlow Datasets, and Meta-Dataset's own."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ebml_jax.data.images.catalog import Catalog, Entry, sample_of, stamp
from ebml_jax.data.images.grey_sets import tfds_builder
from ebml_jax.errors import UserError, require_extra

SPECIFICATION = "dataset_spec.json"
META_DATASET_SPLITS = {"TRAIN": "train", "VALID": "validation", "TEST": "test"}
"""In the order of their classes' numbers."""


def tfds_catalog(name: str, folder: str, most_per_class: int) -> Catalog:
    """All of its splits together, since they share their classes. TFDS stores records in random order."""
    builder = tfds_builder(name, folder, ("image", "label"))

    def entries() -> Iterator[Entry]:
        counts: collections.Counter[str] = collections.Counter()
        for split in sorted(builder.info.splits):
            for number, example in enumerate(builder.as_data_source(split)):
                label = str(example["label"])
                counts[label] += 1
                if example["label"] >= 0 and counts[label] <= most_per_class:
                    yield Entry(label, f"tfds:{name}, {split} record {number}", example["image"])

    return Catalog(entries, f"{stamp(sorted(Path(builder.data_dir).iterdir()))} {most_per_class}")


def meta_dataset_catalog(folder: Path, most_per_class: int) -> Catalog:
    """One file of records for each class, split as its specification says."""
    try:
        specification = json.loads((folder / SPECIFICATION).read_bytes())
        order = [
            ours for theirs, ours in META_DATASET_SPLITS.items() for _ in range(_count(specification, theirs))
        ]
        labels = [f"{number} {specification['class_names'][str(number)]}" for number in range(len(order))]
        files = [
            folder / specification["file_pattern"].replace("{}", str(number)) for number in range(len(order))
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder / SPECIFICATION} is not a specification of Meta-Dataset ({error!r})."
        ) from error
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{missing[0]} is missing; convert that data set again.")

    def entries() -> Iterator[Entry]:
        for label, file in zip(labels, files, strict=True):
            for number, picture in sample_of(enumerate(_pictures(file)), most_per_class):
                yield Entry(label, f"{file}, record {number}", picture)

    return Catalog(
        entries, f"{stamp(files)} {labels} {most_per_class}", dict(zip(labels, order, strict=True))
    )


def _count(specification: dict[str, Any], split: str) -> int:
    """The classes of a split: ImageNet's are the leaves of a graph, and Omniglot's come in alphabets."""
    if "split_subgraphs" in specification:
        return sum(not node["children_ids"] for node in specification["split_subgraphs"][split])
    if "superclasses_per_split" in specification:
        counts = [specification["superclasses_per_split"][name] for name in META_DATASET_SPLITS]
        place = list(META_DATASET_SPLITS).index(split)
        alphabets = range(sum(counts[:place]), sum(counts[: place + 1]))
        return sum(specification["classes_per_superclass"][str(alphabet)] for alphabet in alphabets)
    return specification["classes_per_split"][split]


def _pictures(file: Path) -> Iterator[bytes]:
    for module in ("grain", "tensorflow_datasets"):
        require_extra(module, "tfds", "Reading Meta-Dataset")
    from google.protobuf.message import DecodeError
    from grain.experimental import TFRecordIterDataset
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        for record in TFRecordIterDataset(str(file)):
            yield tf_example_pb2.Example.FromString(record).features.feature["image"].bytes_list.value[0]
    except (ValueError, IndexError, DecodeError) as error:
        raise UserError(f"{file} is damaged ({error}); convert that data set again.") from error
