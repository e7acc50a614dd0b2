"""A Bayesian linear model on a few input features, as a yardstick for the meta-learners."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ebml_jax.data.base import Guess
from ebml_jax.data.rows import RowTasks
from ebml_jax.numerics.linear_systems import log_determinant, solve_definite
from ebml_jax.task import Points, Scalar, Task


@dataclasses.dataclass(frozen=True)
class LinearReference:
    """y = w·[1, x[features]] + noise, with a Gaussian prior on w and one target."""

    features: slice
    mean: np.ndarray
    covariance: np.ndarray
    noise_variance: float

    @staticmethod
    def fit(tasks: RowTasks, features: slice) -> "LinearReference":
        """Takes the prior from the least-squares weights of each training set."""
        weights, variances = [], []
        for start, length in zip(tasks.starts, tasks.lengths, strict=True):
            x, y = np.asarray(tasks.x[start : start + length, features]), tasks.y[start : start + length, 0]
            design = np.column_stack([np.ones(length), x])
            # A little ridge keeps a set that covers only part of the inputs' range from ruining the prior.
            fitted = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ y)
            weights.append(fitted)
            variances.append(np.mean((y - design @ fitted) ** 2))
        covariance = np.cov(weights, rowvar=False, bias=True)
        return LinearReference(features, np.mean(weights, axis=0), covariance, float(np.mean(variances)))

    def design(self, x: Array) -> Array:
        return jnp.column_stack([jnp.ones(len(x)), x[:, self.features]])

    def __call__(self, tasks: Task) -> Guess:
        return Guess(*jax.device_get(jax.jit(jax.vmap(self.solve))(tasks.support, tasks.query.x)))

    def solve(self, support: Points, x: Array) -> tuple[Array, Scalar]:
        """The posterior mean at x, and the support set's negative log marginal likelihood."""
        design = self.design(support.x) * support.mask[:, None]
        residual = (support.y[:, 0] - design @ self.mean) * support.mask
        gram = design @ self.covariance @ design.T + self.noise_variance * jnp.eye(len(design))
        solved = solve_definite(gram, residual)
        weights = self.mean + self.covariance @ design.T @ solved
        nll = 0.5 * (residual @ solved + log_determinant(2 * jnp.pi * gram))
        return (self.design(x) @ weights)[:, None], nll
