"""What held-out tasks say is usual at each support size: conformal p-values, and the widths of intervals."""

import io
import itertools
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.serialization import to_state_dict
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, Int

from ebml_jax.energy.tasks.statistics import Profile
from ebml_jax.inference.evidence import TaskAlarm, Usual
from ebml_jax.inference.far_off import Limits
from ebml_jax.task import PyTree, Scalar, group_numbers

EVERY_SIZE_UP_TO = 64
SIZE_RATIO = 1.25
LEVELS = np.append(np.linspace(0, 0.99, 100), [0.995, 0.999])
"""The coverages at which the widths are stored."""
ENOUGH_GROUPS = 20
BY_SIZE = ("sizes", "scores", "weights", "usual_prior", "usual_row", "widths")
OPTIONAL = ("empty_widths", "members", "span", "relevance")
WORST_SUBSETS_SHARE = 0.1
"""The share of α that a large support set spends on its worst subset. The median one has the rest."""
TIE = 0.005
"""Small sets of categories often have the very same evidence, which rounding must not tell apart."""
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
    statistics: Any = None
    """Those of the support set, if there is a task energy."""


class Calibration(NamedTuple):
    """One row for each support size.

    Attributes:
        weights: Tasks that were cut from one station or assay share a weight of 1, so a row sums to the
            number of independent tasks. A task that is too small for the size has none.
        widths: The multiple of the learner's standard deviation that covers each of `LEVELS`.
        step: The checkpoint that this belongs to; -1 if nothing is calibrated.
        limits: The range of familiar values, at any size.
        empty_widths: The widths for a task without labels.
        members: The member that scored each task, having never trained on it.
        span: For each encoded input, the familiar range, where more is known of it than `limits` say.
        relevance: How much each dense input mattered within tasks, for a task's own Gaussian process.
        alarm: Set if `scores` are those of all the evidence, and not of the method's main score.
    """

    sizes: Int[Array | np.ndarray, " sizes"]
    scores: Float[Array | np.ndarray, "sizes tasks"]
    weights: Float[Array | np.ndarray, "sizes tasks"]
    usual_prior: Float[Array | np.ndarray, " sizes"]
    usual_row: Float[Array | np.ndarray, " sizes"]
    widths: Float[Array | np.ndarray, "sizes levels targets"]
    step: Int[Array | np.ndarray, ""]
    limits: Limits
    empty_widths: Float[Array | np.ndarray, "levels targets"]
    members: Int[Array | np.ndarray, " tasks"]
    span: Float[Array | np.ndarray, "2 *inputs"] = np.array([-np.inf, np.inf], np.float32)
    relevance: Float[Array | np.ndarray, "*features"] = np.ones((), np.float32)
    alarm: TaskAlarm | None = None

    @staticmethod
    def fit(
        sizes: np.ndarray,
        weights: np.ndarray,
        survey: Survey,
        step: int,
        limits: Limits,
        members: np.ndarray | None = None,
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
            members=calibration.members if members is None else members.astype(np.int32),
        )

    @staticmethod
    def absent(targets: int, limits: Limits) -> "Calibration":
        """Gives p-values that are NaN, and a Gaussian's intervals."""
        widths = np.array([[NormalDist().inv_cdf(0.5 + level / 2)] * targets for level in LEVELS], np.float32)
        one, unknown = np.ones(1, np.int32), np.full((1, 1), np.nan, np.float32)
        return Calibration(
            one, unknown, unknown, unknown[0], unknown[0], widths[None], np.array(-1), limits, widths, one - 1
        )

    @staticmethod
    def from_bytes(stored: bytes, limits: Limits) -> tuple["Calibration", PyTree]:
        """With its task energy, or None. Earlier versions stored less; `limits` stand in if it has none."""
        arrays = np.load(io.BytesIO(stored), allow_pickle=False)
        optional = {name: arrays[name] for name in OPTIONAL if name in arrays}
        absent = Calibration.absent(arrays["widths"].shape[-1], Limits(*arrays.get("limits", limits)))
        calibration = absent._replace(**{name: arrays[name] for name in (*BY_SIZE, "step")}, **optional)
        if not (nested := unflatten_dict({name: arrays[name] for name in arrays if "/" in name}, "/")):
            return calibration, None
        parts = {"profile": Profile(**nested["alarm"]["profile"]), "usual": Usual(**nested["alarm"]["usual"])}
        return calibration._replace(alarm=TaskAlarm(**nested["alarm"] | parts)), nested["task_energy"]

    def to_bytes(self, task_energy: PyTree = None) -> bytes:
        """One file holds both, so that the scores are never those of other weights."""
        arrays, file = self._asdict(), io.BytesIO()
        if (alarm := arrays.pop("alarm")) is not None:
            arrays |= flatten_dict(to_state_dict({"alarm": alarm, "task_energy": task_energy}), sep="/")
        np.savez_compressed(file, **arrays)
        return file.getvalue()

    @property
    def every_size_up_to(self) -> int:
        return min(len(self.sizes), EVERY_SIZE_UP_TO)

    @property
    def largest_size_bounds(self) -> tuple[int, int]:
        """The least and the most that the last size can be, from shapes alone, as `jit` needs."""
        *_, before, last = 0, *itertools.islice(_ladder(), len(self.sizes))
        return before + 1, last

    @property
    def query_span(self) -> Array:
        return jnp.clip(self.span, -self.limits.inputs, self.limits.inputs)

    def row(self, size: Array) -> Array:
        """That of the largest calibrated size that is not above `size`."""
        return jnp.maximum((self.sizes <= size).sum() - 1, 0)

    def at(self, size: Array) -> "Calibration":
        rows: dict[str, Any] = {name: jnp.asarray(getattr(self, name))[self.row(size)] for name in BY_SIZE}
        own = self._replace(**rows)
        return own._replace(widths=jnp.where(size == 0, self.empty_widths, own.widths))

    def p_value(self, score: Scalar | float, share_of_alpha: Scalar | float = 1.0) -> Scalar:
        """Of a row: (1 + the tasks that score at least as high) / (1 + all tasks). NaN counts as highest.

        With a score from each member, a task is compared with the score of the member that scored it.
        """
        score = jnp.ravel(jnp.asarray(score)).take(self.members, mode="clip")
        tie = 0 if self.alarm is None else TIE
        as_high = (self.weights * (self.scores >= score - tie)).sum()
        return jnp.minimum((1 + as_high / share_of_alpha) / (1 + self.weights.sum()), 1)

    def p_value_of_subsets(
        self, scores: Float[Array, "subsets *members"], real: Bool[Array, " subsets"]
    ) -> Scalar:
        """Of a row, for a task in several subsets: Bonferroni's rule over two tests.

        The median subset says whether the task as a whole is unfamiliar, and varies less than a calibration
        task. The worst one is corrected for the number of subsets, which takes smaller chances than the
        calibration tasks can count.
        """
        count, scores = real.sum(), scores.reshape(len(real), -1)
        median = jnp.nanmedian(jnp.where(real[:, None], scores, jnp.nan), axis=0)
        typical = self.p_value(median, jnp.where(count > 1, 1 - WORST_SUBSETS_SHARE, 1))
        worst = (
            count * self.chance_above(scores.mean(-1).max(where=real, initial=-jnp.inf)) / WORST_SUBSETS_SHARE
        )
        return jnp.minimum(typical, jnp.where(count > 1, jnp.maximum(worst, self.p_value(jnp.inf)), 1))

    def chance_above(self, score: Scalar) -> Scalar:
        """Of a row: the share of familiar tasks that score higher, also past the highest that was seen."""
        scores, shares = jnp.nan_to_num(self.scores, nan=-jnp.inf), self.weights / self.weights.sum()
        descending = jnp.argsort(-scores)
        threshold = scores[descending[(shares[descending].cumsum() < TAIL).sum()]]
        mean_excess = (shares * jax.nn.relu(scores - threshold)).sum() / TAIL
        scale = jnp.maximum((1 - TAIL_SHAPE) * mean_excess, 1e-6)
        tail = TAIL * (1 + TAIL_SHAPE * jax.nn.relu(score - threshold) / scale) ** (-1 / TAIL_SHAPE)
        return jnp.maximum(tail, (shares * (scores >= score)).sum())

    def width(self, level: Scalar | float) -> Float[Array, " targets"]:
        """Of a row."""
        return jax.vmap(lambda widths: jnp.interp(level, LEVELS, widths), 1)(self.widths)

    @jax.jit
    def widths_at(self, sizes: Any, level: float) -> Float[Array, "tasks targets"]:
        return jax.vmap(lambda size: self.at(size).width(level))(sizes)


def at_most(p_value: Any, alpha: Array | float) -> Any:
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
