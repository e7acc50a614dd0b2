"""Tasks with values far outside anything seen in training, on which a network's output means nothing.

Such a task is flagged without the learner's help, and is brought into range before the learner solves it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ebml_jax.energy.adaptation import Warp
from ebml_jax.task import Points, Scalar

NARROWEST_LIMIT = 6.0
"""In encoded units, which are standard deviations."""
SURELY_FAR = 3.0
"""So many times a limit is far off whatever the task's score. A smaller excess needs the score to agree."""
SPAN_MARGIN = 1.0
STD_PER_MAD = 1.4826


class Limits(NamedTuple):
    """The largest magnitudes, in encoded units, that are in range."""

    inputs: Any
    targets: Any

    @staticmethod
    def fit(points: Points) -> "Limits":
        """Twice what 95% of these tasks stay within, so that one wild task does not set them."""

        def limit(values: Array) -> np.float32:
            largest = np.where(points.mask, np.abs(values).reshape(*points.mask.shape, -1).max(-1), 0).max(-1)
            return np.float32(max(2 * np.quantile(largest, 0.95), NARROWEST_LIMIT))

        return Limits(limit(points.x), limit(points.y))

    def excess(self, points: Points) -> Float[Array, " points"]:
        """Each row's largest value as a multiple of its limit. Up to 1 is in range."""
        x, y = (jnp.abs(values).reshape(len(values), -1).max(-1) for values in points[:2])
        return jnp.where(points.mask, jnp.maximum(x / self.inputs, y / self.targets), 0)

    def chebyshev_p_value(self, points: Points) -> Scalar:
        """A bound on the chance that a familiar task holds so large a value, whatever its distribution."""
        standard_deviations = NARROWEST_LIMIT * self.excess(points).max()
        return jnp.maximum(points.size / standard_deviations**2, 1e-6)

    def into_range(
        self, support: Points, far_off: Bool[Array, ""], scalable: np.ndarray
    ) -> tuple[Points, Warp]:
        """The support set that the learner is given, and the warp of its targets. Only a far-off one changes.

        A target that is mostly large, as in other units, is standardised by its median and MAD. Rows that
        are then still out of range are left out, or clipped if they are the most.
        """
        warp = Warp.identity(support)
        if scalable.any():
            y = jnp.where(support.mask[:, None], support.y, jnp.nan)
            centre = jnp.nanmedian(y, axis=0)
            spread = jnp.maximum(STD_PER_MAD * jnp.nanmedian(jnp.abs(y - centre), axis=0), 1)
            moves = (
                far_off
                & scalable
                & (jnp.nanquantile(jnp.abs(y), 0.5, axis=0, method="lower") > self.targets / 2)
            )
            warp = warp._replace(
                y_shift=jnp.where(moves, centre, 0), y_log_scale=jnp.where(moves, jnp.log(spread), 0)
            )
        x, y, mask = support._replace(y=warp.targets(support.y))
        kept = mask & (self.excess(Points(x, y, mask)) <= 1)
        mask = jnp.where(far_off & (2 * kept.sum() >= support.size), kept, mask)
        return Points(clipped(x, self.inputs, far_off), clipped(y, self.targets, far_off), mask), warp


def input_span(x: np.ndarray) -> Float[np.ndarray, "2 features"]:
    """The range of each encoded input in which a query counts as familiar."""
    return np.stack([x.min(0) - SPAN_MARGIN, x.max(0) + SPAN_MARGIN], dtype=np.float32)


def stretched(span: Array, points: Points, limit: Any) -> Array:
    """To hold these points' inputs too, with a margin as far as the `limit` allows."""
    real = jnp.expand_dims(points.mask, range(1, points.x.ndim))
    x = points.x.astype(jnp.float32)
    least, most = x.min(0, where=real, initial=jnp.inf), x.max(0, where=real, initial=-jnp.inf)
    least, most = (
        (least - SPAN_MARGIN).clip(jnp.minimum(least, -limit)),
        (most + SPAN_MARGIN).clip(max=jnp.maximum(most, limit)),
    )
    return jnp.stack([jnp.minimum(span[0], least), jnp.maximum(span[1], most)])


def beyond(x: Array, span: Array) -> Float[Array, " rows"]:
    """How far each row's furthest input lies outside the span."""
    distances = jnp.maximum(span[0] - x, x - span[1]).reshape(len(x), -1)
    return distances.max(-1, initial=0)


def clipped(values: Array, limit: Any, where: Any = True) -> Array:
    return jnp.where(where, jnp.clip(values, -limit, limit).astype(values.dtype), values)
