"""Figures of single tasks, as the first target against the first input: landscapes, fits and samples."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from ebml_jax.columns.inputs import Cyclic, Date, Numeric
from ebml_jax.columns.targets import YesNo
from ebml_jax.data import Schema
from ebml_jax.distributions import mixture_nll
from ebml_jax.energy.ebml import EBML, has_energy_density
from ebml_jax.energy.method import Method
from ebml_jax.energy.prediction import EnergyPredictor
from ebml_jax.evaluation.calibrating import first_points
from ebml_jax.evaluation.measures import Fit
from ebml_jax.numerics.keys import new_key
from ebml_jax.report.canvas import ADAPTED_COLOUR, ID_COLOUR, Plot, finish, panels
from ebml_jax.report.findings import Findings
from ebml_jax.task import Points, PyTree, Task

MOST_DOTS = 100
"""More queries would merge into a line, and hide what is drawn under them."""
FEWEST_PLACES = 3
"""A task with fewer values of the first input makes no curve."""
MOST_LANDSCAPE_INPUTS = 2
"""Against one of more columns, a landscape is only noise."""
LANDSCAPE_LEVELS = 160
LANDSCAPE_COLUMNS = 128
LANDSCAPE_DEPTH = 8
"""Energies this far above the lowest all get the darkest colour."""
ADDED_NOISE = (0.0, 0.1, 0.25)
"""In standard deviations of the encoded targets."""
SAMPLED_IMAGES = 3
UNSEEN_COLOUR = (0.35, 0.55, 0.8)


@dataclasses.dataclass(frozen=True)
class Example:
    split: str
    index: int
    title: str
    task: Task
    schema: Schema

    def across(self, x: np.ndarray | jax.Array) -> np.ndarray:
        """The horizontal place of encoded inputs."""
        return self.schema.inputs[0].decode(np.asarray(x))  # type: ignore[union-attr]

    def up(self, y: np.ndarray | jax.Array) -> np.ndarray:
        """The vertical place of encoded targets."""
        return self.schema.targets[0].decode(np.asarray(y))

    @property
    def order(self) -> np.ndarray:
        """The real queries, from left to right."""
        order = np.argsort(self.across(self.task.query.x), kind="stable")
        return order[self.task.query.mask[order]]

    @property
    def is_curve(self) -> bool:
        """Whether the first input is the only one that varies, so that a plot shows the whole task."""
        return not np.ptp(self.task.query.x[self.order, 1:], axis=0).any()

    def scatter(self, axes: Axes, support: Points | None = None, colour: str = "black") -> None:
        shown = self.order[:: -(-len(self.order) // MOST_DOTS)]
        support, query = support or self.task.support, self.task.query.take(shown)
        kept = np.asarray(support.mask)
        axes.plot(self.across(query.x), self.up(query.y), ".", color="0.55", markersize=2, label="queries")
        place = self.across(support.x)[kept], self.up(support.y)[kept]
        axes.scatter(*place, s=32, color=colour, edgecolors="white", zorder=5, label="support set")
        axes.locator_params(axis="x", nbins=4)
        axes.set(xlabel=self.schema.inputs[0].name, ylabel=self.schema.targets[0].name)


def has_curves(findings: Findings) -> bool:
    """Whether the first input column and the first target can be axes."""
    first, target = findings.splits.schema.inputs[0], findings.splits.schema.targets[0]
    if (
        not isinstance(first, Numeric | Cyclic | Date)
        or findings.splits.image_shape
        or isinstance(target, YesNo)
    ):
        return False
    return bool((_places(findings.results["id"].tasks) >= FEWEST_PLACES).any())


def _places(tasks: Task) -> np.ndarray:
    """How many values the first feature takes among each task's queries."""
    x, _, mask = jax.device_get(tasks.query)
    return np.array([len(np.unique(rows[real, 0])) for rows, real in zip(x, mask, strict=True)])


def pick_examples(findings: Findings, split: str, count: int) -> list[Example]:
    """The first tasks of each family in turn, however well they were solved. Curves come before surfaces."""
    tasks, names = findings.results[split].tasks, findings.splits.families
    families = np.asarray(tasks.family)

    def example(index: int) -> Example:
        task = jax.tree.map(lambda leaf: leaf[index], tasks)
        groups = findings.splits.group_names
        name = groups[task.group][-24:] if groups else names[families[index]].replace("_", " ")
        return Example(split, index, f"{split.upper()}: {name}", task, findings.splits.schema)

    order = np.argsort(_places(tasks) < FEWEST_PLACES, stable=True)
    turns = itertools.zip_longest(*(order[families[order] == each][:count] for each in np.unique(families)))
    candidates = [example(index) for turn in turns for index in turn if index is not None]
    return sorted(candidates, key=lambda candidate: not candidate.is_curve)[:count]


def slice_note(examples: list[Example]) -> str:
    if all(example.is_curve for example in examples):
        return ""
    return " Each query has its own values in the other input columns, which makes the picture jagged."


def _landscapes(method: EBML, params: PyTree, support: Points, x: jax.Array, levels: jax.Array) -> jax.Array:
    solution = method.solve(params, new_key(0), support)
    y = jnp.broadcast_to(levels[:, None, None], (len(levels), len(x), 1))
    head = solution.predict(method.learner, params, x)
    by_energy = EnergyPredictor.of(method, params, solution, x).nll(y)
    return jnp.stack([by_energy, jax.vmap(mixture_nll, (None, 0))(head, y)])


def energy_landscapes(findings: Findings) -> Plot | None:
    method, schema = findings.method, findings.splits.schema
    if not has_energy_density(method) or not has_curves(findings):
        return None
    if len(schema.targets) > 1 or len(schema.inputs) > MOST_LANDSCAPE_INPUTS:
        return None

    splits, landscapes = findings.main_results, findings.compiled(_landscapes)
    examples = [example for split in splits for example in pick_examples(findings, split, 4 // len(splits))]
    figure, grid = panels(2, len(examples), height=2.3)
    for column, example in zip(grid.T, examples, strict=True):
        query, order = example.task.query, example.order
        x = query.x[order[np.linspace(0, len(order) - 1, LANDSCAPE_COLUMNS).round().astype(int)]]
        low, high = query.y[order].min(), query.y[order].max()
        margin = 0.3 * (high - low) + 0.1
        levels = np.linspace(low - margin, high + margin, LANDSCAPE_LEVELS)
        both = np.asarray(landscapes(findings.params, example.task.support, x, levels))
        for axes, energy, name in zip(column, both - both.min(), ("energy", "Gaussian head"), strict=True):
            places = example.across(x), example.up(levels[:, None])
            mesh = axes.pcolormesh(*places, energy, cmap="magma_r", vmin=0, vmax=LANDSCAPE_DEPTH)
            example.scatter(axes, colour=ID_COLOUR)
            axes.set_title(f"{example.title}, {name}")
    figure.colorbar(mesh, ax=grid, label="−log p(y | x) above its minimum", shrink=0.7, extend="max")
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
    title = "Fits before and after adaptation" if findings.results["id"].adapted else "Fits"
    caption = "The mean prediction and two standard deviations either side, on each family's first tasks."
    return finish(figure, title, caption + slice_note(sum(rows, [])))


def _draw_fit(axes: Axes, example: Example, fit: Fit, label: str, colour: str) -> None:
    mean, std = (part[example.index][example.order] for part in (fit.mean, fit.std))
    across = example.across(example.task.query.x)[example.order]
    axes.plot(across, example.up(mean), color=colour, linewidth=1.3, label=label)
    lower, upper = example.up(mean - 2 * std), example.up(mean + 2 * std)
    axes.fill_between(across, lower, upper, color=colour, alpha=0.15, lw=0)


def sampled_solutions(findings: Findings) -> Plot | None:
    """This and `completed_images` are Figures 4 and 5 of the ST-MAML paper."""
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
            cut = first_points(support, count)._replace(y=support.y + level * noise)
            heights = example.up(means(cut, x)).T
            lines = axes.plot(example.across(x), heights, color=ID_COLOUR, alpha=0.35, lw=1)
            lines[0].set_label("sampled solutions")
            example.scatter(axes, cut)
            added = f", noise of {level * example.schema.target_scale[0]:.2g} added" if level else ""
            axes.set_title(f"{count} support points{added}")
            axes.label_outer()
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
            axes.imshow(np.asarray(image).reshape(*shape, -1).clip(0, 1), cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
        column[0].set_title(example.title.removeprefix("ID: "), fontsize=8)
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(name)
    caption = "The first images of each set. The learner never sees blue pixels."
    return finish(figure, "Completed images", caption)


def _solution_means(findings: Findings) -> Callable[[Points, jax.Array], np.ndarray]:
    """(support set, inputs) → each solution's mean prediction."""
    return lambda support, x: np.asarray(findings.compiled(_means)(findings.params, support, x))


def _means(method: Method, params: PyTree, support: Points, x: jax.Array) -> jax.Array:
    return method.predict(params, new_key(0), support, x).solutions.mean
