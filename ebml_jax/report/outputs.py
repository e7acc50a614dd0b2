"""What a run leaves for people: metrics.json, tasks.csv, report.html and a summary in the terminal."""

import math
from collections.abc import Sequence

import jinja2
import numpy as np
import pandas as pd

from ebml_jax import __version__
from ebml_jax.data.base import Figure
from ebml_jax.data.tables.writing import as_inert
from ebml_jax.inference.answer import ALPHA
from ebml_jax.report.findings import Findings
from ebml_jax.report.plots import draw_all
from ebml_jax.report.tables import tables
from ebml_jax.report.verdict import verdict
from ebml_jax.task import Task

NEWER_COLUMNS = (
    "classifiers_covered",
    "alarm",
    "task_energy",
    "tails",
    "patterns",
    "blur",
    "nearest_tanimoto",
)


def json_metrics(findings: Findings) -> dict[str, float | None]:
    """JSON has no NaN, so a figure that is not finite becomes null."""
    return {key: value if math.isfinite(value) else None for key, value in findings.metrics.items()}


def tasks_csv(findings: Findings) -> str:
    names, groups = np.array(findings.splits.families), dict(enumerate(findings.splits.group_names))
    parts = []
    for split, results in findings.main_results.items():
        identity = {
            "split": split,
            "task": np.arange(len(results.groups)),
            "family": names[results.tasks.family],
            "group": [groups.get(group, "" if group < 0 else str(group)) for group in results.groups],
            "shots": results.tasks.support.mask.sum(-1),
            "signature": _signatures(results.tasks),
        }
        figures = dict(sorted(results.errors.items())) | results.scores
        parts.append(pd.DataFrame(identity | figures).assign(p_value=results.measured.verdict.p_value))
    table = pd.concat(parts, ignore_index=True)
    # Released columns keep their places.
    table = table[sorted(table, key=lambda name: (name in NEWER_COLUMNS, name.endswith("_mixed_model")))]
    return as_inert(table).to_csv(index=False, lineterminator="\n")


def figures_csv(figures: Sequence[Figure]) -> str:
    return as_inert(pd.DataFrame(figures)).to_csv(index=False, lineterminator="\n")


def _signatures(tasks: Task) -> np.ndarray:
    """A number by which `compare` recognises each task."""
    level = np.mean(tasks.support.y, axis=(1, 2), where=np.asarray(tasks.support.mask)[..., None])
    return level if tasks.classes is None else np.asarray(tasks.classes).sum(-1)


def text_summary(findings: Findings) -> str:
    blocks = [" ".join(verdict(findings)), " ".join(_facts(findings))]
    for table in (table for table in tables(findings) if not table.caption):
        rows = [table.header, *table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
        blocks.append("\n".join("   ".join(line).rstrip() for line in lines))
    return "\n\n".join(filter(None, blocks))


def report_html(findings: Findings) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ebml_jax.report", "."), autoescape=True)
    template, settings = environment.get_template("report.html.jinja"), findings.settings
    title = f"{settings['learner.name']} on {settings['data.name']}"
    facts = [*_facts(findings), *findings.splits.notes, *findings.splits.warnings]
    content = {
        "verdict": verdict(findings),
        "facts": facts,
        "tables": tables(findings),
        "plots": list(draw_all(findings)),
    }
    return template.render(content, title=title, settings=settings, version=__version__)


def _facts(findings: Findings) -> list[str]:
    settings, step = findings.settings, findings.step
    counts = " + ".join(f"{settings['eval.tasks']:,} {split.upper()}" for split in findings.main_results)
    facts = [f"Step {step:,} of {settings['train.steps']:,}; {counts} {settings['eval.split']} tasks."]
    if settings["train.keep"] == "best":
        facts.append("The model is the one that did best on validation tasks.")
    if findings.splits.members:
        facts.append(
            "Each task is predicted by the member that did not train on it. "
            "The same tasks calibrate, so false alarms and coverage are near their targets by design."
        )
    if (count := round(float(findings.calibration.weights[0].sum()))) < 1 / ALPHA - 1:
        too_few = f"too few to flag any task at α = {ALPHA}, which takes {round(1 / ALPHA) - 1}"
        facts.append(f"There are only {count} calibration tasks, {too_few}. The intervals are rough too.")
    if (most := findings.calibration.sizes[-1]) < findings.shots:
        effect = f"alarms read a task's support rows {most} at a time"
        facts.append(f"The calibration tasks are small, so {effect}.")
    if skipped := findings.history and findings.history[-1]["skipped"]:
        facts.append(f"{skipped:,} updates were not finite and were skipped.")
    return [*facts, "± gives 95% intervals."]
