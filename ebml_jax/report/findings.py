"""All that a report is made from, and the contents of metrics.json from what was measured on each task."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ebml_jax.data import Splits
from ebml_jax.evaluation.calibrating import LearningCurve
from ebml_jax.evaluation.evaluator import Results
from ebml_jax.evaluation.importance import Importance
from ebml_jax.evaluation.metrics import detection_metrics, mean_metric, median_metric
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.method import Method, Trained
from ebml_jax.numerics.compiling import hasty
from ebml_jax.training.checkpoints import History


def compiled_for(method: Method) -> Callable[[Callable], Callable]:
    """From `function(method, ...)` to its compiled form, which all the reports of that method share."""
    return functools.cache(
        lambda function: jax.jit(functools.partial(function, method), compiler_options=hasty(1))
    )


class Findings(NamedTuple):
    settings: Mapping[str, Any]
    """The config, by its dotted keys."""
    splits: Splits
    method: Method
    model: Trained
    """The first member, if there are several."""
    calibration: Calibration
    history: History
    step: int
    results: dict[str, Results]
    metrics: dict[str, float]
    curve: LearningCurve
    compiled: Callable[[Callable], Callable]
    """See `compiled_for`."""
    importances: Sequence[Importance] = ()

    @property
    def shots(self) -> int:
        """The largest support set among the ID tasks."""
        return int(self.results["id"].tasks.support.mask.sum(-1).max())

    @property
    def main_results(self) -> dict[str, Results]:
        """The ID tasks at their full support size, and the OOD tasks if there are any."""
        return {split: self.results[split] for split in ("id", "ood") if split in self.results}


def summarise(results: dict[str, Results]) -> dict[str, float]:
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


def summarise_domains(results: dict[str, Results], names: tuple[str, ...], score: str) -> dict[str, float]:
    """A classifier's figures for each domain. An OOD domain's AUROC is against all ID tasks."""
    summary: dict[str, float] = {}
    for split in results.keys() & {"id", "ood"}:
        result, familiar = results[split], results["id"]
        for family in np.unique(result.tasks.family):
            own, prefix = result.tasks.family == family, f"domain/{names[family]}"
            for name in result.errors.keys() & {"accuracy", "accuracy_adapted", "accuracy_gain", "flagged"}:
                summary |= mean_metric(f"{prefix}/{name}", result.errors[name][own], result.groups[own])
            if split == "ood":
                scores = familiar.scores[score], result.scores[score][own]
                summary |= detection_metrics(prefix, *scores, (familiar.groups, result.groups[own]))
    return dict(sorted(summary.items()))
