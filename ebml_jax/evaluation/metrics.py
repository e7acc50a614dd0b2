"""Means and detection metrics, with bootstrap intervals that resample whole groups of tasks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ebml_jax.numerics.dealing import group_numbers

RESAMPLES = 200
CAUGHT = 0.95


class Detection(NamedTuple):
    """How well a score ranks OOD tasks, the positive class, above the others."""

    auroc: float
    aupr: float
    """Average precision. It depends on the share of OOD tasks."""
    fpr95: float
    """The share of in-distribution tasks that are flagged when 95% of the OOD tasks are."""


def roc(
    familiar: np.ndarray, unfamiliar: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at every threshold. A score that is NaN counts as the least familiar."""
    # scikit-learn's checks of its input would take ten times as long, for each of thousands of resamples.
    is_ood = np.repeat([False, True], [len(familiar), len(unfamiliar)])
    scores = np.concatenate([familiar, unfamiliar], dtype=float)
    scores = np.nan_to_num(scores, nan=1e300, posinf=1e300, neginf=-1e300)
    weights = np.ones(len(scores)) if weights is None else weights
    drawn = weights > 0
    _, threshold = np.unique(-scores[drawn], return_inverse=True)
    false, true = (np.bincount(threshold + 1, (weights * own)[drawn]).cumsum() for own in (~is_ood, is_ood))
    return false / false[-1], true / true[-1]


def detection(familiar: np.ndarray, unfamiliar: np.ndarray, weights: np.ndarray | None = None) -> Detection:
    """`weights` has one entry for each of `familiar`, then for each of `unfamiliar`."""
    weights = np.ones(len(familiar) + len(unfamiliar)) if weights is None else weights
    false, true = roc(familiar, unfamiliar, weights)
    caught, mistaken = true[1:] * weights[len(familiar) :].sum(), false[1:] * weights[: len(familiar)].sum()
    auroc, aupr = np.trapezoid(true, false), np.diff(true) @ (caught / (caught + mistaken))
    return Detection(float(auroc), float(aupr), fpr95=float(false[np.argmax(true >= CAUGHT - 1e-12)]))


def half_width(statistic: Callable[[np.ndarray], float | Detection], *groups: np.ndarray) -> np.ndarray:
    """Half the width of a 95% interval of `statistic(weights)`, from its bootstrap standard error.

    Each of `groups` labels one sample of tasks, and is resampled by itself. Tasks with the same label,
    such as one station's, are not independent and are drawn together. The label -1 is shared with no task.
    """
    generator = np.random.default_rng(0)

    def weights(labels: np.ndarray) -> np.ndarray:
        which = group_numbers(labels)
        count = which.max() + 1
        return generator.multinomial(count, np.full(count, 1 / count), RESAMPLES)[:, which]

    resamples = np.concatenate([weights(labels) for labels in groups], axis=1)
    return 1.96 * np.std([statistic(row) for row in resamples], axis=0, ddof=1)


def standard_errors(values: np.ndarray, groups: Any) -> float:
    """How many of them the mean lies above zero."""
    deviations = np.bincount(group_numbers(np.asarray(groups)), values - values.mean())
    return float(values.sum() / max(np.linalg.norm(deviations), 1e-30))


def mean_metric(name: str, values: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    interval = half_width(lambda weights: float(np.average(values, weights=weights)), groups)
    return {name: float(values.mean(dtype=float)), f"{name}_ci95": float(interval)}


def median_metric(name: str, values: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    median = functools.partial(np.quantile, values, 0.5, method="inverted_cdf")
    interval = half_width(lambda weights: median(weights=weights), groups)
    return {name: float(np.median(values)), f"{name}_ci95": float(interval)}


def detection_metrics(
    name: str, familiar: np.ndarray, unfamiliar: np.ndarray, groups: tuple[np.ndarray, np.ndarray]
) -> dict[str, float]:
    intervals = half_width(lambda weights: detection(familiar, unfamiliar, weights), *groups)
    values, metrics = detection(familiar, unfamiliar), dict[str, float]()
    for field, value, interval in zip(Detection._fields, values, intervals, strict=True):
        metrics |= {f"{name}/{field}": value, f"{name}/{field}_ci95": float(interval)}
    return metrics


def coverage(residuals: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The share of each task's `residuals`, (tasks, queries, targets), that lie within its `widths`."""
    inside, known = residuals <= np.asarray(widths)[:, None], ~np.isnan(residuals)
    # A task whose queries are all bounds counts as the others do on average.
    return np.where(known.any((1, 2)), inside.sum((1, 2)) / known.sum((1, 2)).clip(1), inside[known].mean())
