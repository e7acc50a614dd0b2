"""Figures for a user: how many labels to collect, and whether alarms and intervals mean what they say."""

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ebml_jax.data.targets import YesNo
from ebml_jax.evaluation.evaluator import Results, coverage
from ebml_jax.report.findings import Findings
from ebml_jax.report.plots.canvas import ID_COLOUR, SPLIT_COLOURS, Plot, finish, panels

SHOWN_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
MOST_DOTS = 3_000
PROBABILITY_BINS = 10


def error_by_labels(findings: Findings) -> Plot | None:
    sizes, errors, tasks = findings.curve
    if not findings.splits.references:
        return None
    figure, ((axes,),) = panels(1, 1, height=2.8)
    axes.plot(sizes, errors, ".-", color=ID_COLOUR)
    axes.set(
        xlabel="labelled rows of a new task",
        ylabel=findings.method.learner.likelihood.error_name,
        ylim=(0, 1.08 * np.nan_to_num(errors, posinf=0).max() or None),
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    caption = (
        f"On the {tasks:,} held-out tasks that have so many rows. More labels pay until the curve levels off."
    )
    return finish(figure, "Error against the number of labels", caption)


def calibration_curves(findings: Findings) -> Plot | None:
    likelihood, target = findings.method.learner.likelihood, findings.splits.schema.targets[0]
    of_probabilities = isinstance(target, YesNo)
    figure, (row,) = panels(
        1, 1 + likelihood.has_intervals + (likelihood.has_intervals or of_probabilities), 3.2
    )
    for split, results in findings.main_results.items():
        alphas, colour = np.linspace(0, 0.3, 121), SPLIT_COLOURS[split]
        flagged = np.mean(np.asarray(results.measured.verdict.p_value)[:, None] <= alphas, axis=0)
        row[0].plot(alphas, flagged, color=colour, label=split.upper())
        if likelihood.has_intervals:
            tasks, fit = results.tasks, results.measured.fit
            covered = [coverage(findings.calibration, tasks, fit, level).mean() for level in SHOWN_LEVELS]
            row[1].plot(SHOWN_LEVELS, covered, ".-", color=colour)
            row[1].set(xlabel="level of the intervals", ylabel="share of targets covered")
        if len(row) > 1:
            (_reliability if of_probabilities else _scatter)(row[-1], findings, results, colour)
    row[0].set(xlabel="α", ylabel="share of tasks flagged")
    for axes in row:
        axes.axline((axes.get_xlim()[0],) * 2, slope=1, color="grey", linestyle=":")
    return finish(figure, "Calibration", "On test tasks. ID tasks should follow the dotted lines.")


def _pairs(findings: Findings, results: Results) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and the labels of all queries, in the data's own units."""
    _, y, mask = jax.device_get(findings.method.learner.likelihood.known(results.tasks.query))
    decode = findings.splits.schema.decode_targets
    return decode(np.asarray(results.measured.fit.expected)[mask]), decode(y[mask])


def _scatter(axes: Axes, findings: Findings, results: Results, colour: str) -> None:
    (guess, truth), name = _pairs(findings, results), findings.splits.schema.targets[0].name
    some = slice(None, None, -(-len(truth) // MOST_DOTS))
    axes.plot(guess[some, 0], truth[some, 0], ".", color=colour, markersize=2, alpha=0.4)
    axes.set(xlabel=f"predicted {name}", ylabel=f"observed {name}")


def _reliability(axes: Axes, findings: Findings, results: Results, colour: str) -> None:
    columns = slice(None if len(findings.splits.schema.targets) == 1 else 1)
    chances, happened = (part[:, columns].ravel() for part in _pairs(findings, results))
    bins = np.array_split(chances.argsort(), min(PROBABILITY_BINS, len(chances)))
    axes.plot(
        [chances[each].mean() for each in bins], [happened[each].mean() for each in bins], ".-", color=colour
    )
    axes.set(xlabel="predicted probability", ylabel="share that came true")
