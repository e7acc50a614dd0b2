"""A trained image classifier as users hold it."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ebml_jax.columns.inputs import Picture
from ebml_jax.columns.labels import class_columns
from ebml_jax.data.images.backbone import Extractor
from ebml_jax.data.images.catalog import image_paths
from ebml_jax.data.images.decoding import Decoder, is_readable_name
from ebml_jax.errors import UserError
from ebml_jax.inference.answer import Calibrated, Inference
from ebml_jax.inference.replies import ALPHA, Question
from ebml_jax.inference.temperature import Temperatures
from ebml_jax.networks.backbone import Frozen
from ebml_jax.serving.batching import MethodAnswerer, bucket
from ebml_jax.serving.results import Result, require_options, result_fields, warn_of_few_tasks
from ebml_jax.serving.saving import Origin, Saveable
from ebml_jax.settings import MOST_POINTS

if TYPE_CHECKING:
    import pandas as pd

MOST_SUPPORT_IMAGES = 1_024
IMAGES_AT_ONCE = 256
MOST_NAMED = 10

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(Result):
    """The answer for one task.

    Attributes:
        classes: The support set's labels, in order.
        queries: The path of each query image, or its number.
        labels: (queries,), the likeliest class of each.
        probabilities: (queries, classes), calibrated on held-out tasks.
        support: The path or number of each support image, in the order of `support_energy`.
    """

    classes: np.ndarray
    queries: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray
    support: np.ndarray

    def to_frame(self) -> "pd.DataFrame":
        """One row for each query, as the predict command writes them."""
        import pandas as pd

        columns = {
            "image": self.queries,
            **class_columns(self.classes, self.probabilities),
        }
        verdict = {name: getattr(self, name) for name in ("ood_score", "ood_p_value", "is_ood", "adapted")}
        return pd.DataFrame(columns | verdict)


class Classifier(Saveable):
    """`load` gives one for a work directory that was trained on images."""

    def __init__(
        self,
        inference: Inference,
        model: Calibrated,
        picture: Picture,
        backbone: Frozen | None,
        temperatures: Temperatures,
        origin: Origin,
    ) -> None:
        self._answer, self._origin = MethodAnswerer(inference, model), origin
        self._picture, self._method = picture, inference.method
        self._extract = Extractor(backbone) if backbone and picture.as_features else np.asarray
        self._temperatures = temperatures
        self._most_scored = int(model.calibration.sizes[-1])

    def predict(
        self,
        support: Any,
        queries: Any,
        *,
        labels: Sequence[Any] | None = None,
        adapt: str = "auto",
        alpha: float = ALPHA,
        seed: int = 0,
    ) -> Classification:
        """Labels the queries from a few examples of each class, and says whether the task is familiar.

        Args:
            support: A folder with a folder of images for each class; or a list of images, with `labels`.
            queries: A folder of images, one image file, or a list of images. An image is a path, a PIL image
                or an array.
            adapt: "never", "always", or "auto" to adapt under the prior if the task looks unfamiliar.
            alpha: The share of familiar tasks that may be flagged.
            seed: Decides a stochastic learner's solutions, and how many images are grouped for the p-value.
        """
        require_options(adapt, alpha, seed=seed)
        examples, example_names = _listed(support, "support", MOST_SUPPORT_IMAGES)
        pictures, names = _listed(queries, "queries", MOST_POINTS)
        classes, numbers = np.unique(_labels(support, examples, labels), return_inverse=True)
        ways = self._method.learner.likelihood.targets
        if len(classes) < 2:
            raise UserError(f"The support set has only the class {classes[0]}; it needs at least two.")
        if len(classes) > ways and not self._method.takes_any_classes:
            raise UserError(
                f"The support set has {len(classes)} classes, and this learner tells at most {ways} apart; "
                "train it with a larger data.ways, or use prototypes or tsa."
            )
        y = np.eye(max(ways, len(classes)), dtype=np.float32)[numbers]
        subsets = self._subsets(numbers, ways, seed)
        question = Question(self._encode(examples, example_names), y, self._encode(pictures, names), subsets)
        (reply,) = self._answer.seeded(seed)([question], adapt)
        warn_of_few_tasks([reply], alpha)
        probabilities = np.mean(reply.forecast.samples, 0)[:, : len(classes)]
        return Classification(
            classes=classes,
            queries=np.array(names),
            labels=classes[probabilities.argmax(-1)],
            probabilities=self._temperatures.applied(probabilities, len(examples) / len(classes)),
            support=np.array(example_names),
            **result_fields(reply, len(examples), alpha),
        )

    def _subsets(self, numbers: np.ndarray, ways: int, seed: int) -> np.ndarray:
        """Random subsets that are shaped like calibration tasks, and together hold every image."""
        generator = np.random.default_rng(seed)
        order = generator.permutation(numbers.max() + 1)
        members = [generator.permutation(np.flatnonzero(numbers == each)) for each in order]
        shots = max(min(*map(len, members), self._most_scored // ways), 1) if len(members) >= ways else 1
        groups = [
            (2 * members)[first : first + min(ways, len(members))] for first in range(0, len(members), ways)
        ]
        subsets = [
            np.sort([rows.take(range(start, start + shots), mode="wrap") for rows in group], axis=None)
            for group in groups
            for start in range(0, max(map(len, group)), shots)
        ]
        padded = np.full((bucket(len(subsets)), max(self._most_scored, ways)), -1)
        padded[: len(subsets), : len(subsets[0])] = subsets
        return padded

    def _encode(self, pictures: Sequence[Any], names: Sequence[str]) -> np.ndarray:
        decode = Decoder(self._picture.size, self._picture.resolution, self._picture.same_spectrum)

        def batch(start: int) -> np.ndarray:
            pairs = zip(pictures[start : start + IMAGES_AT_ONCE], names[start:], strict=False)
            return self._extract(np.stack([decode(picture, name) for picture, name in pairs]))

        return np.concatenate([batch(start) for start in range(0, len(pictures), IMAGES_AT_ONCE)])


def _listed(given: Any, role: str, most: int) -> tuple[list[Any], list[str]]:
    """The images, and their names."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
        pictures: list[Any] = _readable_in(path) if path.is_dir() else [path]
    elif hasattr(given, "__iter__") and not _is_one_image(given):
        pictures = list(given)
    else:
        raise UserError(f"{role} must be a folder or a list of images; put a single image in a list.")
    if not 0 < len(pictures) <= most:
        raise UserError(f"There are {len(pictures):,} images in {role}; there must be from 1 to {most:,}.")
    return pictures, [
        os.fsencode(each).decode(errors="replace") if isinstance(each, str | os.PathLike) else f"{role}[{n}]"
        for n, each in enumerate(pictures)
    ]


def _readable_in(folder: Path) -> list[Path]:
    names = image_paths(folder)
    if others := [name for name in names if not is_readable_name(name)]:
        kept = {Path(name).parent for name in names if is_readable_name(name)}
        lost = sorted(map(str, {Path(name).parent for name in others} - kept - {Path()}))
        message = "Warning: passed over %d of the pictures in %s, such as %s%s; save them as PNG or JPEG."
        whole = f", and so all of {', '.join(lost)}" if lost else ""
        _log.warning(message, len(others), folder, ", ".join(others[:MOST_NAMED]), whole)
    return [folder / name for name in names if is_readable_name(name)]


def _is_one_image(given: Any) -> bool:
    shape: Sequence[int] = getattr(given, "shape", ())
    return len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3, 4))


def _labels(support: Any, examples: list[Any], labels: Sequence[Any] | None) -> Sequence[Any]:
    if not isinstance(support, str | os.PathLike):
        if labels is None or len(labels) != len(examples):
            raise UserError(
                f"A list of {len(examples)} support images needs as many labels, as labels=[...]."
            )
        return labels
    folder = Path(support).expanduser()
    if loose := [path for path in examples if folder in (path, path.parent)]:
        raise UserError(
            f"{loose[0]} has no class; put each class's images in a folder of their own, inside --support."
        )
    return [path.parent.relative_to(folder).as_posix() for path in examples]
