"""Figures of single tasks: the energy landscape, and fits before and after adaptation."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from ebml_jax.distributions import mixture_nll
from ebml_jax.evaluation.measures import Fit
from ebml_jax.inference.method import has_energy_density
from ebml_jax.numerics.keys import new_key
from ebml_jax.report.findings import Findings
from ebml_jax.report.plots.canvas import ADAPTED_COLOUR, ID_COLOUR, Plot, finish, panels, shared_legend
from ebml_jax.report.plots.examples import Example, has_curves, pick_examples, slice_note
from ebml_jax.task import Points, PyTree

MOST_LANDSCAPE_INPUTS = 2
"""Against one of more columns, a landscape is only noise."""
LANDSCAPE_LEVELS = 160
LANDSCAPE_COLUMNS = 128
LANDSCAPE_DEPTH = 8
"""Energies this far above the lowest all get the darkest colour."""


def energy_landscapes(findings: Findings) -> Plot | None:
    method = findings.method
    schema = findings.splits.schema
    if not has_energy_density(method) or not has_curves(findings):
        return None
    if len(schema.targets) > 1 or len(schema.inputs) > MOST_LANDSCAPE_INPUTS:
        return None

    @jax.jit
    def landscapes(params: PyTree, support: Points, x: jax.Array, levels: jax.Array) -> jax.Array:
        solution = method.solve(params, new_key(0), support)
        y = jnp.broadcast_to(levels[:, None, None], (len(levels), len(x), 1))
        head = solution.predict(method.learner, params, x)
        by_energy = method.energy_predictor(params, solution, x).nll(y)
        return jnp.stack([by_energy, jax.vmap(mixture_nll, (None, 0))(head, y)])

    splits = findings.main_results
    examples = [example for split in splits for example in pick_examples(findings, split, 4 // len(splits))]
    figure, grid = panels(2, len(examples), height=2.3)
    for column, example in zip(grid.T, examples, strict=True):
        query, order = example.task.query, example.order
        x = query.x[order[np.linspace(0, len(order) - 1, LANDSCAPE_COLUMNS).round().astype(int)]]
        low, high = query.y[order].min(), query.y[order].max()
        levels = np.linspace(
            low - 0.3 * (high - low) - 0.1, high + 0.3 * (high - low) + 0.1, LANDSCAPE_LEVELS
        )
        both = np.asarray(landscapes(findings.model.params, example.task.support, x, levels))
        for axes, energy, name in zip(column, both - both.min(), ("energy", "Gaussian head"), strict=True):
            places = example.across(x), example.up(levels[:, None])
            mesh = axes.pcolormesh(*places, energy, cmap="magma_r", vmin=0, vmax=LANDSCAPE_DEPTH)
            example.scatter(axes, colour=ID_COLOUR)
            axes.set_title(f"{example.title}, {name}")
    figure.colorbar(mesh, ax=grid, label="−log p(y | x) above its minimum", shrink=0.7, extend="max")
    shared_legend(figure, grid[0, 0])
    caption = "Top: the data energy, normalised for each x. Bottom: the learner's own head. Light is likely."
    return finish(figure, "Energy landscapes", caption + slice_note(examples))


def example_fits(findings: Findings) -> Plot | None:
    if not has_curves(findings):
        return None
    rows = [pick_examples(findings, split, 4) for split in findings.main_results]
    figure, grid = panels(len(rows), len(rows[0]), height=2.4)
    for row, examples in zip(grid, rows, strict=True):
        for axes, example in zip(row, examples, strict=True):
            results = findings.results[example.split]
            example.scatter(axes)
            _draw_fit(axes, example, results.measured.fit, "unadapted", ID_COLOUR)
            if results.adapted is not None:
                _draw_fit(axes, example, results.adapted, "adapted", ADAPTED_COLOUR)
            axes.set_title(example.title)
    shared_legend(figure, grid[0, 0])
    title = "Fits before and after adaptation" if findings.results["id"].adapted else "Fits"
    caption = (
        "The mean prediction and two standard deviations to each side, on the first tasks of each family."
    )
    return finish(figure, title, caption + slice_note(sum(rows, [])))


def _draw_fit(axes: Axes, example: Example, fit: Fit, label: str, colour: str) -> None:
    mean, std = (part[example.index][example.order] for part in (fit.mean, fit.std))
    across = example.across(example.task.query.x)[example.order]
    axes.plot(across, example.up(mean), color=colour, linewidth=1.3, label=label)
    axes.fill_between(
        across, example.up(mean - 2 * std), example.up(mean + 2 * std), color=colour, alpha=0.15, lw=0
    )
