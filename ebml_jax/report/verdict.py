"""Whether the model beat the simple ones, in plain words."""

import numpy as np

from ebml_jax.evaluation.metrics import mean_metric
from ebml_jax.learners.deep_mixed import DeepMixed
from ebml_jax.report.findings import Findings

FEWEST_TASKS = 5
TITLES = {
    "mixed_model": "a linear mixed model",
    "task_mean": "each task's mean",
    "ridge": "ridge regression on each task",
    "gp": "a Gaussian process on each task",
    "tanimoto_gp": "a Tanimoto Gaussian process on each task",
    "boosting": "pooled boosting",
    "boosting_shifted": "pooled boosting shifted to each task",
}


def simple_models(findings: Findings) -> list[str]:
    """Those that predict."""
    error = findings.method.learner.likelihood.error_name
    return [name for name in findings.splits.references if f"{error}_{name}" in findings.results["id"].errors]


def verdict(findings: Findings) -> list[str]:
    """Sentences from the paired errors on ID tasks; none if there is no simple model."""
    if not (names := simple_models(findings)):
        return []
    results, error = findings.results["id"], findings.method.learner.likelihood.error_name
    ranked = sorted(names, key=lambda name: findings.metrics[f"id/{error}_{name}"])
    if len(np.unique(results.groups)) < FEWEST_TASKS and results.groups.min() >= 0:
        return [f"There are too few held-out tasks for a verdict. The best simple model is {ranked[0]}."]

    def against(name: str) -> tuple[int, str]:
        """Whether the model is clearly better, 1, or worse, -1, and by how much."""
        theirs = results.errors[f"{error}_{name}"]
        gains = (theirs - results.errors[error]) / theirs.mean()
        gain, interval = mean_metric("gain", gains, results.groups).values()
        clear = int(np.sign(gain)) if abs(gain) > interval else 0
        amount = f"{abs(gain):.1%} ± {interval:.1%} {'below' if gain > 0 else 'above'}"
        noise = "more than noise" if clear else "within noise"
        best = " (the best simple model)" if name == ranked[0] else ""
        return clear, f"{amount} that of {TITLES.get(name, name)}{best}, which is {noise}"

    outcome, evidence = against(ranked[0])
    headline = {1: "helped", 0: "made no clear difference", -1: "did not help"}[outcome]
    labels = f"With up to {findings.shots} labels of a new task"
    sentences = [f"Meta-learning {headline}. {labels}, the model's error is {evidence}."]
    # The mixed model is always named, and so is the best of the others.
    if "mixed_model" in ranked and len(ranked) > 1:
        sentences.append(f"It is {against(ranked[1] if ranked[0] == 'mixed_model' else 'mixed_model')[1]}.")
    if isinstance(findings.method.learner, DeepMixed):
        params = findings.model.params.learner
        weights = {"the network": params["trust"], "the molecule model": params.get("molecule_share", 0)}
        confirmed = [
            f"Held-out tasks confirmed {name}, which counts with a weight of {np.mean(weight):g}."
            for name, weight in weights.items()
            if np.any(weight)
        ]
        sentences += confirmed or [
            "Held-out tasks did not confirm the network, so the hierarchical model predicts alone."
        ]
    return sentences
