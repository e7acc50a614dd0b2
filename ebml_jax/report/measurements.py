"""What was measured on any model's held-out tasks, and the files metrics.json and tasks.csv."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebml_jax.columns.schema import Schema
from ebml_jax.evaluation.importance import Importance
from ebml_jax.evaluation.metrics import detection_metrics, mean_metric, median_metric
from ebml_jax.files import fingerprint
from ebml_jax.inference.calibration import Calibration, LearningCurve

TASKS_OF_A_HASH = 32
"""The few labels of a single task could be guessed from its hash."""


class TaskFigures(NamedTuple):
    """Of one set of held-out tasks, along a leading axis."""

    groups: np.ndarray
    families: np.ndarray
    shots: np.ndarray
    signatures: np.ndarray
    """A number that depends on each task's labels. tasks.csv gets only what `hashed` makes of them."""
    p_values: np.ndarray
    errors: dict[str, np.ndarray]
    scores: dict[str, np.ndarray]
    residuals: np.ndarray | None = None
    """(tasks, queries, targets), as `Labels.residuals` gives them, if the targets have intervals."""
    pairs: tuple[np.ndarray, np.ndarray] | None = None
    """The predictions and the labels of all real queries, in the data's own units."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurements:
    """`figures` are those of "id", of "ood" if there are such tasks, and of each of them with "_<n>_shot"."""

    settings: Mapping[str, Any]
    """The config, by its dotted keys."""
    schema: Schema
    figures: dict[str, TaskFigures]
    metrics: dict[str, float]
    error_name: str
    main_score: str
    calibration: Calibration
    curve: LearningCurve
    references: tuple[str, ...] = ()
    """The names of the simple models."""
    group_names: tuple[str, ...] = ()
    importances: Sequence[Importance] = ()
    history: Sequence[dict[str, float]] = ()

    @property
    def shots(self) -> int:
        """The largest support set among the ID tasks."""
        return int(self.figures["id"].shots.max())

    @property
    def main_figures(self) -> dict[str, TaskFigures]:
        """The ID tasks at their full support size, and the OOD tasks if there are any."""
        return {split: self.figures[split] for split in ("id", "ood") if split in self.figures}

    def json_metrics(self) -> dict[str, float | None]:
        """JSON has no NaN, so a figure that is not finite becomes null."""
        return {key: value if math.isfinite(value) else None for key, value in self.metrics.items()}

    def tasks_csv(self) -> str:
        import pandas as pd

        from ebml_jax.tables.writing import as_inert

        names, parts = dict(enumerate(self.group_names)), []
        for split, figures in self.main_figures.items():
            identity = {
                "split": split,
                "task": np.arange(len(figures.groups)),
                "family": figures.families,
                "group": [names.get(group, "" if group < 0 else str(group)) for group in figures.groups],
                "shots": figures.shots,
                "signature": hashed(figures.signatures),
            }
            measured = dict(sorted(figures.errors.items())) | figures.scores
            parts.append(pd.DataFrame(identity | measured).assign(p_value=figures.p_values))
        table = pd.concat(parts, ignore_index=True)
        return as_inert(table).to_csv(index=False, lineterminator="\n")


def hashed(signatures: np.ndarray) -> list[str]:
    """For each task, the hash of a run of tasks around it, by which `compare` recognises them."""
    runs = np.array_split(np.asarray(signatures, np.float32) + 0, max(len(signatures) // TASKS_OF_A_HASH, 1))
    return [f"h{fingerprint([run])}" for run in runs for _ in run]


def summarise(results: Mapping[str, TaskFigures]) -> dict[str, float]:
    """Means over the tasks of each split, and how well each score tells the splits apart."""
    summary: dict[str, float] = {}
    for split, result in results.items():
        for name in sorted(result.errors):
            summary |= mean_metric(f"{split}/{name}", result.errors[name], result.groups)
            if name == "r2":
                summary |= median_metric(f"{split}/r2_median", result.errors[name], result.groups)
    for split in (split for split in results if split.startswith("ood")):
        size = split.removeprefix("ood")
        familiar, unfamiliar = results[f"id{size}"], results[split]
        groups = familiar.groups, unfamiliar.groups
        for name, scores in familiar.scores.items():
            summary |= detection_metrics(f"detect{size}/{name}", scores, unfamiliar.scores[name], groups)
    return summary
