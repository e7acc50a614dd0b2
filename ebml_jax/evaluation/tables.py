"""The metrics as the two tables that the terminal and the report show."""

from typing import NamedTuple

from ebml_jax.evaluation.findings import Findings
from ebml_jax.evaluation.metrics import Detection

MEANINGS = {
    "mse": "Mean squared error of the mean prediction",
    "bce": "Binary cross-entropy of the mean prediction",
    "nll": "Negative log-likelihood of a query; under the data energy, if there is one",
    "nll_head": "Negative log-likelihood under the learner's Gaussian head",
    "r2": "Squared correlation of predictions and targets",
    "spread": "Standard deviation between sampled solutions",
    "adapted": "After adaptation (Eq. 11)",
    "adapted_without_prior": "After adaptation without the prior energy",
    "energy_minimum": "Of the data energy's minimum (Eq. 10)",
    "one_sample": "Of a single sampled solution",
    "support": "Of a single sampled solution, on its support set",
    "energy_sum": "Data energy of the support set plus prior energy (Eq. 9)",
    "data_energy": "Its first term alone",
    "prior_energy": "Its second term alone",
    "snll": "The learner's negative log-likelihood of the support set",
    "std": "The learner's predicted standard deviation",
}
REFERENCE = "A simple reference model on the same tasks"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    meanings: list[str]


def tables(findings: Findings) -> list[Table]:
    return [_errors(findings), *([_detection(findings)] if "ood" in findings.results else [])]


def _errors(findings: Findings) -> Table:
    paper = dict(findings.config.paper)
    keys = [key for key in findings.metrics if not key.startswith("detect/") and not key.endswith("_ci95")]
    columns = 3 if paper.keys() & keys else 2
    rows = [
        [key, _figure(findings, key), f"{paper[key]:g}" if key in paper else ""][:columns] for key in keys
    ]
    names = [key.partition("/")[2] for key in keys]
    meanings = [MEANINGS.get(name) or MEANINGS.get(name.partition("_")[2], REFERENCE) for name in names]
    return Table("Prediction", ["metric", "this run", "paper"][:columns], rows, meanings)


def _detection(findings: Findings) -> Table:
    paper, scores = dict(findings.config.paper), findings.results["id"].measured.scores
    names = [name for name in MEANINGS if name in scores] + [name for name in scores if name not in MEANINGS]
    columns = 5 if any(key.startswith("detect/") for key in paper) else 4

    def row(name: str) -> list[str]:
        keys = [f"detect/{name}/{field}" for field in Detection._fields]
        theirs = " / ".join(f"{100 * paper[key]:.2f}" for key in keys if key in paper)
        return [name, *(_figure(findings, key) for key in keys), theirs][:columns]

    header = ["score", "AUROC %", "AUPR %", "FPR95 %", "paper"][:columns]
    return Table(
        "OOD detection", header, [*map(row, names)], [MEANINGS.get(name, REFERENCE) for name in names]
    )


def _figure(findings: Findings, key: str) -> str:
    value, interval = findings.metrics[key], findings.metrics[f"{key}_ci95"]
    if key.startswith("detect/"):
        return f"{100 * value:.2f} ± {100 * interval:.2f}"
    digits = 4 if abs(value) < 1 else 3 if abs(value) < 10 else 1
    return f"{value:.{digits}f} ± {interval:.{digits}f}"
