"""Figures of whether p-values and intervals mean what they say."""

import numpy as np

from ebml_jax.evaluation.evaluator import coverage
from ebml_jax.report.findings import Findings
from ebml_jax.report.plots.canvas import (
    ID_COLOUR,
    OOD_COLOUR,
    SPLIT_NAMES,
    Plot,
    finish,
    panels,
    shared_legend,
)

SHOWN_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
MOST_DOTS = 3_000


def calibration_curves(findings: Findings) -> Plot | None:
    continuous = findings.method.learner.likelihood.continuous
    figure, ((alarms, *others),) = panels(1, 3 if continuous else 1, height=3.2)
    for (split, results), colour in zip(findings.main_results.items(), (ID_COLOUR, OOD_COLOUR), strict=False):
        alphas = np.linspace(0, 0.3, 121)
        flagged = np.mean(np.asarray(results.measured.verdict.p_value)[:, None] <= alphas, axis=0)
        alarms.plot(alphas, flagged, color=colour, label=SPLIT_NAMES[split])
        if continuous:
            tasks, fit, target = results.tasks, results.measured.fit, findings.splits.schema.targets[0]
            covered = [coverage(findings.calibration, tasks, fit, level).mean() for level in SHOWN_LEVELS]
            others[0].plot(SHOWN_LEVELS, covered, ".-", color=colour)
            pairs = (target.decode(np.asarray(part)[tasks.query.mask]) for part in (fit.mean, tasks.query.y))
            stride = -(-int(tasks.query.mask.sum()) // MOST_DOTS)
            others[1].plot(
                *(values[::stride] for values in pairs), ".", color=colour, markersize=2, alpha=0.4
            )
            others[0].set(xlabel="level of the intervals", ylabel="share of targets covered")
            others[1].set(xlabel=f"predicted {target.name}", ylabel=f"observed {target.name}")
    alarms.set(xlabel="α", ylabel="share of tasks flagged")
    for axes in (alarms, *others):
        axes.axline((axes.get_xlim()[0],) * 2, slope=1, color="grey", linestyle=":")
    shared_legend(figure, alarms)
    return finish(figure, "Calibration", "On test tasks. ID tasks should follow the dotted lines.")
