"""Single tasks as figures show them: the first target against the first input column."""

import dataclasses
import itertools

import jax
import numpy as np
from matplotlib.axes import Axes

from ebml_jax.data import Schema
from ebml_jax.data.schema import Cyclic, Date, Numeric
from ebml_jax.report.findings import Findings
from ebml_jax.task import Points, Task

MOST_DOTS = 100
"""More queries would merge into a line, and hide what is drawn under them."""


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
    """Whether the first input column can be an axis."""
    first = findings.splits.schema.inputs[0]
    return isinstance(first, Numeric | Cyclic | Date) and not findings.splits.image_shape


def pick_examples(findings: Findings, split: str, count: int) -> list[Example]:
    """The first tasks of each family in turn, however well they were solved. Curves come before surfaces."""
    tasks, names = findings.results[split].tasks, findings.splits.families
    families = np.asarray(tasks.family)

    def example(index: int) -> Example:
        task = jax.tree.map(lambda leaf: leaf[index], tasks)
        groups = findings.splits.group_names
        name = groups[task.group][-24:] if groups else names[families[index]].replace("_", " ")
        return Example(split, index, f"{split.upper()}: {name}", task, findings.splits.schema)

    turns = itertools.zip_longest(*(np.flatnonzero(families == each)[:count] for each in np.unique(families)))
    candidates = [example(index) for turn in turns for index in turn if index is not None]
    return sorted(candidates, key=lambda candidate: not candidate.is_curve)[:count]


def slice_note(examples: list[Example]) -> str:
    if all(example.is_curve for example in examples):
        return ""
    return " Each query has its own values in the other input columns, which makes the picture jagged."
