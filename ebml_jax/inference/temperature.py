"""Temperature scaling (Guo et al., 2017): p ∝ p^(1/T) makes a classifier as sure as it is right."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

CANDIDATES = np.geomspace(0.02, 50, 161)
SMALLEST_PROBABILITY = 1e-37
"""Single precision rounds a smaller one to zero."""


class Temperatures(NamedTuple):
    """One for each number of examples of a class. The default changes nothing."""

    shots: np.ndarray = np.ones(1)
    values: np.ndarray = np.ones(1)

    def applied(self, probabilities: np.ndarray, shots: float) -> np.ndarray:
        log_temperature = np.interp(np.log(shots), np.log(self.shots), np.log(self.values))
        return np.exp(log_tempered(probabilities, np.exp(log_temperature)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"temperatures": np.array(self)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Temperatures":
        """Earlier releases stored none."""
        return Temperatures(*arrays.get("temperatures", ()))


def log_tempered(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    logits = np.log(np.maximum(probabilities, SMALLEST_PROBABILITY, dtype=float)) / temperature
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def best_temperature(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """That of the lowest log loss. Both arguments are (queries, classes), and the labels are one-hot."""
    if not len(labels):
        return 1.0
    # As in Platt's scaling, a few queries without a mistake must not give certainty.
    targets = (len(labels) * labels + 1) / (len(labels) + labels.shape[-1])
    losses = [-(targets * log_tempered(probabilities, each)).sum() for each in CANDIDATES]
    return float(CANDIDATES[np.argmin(losses)])
