"""What held-out tasks say is usual at each support size: conformal p-values, and the widths of intervals."""

import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ebml_jax.task import Scalar, group_numbers

EVERY_SIZE_UP_TO = 64
SIZE_RATIO = 1.25
LEVELS = np.append(np.linspace(0, 0.99, 100), [0.995, 0.999])
"""The coverages at which the widths are stored."""
ENOUGH_GROUPS = 20


class Survey(NamedTuple):
    """Calibration tasks, each cut to every size. NumPy arrays whose leading axes are (sizes, tasks)."""

    scores: Any
    prior_energies: Any
    row_energies: Any
    """The mean over the support set."""
    residuals: Any
    """|y − mean| / std at a few queries, for each target. NaN for padding."""


class Calibration(NamedTuple):
    """One row for each support size.

    Attributes:
        weights: Tasks that were cut from one station or assay share a weight of 1, so a row sums to the
            number of independent tasks. A task that is too small for the size has none.
        widths: The multiple of the learner's standard deviation that covers each of `LEVELS`.
        step: The checkpoint that this belongs to; -1 if nothing is calibrated.
    """

    sizes: Int[Array | np.ndarray, " sizes"]
    scores: Float[Array | np.ndarray, "sizes tasks"]
    weights: Float[Array | np.ndarray, "sizes tasks"]
    usual_prior: Float[Array | np.ndarray, " sizes"]
    usual_row: Float[Array | np.ndarray, " sizes"]
    widths: Float[Array | np.ndarray, "sizes levels targets"]
    step: Int[Array | np.ndarray, ""]

    @staticmethod
    def fit(sizes: np.ndarray, weights: np.ndarray, survey: Survey, step: int) -> "Calibration":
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
        return Calibration(
            sizes.astype(np.int32), *(t.astype(np.float32) for t in tables), np.array(step, np.int32)
        )  # type: ignore[call-arg]

    @staticmethod
    def absent(targets: int) -> "Calibration":
        """Gives p-values that are NaN, and a Gaussian's intervals."""
        widths = np.tile(jax.scipy.special.ndtri(0.5 + LEVELS / 2)[None, :, None], (1, 1, targets))
        unknown = np.full((1, 1), np.nan, np.float32)
        return Calibration(
            np.ones(1, np.int32), unknown, unknown, unknown[0], unknown[0], widths, np.array(-1, np.int32)
        )

    @staticmethod
    def from_bytes(stored: bytes) -> "Calibration":
        arrays = np.load(io.BytesIO(stored), allow_pickle=False)
        return Calibration(*(arrays[name] for name in Calibration._fields))

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez_compressed(file, **self._asdict())
        return file.getvalue()

    def at(self, size: Array) -> "Calibration":
        """The row of the largest calibrated size that is not above `size`."""
        row = jnp.maximum((self.sizes <= size).sum() - 1, 0)
        return Calibration(*(jnp.asarray(table)[row] for table in self[:-1]), self.step)  # type: ignore[call-arg]

    def p_value(self, score: Scalar) -> Scalar:
        """Of a row: (1 + the tasks that score at least as high) / (1 + all tasks). NaN counts as highest."""
        return (1 + (self.weights * (self.scores >= score)).sum()) / (1 + self.weights.sum())

    def width(self, level: Scalar | float) -> Float[Array, " targets"]:
        """Of a row."""
        return jax.vmap(lambda widths: jnp.interp(level, LEVELS, widths), 1)(self.widths)

    @jax.jit
    def widths_at(self, sizes: Any, level: float) -> Float[Array, "tasks targets"]:
        return jax.vmap(lambda size: self.at(size).width(level))(sizes)


def at_most(p_value: Any, alpha: Array | float) -> Any:
    """Single precision may put a p-value of exactly `alpha` just above it."""
    return p_value <= alpha * (1 + 1e-6)


def plan_sizes(shots: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sizes that enough of these tasks can fill, and the tasks' weights at each."""
    sizes = list(range(1, min(shots.max(), EVERY_SIZE_UP_TO) + 1))
    while sizes[-1] < shots.max():
        sizes.append(min(round(sizes[-1] * SIZE_RATIO), shots.max()))
    which = group_numbers(groups)
    large_enough = shots >= np.array(sizes)[:, None]
    weights = np.stack([row / np.maximum(np.bincount(which, row), 1)[which] for row in large_enough])
    counts = weights.sum(1).round()
    kept = counts >= min(counts[0], max(ENOUGH_GROUPS, counts[0] // 3))
    return np.array(sizes)[kept], weights[kept]
