"""A mixed model with smooth terms, for one target: a hierarchical Gaussian process.

    z = m(x) + s(x)·f(x) + ε(x)

All tasks share m: a line and a few cosines in each input, and an effect of each level of each category. Each
task has its own f: a random intercept and random slopes with a full covariance, a smooth and a rough
function, and an effect of each level. log s and the logarithm of the noise are linear in the inputs.

Each group of m's effects has a Gaussian prior, whose variance is fitted with them by variational Bayes. So a
level that few tasks share is drawn to zero, as is a curve that the data do not ask for.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.columns.layout import Layout
from ebml_jax.task import Key, PyTree, Scalar

COSINES = np.arange(2, 8)
"""Their half-waves over an input's range. A single one would be much like the line."""
SLOPE_FACTORS = 4
"""The covariance of a task's intercept and slopes is diagonal apart from so many directions."""
FIRST_LOG_STD = -3.0
PRIOR_STDS = {"factors": 0.5, "noise": 0.3, "amplitude": 0.3, "slopes": 1.5, "lengths": 1.0, "weights": 1.5}
"""Of the weak priors that keep the kernel's parameters near their first values when tasks are few."""


class Rows(NamedTuple):
    """What the mean and the kernel need to know of some inputs."""

    mean: Float[Array, " rows"]
    noise: Float[Array, " rows"]
    amplitude: Float[Array, " rows"]
    linear: Float[Array, "rows features"]
    smooth: Float[Array, "rows features"]
    rough: Float[Array, "rows features"]
    levels: Array
    """(rows, categories): each row's level, or -1."""
    bits: Float[Array, "rows bits"]


@dataclasses.dataclass(frozen=True)
class MixedModel:
    layout: Layout
    min_std: float

    @property
    def kernels(self) -> int:
        return 3 + len(self.layout.levels) + 2 * bool(self.layout.bits)

    @property
    def groups(self) -> np.ndarray:
        """For each shared effect, the group whose variance it has: those of `basis`, then of the levels."""
        layout = self.layout
        sizes = [
            *np.bincount(layout.columns),
            *[len(COSINES)] * len(layout.numbers),
            layout.bits,
            *layout.levels,
        ]
        return np.repeat(np.arange(len(sizes)), sizes)

    def init(self, key: Key) -> PyTree:
        """Zero stands for a usual value of each."""
        features, effects = len(self.layout.columns), len(self.groups)
        return {
            "levels": jnp.zeros(2),  # Of the mean, and of the noise.
            "effects": jnp.zeros((2, effects)),  # Their means, and the logarithms of their stds.
            "factors": 0.1 * jax.random.normal(key, (1 + features, SLOPE_FACTORS)) / (1 + features) ** 0.5,
            "slopes": jnp.zeros(2 + max(self.layout.columns)),
            "lengths": jnp.zeros((2, 1 + max(self.layout.columns))),
            "noise": jnp.zeros(features),
            "amplitude": jnp.zeros(features),
            "weights": jnp.zeros(self.kernels - 1),
        }

    def basis(self, x: Array) -> Float[Array, "rows effects"]:
        dense, _, bits = self.layout.split(x)
        # Roughly uniform on [0, 1], so that the cosines are nearly orthogonal.
        shares = jax.nn.sigmoid(1.7 * dense[:, np.array(self.layout.numbers, int)])
        cosines = jnp.cos(np.pi * shares[..., None] * COSINES) * (COSINES[0] / COSINES) ** 1.5
        return jnp.hstack([dense, cosines.reshape(len(x), -1), bits / 8])

    def of_levels(
        self, values: Float[Array, " effects"], levels: Array, unknown: Array | float = 0.0
    ) -> Array:
        """The sum over categories of the value of each row's level."""
        sizes = np.array(self.layout.levels, int)
        first = len(values) - sizes[::-1].cumsum()[::-1]
        return jnp.where(levels < 0, unknown, values[first + levels]).sum(-1)

    def rows(self, params: PyTree, x: Array) -> Rows:
        (dense, levels, bits), basis = self.layout.split(x), self.basis(x)
        effects, columns = params["effects"][0], np.array(self.layout.columns)
        mean = params["levels"][0] + basis @ effects[: basis.shape[1]] + self.of_levels(effects, levels)
        bounded, spread = 3 * jnp.tanh(dense / 3), (1 + columns.max()) ** 0.5
        design = jnp.pad(dense, ((0, 0), (1, 0)), constant_values=1)
        slopes = jnp.exp(params["slopes"])[np.append(0, 1 + columns)] * np.append(
            0.5, 0 * columns + 0.15 / spread
        )
        smooth, rough = dense * jnp.exp(params["lengths"][:, None, columns]) / spread
        return Rows(
            mean=mean,
            noise=(self.min_std + 0.5 * jnp.exp(params["levels"][1] + bounded @ params["noise"] / spread))
            ** 2,
            amplitude=jnp.exp(bounded @ params["amplitude"] / spread),
            linear=jnp.hstack([design * slopes, design @ params["factors"]]),
            smooth=smooth,
            rough=0.5 * rough,
            levels=levels,
            bits=bits,
        )

    def weights(self, params: PyTree) -> Float[Array, " kernels"]:
        return jnp.append(1.0, 0.03 * jnp.exp(2 * params["weights"]))

    def effect_variances(self, params: PyTree) -> tuple[Array, Array]:
        """Each effect's under the posterior, and each group's under the prior that suits that best."""
        means, log_stds = params["effects"]
        variances, groups = jnp.exp(2 * (log_stds + FIRST_LOG_STD)), self.groups
        sums = jax.ops.segment_sum(means**2 + variances, groups, groups.max() + 1, indices_are_sorted=True)
        return variances, sums / np.maximum(np.bincount(groups), 1)

    def level_variance(self, params: PyTree, levels: Array) -> Float[Array, " rows"]:
        """What is left unknown of the effects of the rows' levels. A new level has its prior's variance."""
        variances, of_groups = self.effect_variances(params)
        return self.of_levels(variances, levels, of_groups[len(of_groups) - len(self.layout.levels) :])

    def uncertainty_cost(self, params: PyTree, x: Array, whitener: Array) -> Scalar:
        """What a task's NLL gains on average if the effects are drawn from their posterior."""
        variances, basis = self.effect_variances(params)[0], self.basis(x)
        of_basis = ((whitener @ basis) ** 2 @ variances[: basis.shape[1]]).sum()
        return 0.5 * (of_basis + (whitener**2 @ self.of_levels(variances, self.layout.split(x)[1])).sum())

    def penalty(self, params: PyTree) -> Scalar:
        """KL(posterior ‖ prior) of the effects, and the NLL of the kernel's parameters under their priors."""
        variances, of_groups = self.effect_variances(params)
        kl = 0.5 * (jnp.log(of_groups[self.groups]) - jnp.log(variances)).sum()
        return kl + sum(0.5 * ((params[name] / std) ** 2).sum() for name, std in PRIOR_STDS.items())
