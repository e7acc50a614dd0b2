"""Figures of a whole run: training curves, calibration, score histograms and ROC curves."""

import numpy as np
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from ebml_jax.evaluation import metrics
from ebml_jax.report.canvas import ID_COLOUR, OOD_COLOUR, Plot, finish, panels
from ebml_jax.report.measurements import Measurements

HISTOGRAM_SCORES = ("energy_sum", "data_energy", "prior_energy", "snll", "std")


def training_curves(measured: Measurements) -> Plot | None:
    if not measured.history:
        return None
    names = [name for name in measured.history[-1] if "/" in name]
    rows = 1 if len(names) <= 4 else 2
    figure, grid = panels(rows, -(-len(names) // rows), height=2.2)
    steps = [record["step"] for record in measured.history]
    for axes, name in zip(grid.flat, names, strict=False):
        values = np.array([record[name] for record in measured.history])
        axes.plot(steps, values, ".-", color=ID_COLOUR)
        axes.set(title=name, xlabel="step")
        axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
        if name.endswith("mse") and values.max() > 10 * values.min() > 0:
            axes.set_yscale("log")
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter(minor_thresholds=(0, 0)))
    for axes in grid.flat[len(names) :]:
        axes.remove()
    return finish(figure, "Training", "Each loss is the mean since the previous validation.")


def score_histograms(measured: Measurements) -> Plot | None:
    if "ood" not in measured.figures:
        return None
    familiar, unfamiliar = (measured.figures[split].scores for split in ("id", "ood"))
    names = [name for name in HISTOGRAM_SCORES if name in familiar][:4]
    figure, (row,) = panels(1, len(names))
    for axes, name in zip(row, names, strict=True):
        both = np.nan_to_num(np.stack([familiar[name], unfamiliar[name]]))
        low, lower_quartile, upper_quartile = np.quantile(both, [0.001, 0.25, 0.75])
        high = min(both.max(), upper_quartile + 2 * (upper_quartile - lower_quartile))
        for scores, label, colour in zip(both, ("ID", "OOD"), (ID_COLOUR, OOD_COLOUR), strict=True):
            axes.hist(scores.clip(low, high), 50, range=(low, high), color=colour, alpha=0.6, label=label)
        axes.set(xlabel=name, title=f"AUROC {measured.metrics[f'detect/{name}/auroc']:.1%}")
    row[0].set_ylabel("tasks")
    caption = "A good score puts OOD tasks to the right of ID tasks. The last bar holds all higher scores."
    return finish(figure, "OOD scores", caption)


def roc_curves(measured: Measurements) -> Plot | None:
    if "ood" not in measured.figures:
        return None
    familiar, unfamiliar = (measured.figures[split].scores for split in ("id", "ood"))
    figure, (row,) = panels(1, 2, height=3.4)
    for place, name in enumerate(familiar):
        curve = metrics.roc(np.asarray(familiar[name]), np.asarray(unfamiliar[name]))
        width = 2.5 if name == measured.main_score else 1.2
        for axes in row:
            axes.plot(*curve, "--" if place >= 10 else "-", label=name, linewidth=width)
    for axes in row:
        axes.axhline(metrics.CAUGHT, color="grey", linestyle=":")
        axes.set(xlabel="share of ID tasks flagged", ylabel="share of OOD tasks caught")
    row[1].set(xlim=(-0.003, 0.3), ylim=(0.7, 1.003))
    caption = "The right panel enlarges the top left corner. FPR95 is where a curve meets the dotted line."
    return finish(figure, "ROC curves", caption)
