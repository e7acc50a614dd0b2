"""What held-out tasks say is usual at each support size: conformal p-values, and the widths of intervals.

It is read with NumPy's arrays or JAX's, for one task or for several along leading axes.
"""

import itertools
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ebml_jax.inference.far_off import Limits
from ebml_jax.numerics.arrays import Array, namespace
from ebml_jax.numerics.dealing import group_numbers

EVERY_SIZE_UP_TO = 64
SIZE_RATIO = 1.25
LEVELS = np.append(np.linspace(0, 0.99, 100), [0.995, 0.999])
"""The coverages at which the widths are stored."""
NORMAL_WIDTHS = np.array([NormalDist().inv_cdf(0.5 + level / 2) for level in LEVELS])
ENOUGH_GROUPS = 20
BY_SIZE = ("sizes", "scores", "weights", "usual_prior", "usual_row", "widths")
OPTIONAL = ("empty_widths", "relevance")
WORST_SUBSETS_SHARE = 0.1
"""The share of α that a large support set spends on its worst subset. The median one has the rest."""
TAIL = 0.25
TAIL_SHAPE = 1 / 3
"""The top `TAIL` of the scores are extrapolated as a generalised Pareto tail of this shape. That is far
heavier than a sum of squares has, and so errs towards no alarm.
"""


class Survey(NamedTuple):
    """Calibration tasks, each cut to every size. NumPy arrays whose leading axes are (sizes, tasks)."""

    scores: Any
    prior_energies: Any
    row_energies: Any
    """The mean over the support set."""
    residuals: Any
    """|y − mean| / std at a few queries, for each target. NaN for padding."""
    errors: Any = None
    """The headline metric at those queries."""


class LearningCurve(NamedTuple):
    """The error at each support size, on the tasks that are large enough for all of them."""

    sizes: np.ndarray
    errors: np.ndarray
    tasks: int

    @staticmethod
    def of(sizes: np.ndarray, weights: np.ndarray, errors: np.ndarray) -> "LearningCurve":
        return LearningCurve(sizes, np.average(errors, 1, weights[-1]), round(weights[-1].sum()))


class Calibration(NamedTuple):
    """One row for each support size.

    Attributes:
        weights: Tasks that were cut from one station or assay share a weight of 1, so a row sums to the
            number of independent tasks. A task that is too small for the size has none.
        widths: The multiple of the learner's standard deviation that covers each of `LEVELS`.
        step: The checkpoint that this belongs to; -1 if nothing is calibrated.
        limits: The range of familiar values, at any size.
        empty_widths: The widths for a task without labels.
        relevance: How much each dense input mattered within tasks, for a task's own Gaussian process.
    """

    sizes: Array
    scores: Array
    """(sizes, tasks), like `weights`."""
    weights: Array
    usual_prior: Array
    usual_row: Array
    widths: Array
    """(sizes, levels, targets)."""
    step: Array
    limits: Limits
    empty_widths: Array
    relevance: Array = np.ones((), np.float32)

    @staticmethod
    def fit(
        sizes: np.ndarray,
        weights: np.ndarray,
        survey: Survey,
        step: int,
        limits: Limits,
    ) -> "Calibration":
        """`sizes` may begin with 0."""

        def quantiles(values: np.ndarray, weights: np.ndarray, levels: Any) -> np.ndarray:
            real = ~np.isnan(values)
            if not real.any():
                return np.full(np.shape(levels), np.nan)
            return np.quantile(values[real], levels, weights=weights[real], method="inverted_cdf")

        def widths(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
            shares = np.broadcast_to(weights[:, None], residuals.shape[:2])
            shares = shares / np.maximum((~np.isnan(residuals[..., 0])).sum(1, keepdims=True), 1)
            return np.stack(
                [quantiles(each, shares, LEVELS) for each in np.moveaxis(residuals, -1, 0)], axis=-1
            )

        def medians(values: np.ndarray) -> np.ndarray:
            return np.array([quantiles(*row, 0.5) for row in zip(values, weights, strict=True)])

        usual = medians(survey.prior_energies), medians(survey.row_energies)
        tables = survey.scores, weights, *usual, np.stack(list(map(widths, survey.residuals, weights)))
        calibration = Calibration.absent(survey.residuals.shape[-1], limits)._replace(
            step=np.array(step, np.int32)
        )
        rows: list[Any] = [sizes.astype(np.int32), *(table.astype(np.float32) for table in tables)]
        return calibration._replace(
            **{name: table[sizes > 0] for name, table in zip(BY_SIZE, rows, strict=True)},
            empty_widths=calibration.empty_widths if sizes[0] else rows[-1][0],
        )

    @staticmethod
    def absent(targets: int, limits: Limits) -> "Calibration":
        """Gives p-values that are NaN, and a Gaussian's intervals."""
        widths = np.tile(NORMAL_WIDTHS[:, None], targets).astype(np.float32)
        one, unknown = np.ones(1, np.int32), np.full((1, 1), np.nan, np.float32)
        return Calibration(
            one, unknown, unknown, unknown[0], unknown[0], widths[None], np.array(-1), limits, widths
        )

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], limits: Limits) -> "Calibration":
        """Earlier versions stored less. `limits` stand in if the arrays have none."""
        names = [*BY_SIZE, "step", *(name for name in OPTIONAL if name in arrays)]
        stored: dict[str, Any] = {name: arrays[name] for name in names}
        absent = Calibration.absent(arrays["widths"].shape[-1], Limits(*arrays.get("limits", limits)))
        return absent._replace(**stored)

    @property
    def every_size_up_to(self) -> int:
        return min(len(self.sizes), EVERY_SIZE_UP_TO)

    @property
    def largest_size_bounds(self) -> tuple[int, int]:
        """The least and the most that the last size can be, from shapes alone, as `jit` needs."""
        *_, before, last = 0, *itertools.islice(_ladder(), len(self.sizes))
        return before + 1, last

    def row(self, size: Array) -> Array:
        """That of the largest calibrated size that is not above `size`."""
        return ((self.sizes <= namespace(size).asarray(size)[..., None]).sum(-1) - 1).clip(0)

    def at(self, size: Array) -> "Calibration":
        """The row for each `size`. The methods below are those of such a row."""
        xp, row = namespace(size, self.sizes), self.row(size)
        rows: dict[str, Any] = {name: xp.asarray(getattr(self, name))[row] for name in BY_SIZE}
        rows["widths"] = xp.where(xp.asarray(size == 0)[..., None, None], self.empty_widths, rows["widths"])
        return self._replace(**rows)

    def subsets(self, ranks: Array, size: Array) -> Array:
        """Cuts a support set into subsets of a calibrated size: (..., subsets, rows), with -1 for padding.

        The rows are taken by their `ranks`, in which the padding comes last. The last subset overlaps the
        one before it.
        """
        xp, (fewest, most), rows = namespace(ranks), self.largest_size_bounds, ranks.shape[-1]
        count, places = max(-(-rows // fewest), 2), np.arange(min(rows, most))
        part, size = xp.asarray(self.sizes)[self.row(size)][..., None, None], size[..., None, None]
        starts = part * np.arange(count)[:, None]
        positions = (xp.minimum(starts, size - part) + places).clip(0, rows - 1)
        chosen = xp.take_along_axis(xp.argsort(ranks, stable=True)[..., None, :], positions, -1)
        # In the order given, as a recurrent encoder met the calibration tasks.
        return xp.sort(xp.where((starts < size) & (places < part), chosen, -1))

    @property
    def smallest_p_value(self) -> Array:
        return 1 / (1 + self.weights.sum(-1))

    def p_value(self, score: Array, share_of_alpha: Array = 1.0) -> Array:
        """(1 + the tasks that score at least as high) / (1 + all tasks).

        The last axis of `score` has one score, or one to compare with each calibration task.
        """
        as_high = (self.weights * (self.scores >= score)).sum(-1)
        return ((1 + as_high / share_of_alpha) / (1 + self.weights.sum(-1))).clip(max=1)

    def p_value_of_subsets(
        self, scores: Array, real: Array, columns: Any = slice(None), tie: float = 0
    ) -> Array:
        """For a task in several subsets: Bonferroni's rule over two tests.

        The median subset says whether the task as a whole is unfamiliar, and varies less than a calibration
        task. The worst one is corrected for the number of subsets, which takes smaller chances than the
        calibration tasks can count.

        Args:
            scores: (..., subsets, columns), with a column for each model that has scored the subsets.
            real: (..., subsets), False for padding.
            columns: The column that each calibration task is compared with.
            tie: Scores that lie this close count as equal.
        """
        xp, count = namespace(scores), real.sum(-1)
        ascending = xp.sort(xp.where(real[..., None], scores, np.inf), axis=-2)
        middle = xp.stack([(count - 1).clip(0) // 2, count // 2], -1)[..., None]
        median = xp.take_along_axis(ascending, middle, -2).mean(-2)
        typical = self.p_value(median[..., columns] - tie, xp.where(count > 1, 1 - WORST_SUBSETS_SHARE, 1))
        if xp is np and count.max() < 2:
            return typical
        highest = scores.mean(-1).max(-1, where=real, initial=-np.inf)
        worst = xp.maximum(count * self.chance_above(highest) / WORST_SUBSETS_SHARE, self.smallest_p_value)
        return xp.minimum(typical, xp.where(count > 1, worst, 1))

    def chance_above(self, score: Array) -> Array:
        """The share of familiar tasks that score higher, also past the highest that was seen."""
        xp = namespace(score, self.scores)
        scores, shares = (
            xp.nan_to_num(self.scores, nan=-1e30),
            self.weights / self.weights.sum(-1)[..., None],
        )
        descending = xp.argsort(-scores, stable=True)
        in_tail = (xp.take_along_axis(shares, descending, -1).cumsum(-1) < TAIL).sum(-1, keepdims=True)
        threshold = xp.take_along_axis(scores, xp.take_along_axis(descending, in_tail, -1), -1)
        mean_excess = (shares * (scores - threshold).clip(0)).sum(-1) / TAIL
        scale = xp.maximum((1 - TAIL_SHAPE) * mean_excess, 1e-6)
        tail = TAIL * (1 + TAIL_SHAPE * (score - threshold[..., 0]).clip(0) / scale) ** (-1 / TAIL_SHAPE)
        return xp.maximum(tail, (shares * (scores >= score[..., None])).sum(-1))

    def width(self, level: Array) -> Array:
        """For each target, the multiple of the standard deviation that covers this share of the labels."""
        xp, places = namespace(level, self.widths), np.arange(len(LEVELS))
        nearness = (1 - abs(xp.interp(level, LEVELS, places) - places)).clip(0)
        return (nearness[:, None] * self.widths).sum(-2)


def at_most(p_value: Any, alpha: Array) -> Any:
    """Single precision may put a p-value of exactly `alpha` just above it."""
    return p_value <= alpha * (1 + 1e-6)


def _ladder() -> Iterator[int]:
    size = 1
    while True:
        yield size
        size = size + 1 if size < EVERY_SIZE_UP_TO else round(size * SIZE_RATIO)


def plan_sizes(shots: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sizes that enough of these tasks can fill, and the tasks' weights at each."""
    sizes = [*itertools.takewhile(lambda size: size < shots.max(), _ladder()), shots.max()]
    which = group_numbers(groups)
    large_enough = shots >= np.array(sizes)[:, None]
    weights = np.stack([row / np.maximum(np.bincount(which, row), 1)[which] for row in large_enough])
    counts = weights.sum(1).round()
    kept = counts >= min(counts[0], max(ENOUGH_GROUPS, counts[0] // 3))
    return np.array(sizes)[kept], weights[kept]
