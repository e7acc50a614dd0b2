"""What a run leaves for people: metrics.json, tasks.csv, report.html and a summary in the terminal."""

import math

import jinja2
import numpy as np
import pandas as pd

from ebml_jax import __version__
from ebml_jax.config import flatten
from ebml_jax.evaluation.findings import Findings
from ebml_jax.evaluation.plots import draw_all
from ebml_jax.evaluation.tables import tables

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def json_metrics(findings: Findings) -> dict[str, float | None]:
    """JSON has no NaN, so a figure that is not finite becomes null."""
    return {key: value if math.isfinite(value) else None for key, value in findings.metrics.items()}


def tasks_csv(findings: Findings) -> str:
    # The apostrophe keeps a spreadsheet from running a family's name as a formula.
    names = np.array(["'" * name.startswith(FORMULA_STARTS) + name for name in findings.splits.families])
    parts = [
        pd.DataFrame(
            {
                "split": split,
                "task": np.arange(len(results.groups)),
                "family": names[results.tasks.family],
                "group": pd.Series(results.groups, dtype="Int64").mask(results.groups < 0),
                "shots": results.tasks.support.mask.sum(-1),
                **dict(sorted(results.errors.items())),
                **results.measured.scores,
            }
        )
        for split, results in findings.main_results.items()
    ]
    return pd.concat(parts).to_csv(index=False, lineterminator="\n")


def text_summary(findings: Findings) -> str:
    blocks = [" ".join(_facts(findings))]
    for table in tables(findings):
        rows = [table.header, *table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
        blocks.append("\n".join("   ".join(line).rstrip() for line in lines))
    return "\n\n".join(blocks)


def report_html(findings: Findings) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ebml_jax.evaluation", "."), autoescape=True)
    return environment.get_template("report.html.jinja").render(
        title=f"{findings.config.learner.name} on {findings.config.data.name}",
        facts=[*_facts(findings), *findings.splits.notes],
        tables=tables(findings),
        plots=list(draw_all(findings)),
        settings=flatten(findings.config),
        version=__version__,
    )


def _facts(findings: Findings) -> list[str]:
    config = findings.config
    counts = " + ".join(f"{config.eval.tasks:,} {split.upper()}" for split in findings.main_results)
    facts = [f"Step {findings.step:,} of {config.train.steps:,}; {counts} {config.eval.split} tasks."]
    if config.train.keep == "best":
        facts.append("The model is the one with the lowest validation error.")
    if skipped := findings.history and findings.history[-1]["skipped"]:
        facts.append(f"{skipped:,} updates were not finite and were skipped.")
    return [*facts, "± gives 95% intervals."]
