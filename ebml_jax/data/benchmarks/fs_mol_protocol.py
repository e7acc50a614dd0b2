"""FS-Mol's test: stratified support sets by fixed seeds, with all other rows of the assay as queries."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebml_jax.data.base import Figure, Predict
from ebml_jax.task import Points

FEWEST_NEW = 10
"""An assay counts for the figures on new molecules if so many of its queries are."""


class Assay(NamedTuple):
    """Its rows, encoded."""

    name: str
    x: np.ndarray
    y: np.ndarray
    active: np.ndarray
    new: np.ndarray
    """Whether no training assay has the molecule."""


def support_rows(active: np.ndarray, shots: int, seed: int) -> np.ndarray:
    from sklearn.model_selection import StratifiedShuffleSplit

    inactive_first = active.argsort(stable=True)
    splitter = StratifiedShuffleSplit(1, train_size=shots, test_size=len(active) - shots, random_state=seed)
    return inactive_first[next(splitter.split(inactive_first, active[inactive_first]))[0]]


def delta_auprc(active: np.ndarray, guess: np.ndarray) -> float:
    """Average precision, less that of chance."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(active, guess) - active.mean()) if 0 < active.mean() < 1 else np.nan


def out_of_sample_r2(y: np.ndarray, guess: np.ndarray, support_mean: float) -> float:
    return float(1 - ((y - guess) ** 2).sum() / ((y - support_mean) ** 2).sum()) if np.ptp(y) else np.nan


@dataclasses.dataclass(frozen=True)
class AssayProtocol:
    assays: Sequence[Assay]
    shots: Sequence[int]
    seeds: int
    classifies: bool

    def __call__(self, predict: Predict) -> Iterator[Figure]:
        """Each assay's means over the seeds, at each size that leaves it two queries."""
        name = "delta_auprc" if self.classifies else "r2_os"
        for shots, assay in ((shots, assay) for shots in self.shots for assay in self.assays):
            if len(assay.x) < shots + 2 or np.bincount(assay.active).min() == 1:
                continue
            rows = np.stack([support_rows(assay.active, shots, seed) for seed in range(self.seeds)])
            parts: Any = assay.x[rows], assay.y[rows], np.ones(rows.shape, bool)
            guesses = predict(Points(*parts), assay.x)[..., 0]
            for ending, among, fewest in ("", True, 2), ("_new_molecules", assay.new, FEWEST_NEW):
                values = [self.score(assay, *each, among, fewest) for each in zip(rows, guesses, strict=True)]
                if np.isfinite(values).any():
                    yield Figure(assay.name, f"id_{shots}_shot/{name}{ending}", float(np.nanmean(values)))

    def score(self, assay: Assay, support: np.ndarray, guess: np.ndarray, among: Any, fewest: int) -> float:
        queries = among & ~np.isin(np.arange(len(guess)), support)
        if queries.sum() < fewest:
            return np.nan
        if self.classifies:
            return delta_auprc(assay.active[queries], guess[queries])
        return out_of_sample_r2(assay.y[queries, 0], guess[queries], assay.y[support].mean())
