"""All that a report is made from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ebml_jax.data import Splits
from ebml_jax.evaluation.evaluator import Results
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.method import Method, Trained
from ebml_jax.training.checkpoints import History


@dataclasses.dataclass(frozen=True)
class Findings:
    settings: Mapping[str, Any]
    """The config, by its dotted keys."""
    splits: Splits
    method: Method
    model: Trained
    calibration: Calibration
    history: History
    step: int
    results: dict[str, Results]
    metrics: dict[str, float]

    @property
    def shots(self) -> int:
        """The largest support set among the ID tasks."""
        return int(self.results["id"].tasks.support.mask.sum(-1).max())

    @property
    def main_results(self) -> dict[str, Results]:
        """The ID tasks at their full support size, and the OOD tasks if there are any."""
        return {split: self.results[split] for split in ("id", "ood") if split in self.results}
