"""Figures of a learner's sampled solutions: Figures 4 and 5 of the ST-MAML paper."""

from collections.abc import Callable

import jax
import numpy as np
from matplotlib.axes import Axes

from ebml_jax.numerics.keys import new_key
from ebml_jax.report.findings import Findings
from ebml_jax.report.plots.canvas import ID_COLOUR, Plot, finish, panels, shared_legend
from ebml_jax.report.plots.examples import has_curves, pick_examples, slice_note
from ebml_jax.task import Points, PyTree

ADDED_NOISE = (0.0, 0.1, 0.25)
"""In standard deviations of the encoded targets."""
SAMPLED_IMAGES = 3
UNSEEN_COLOUR = (0.35, 0.55, 0.8)


def sampled_solutions(findings: Findings) -> Plot | None:
    if not findings.method.learner.stochastic or not has_curves(findings):
        return None
    (example,), means = pick_examples(findings, "id", 1), _solution_means(findings)
    support, x = example.task.support, example.task.query.x[example.order]
    size = int(support.size)
    shots = sorted({size, -(-size // 2), min(size, 2)}, reverse=True)
    noise = np.random.default_rng(0).standard_normal(support.y.shape, np.float32)
    figure, grid = panels(len(ADDED_NOISE), len(shots), height=2.0, sharex=True, sharey=True)
    for row, level in zip(grid, ADDED_NOISE, strict=True):
        for axes, count in zip(row, shots, strict=True):
            cut = Points(
                support.x, support.y + level * noise, support.mask & (np.cumsum(support.mask) <= count)
            )
            lines = axes.plot(
                example.across(x), example.up(means(cut, x)).T, color=ID_COLOUR, alpha=0.35, lw=1
            )
            lines[0].set_label("sampled solutions")
            example.scatter(axes, cut)
            added = f", noise of {level * example.schema.target_scale[0]:.2g} added" if level else ""
            axes.set_title(f"{count} support points{added}")
            axes.label_outer()
    shared_legend(figure, grid[0, 0])
    caption = "One task. Its support set shrinks from left to right, and gets noisier from top to bottom."
    return finish(figure, "Sampled solutions", caption + slice_note([example]))


def completed_images(findings: Findings) -> Plot | None:
    shape = findings.splits.image_shape
    if shape is None:
        return None
    examples, means = pick_examples(findings, "id", 9), _solution_means(findings)
    drawn_for = [means(example.task.support, example.task.query.x) for example in examples]
    samples = min(SAMPLED_IMAGES, len(drawn_for[0])) if findings.method.learner.stochastic else 0
    names = ["image", "support set", "mean", *(f"sample {number + 1}" for number in range(samples))]
    figure, grid = panels(len(names), len(examples), height=1.15)
    for column, example, drawn in zip(grid.T, examples, drawn_for, strict=True):
        support, query = example.task[:2]
        seen = np.tile(UNSEEN_COLOUR, (len(query.x), 1))
        pixels = np.abs(support.x[:, None] - query.x).sum(-1).argmin(-1)
        seen[pixels[support.mask]] = support.y[support.mask]
        for axes, image in zip(column, [query.y, seen, drawn.mean(0), *drawn[:samples]], strict=True):
            _show(axes, np.asarray(image).reshape(*shape, -1))
        column[0].set_title(example.title.removeprefix("ID: "), fontsize=8)
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(name)
    return finish(
        figure, "Completed images", "The first images of each set. The learner never sees blue pixels."
    )


def _show(axes: Axes, image: np.ndarray) -> None:
    axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])


def _solution_means(findings: Findings) -> Callable[[Points, jax.Array], np.ndarray]:
    """(support set, inputs) → each solution's mean prediction."""
    method = findings.method

    @jax.jit
    def means(params: PyTree, support: Points, x: jax.Array) -> jax.Array:
        return method.solve(params, new_key(0), support).predict(method.learner, params, x).mean

    return lambda support, x: np.asarray(means(findings.model.params, support, x))
