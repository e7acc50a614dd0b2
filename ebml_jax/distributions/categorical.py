"""One of several classes. Targets are one-hot."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ebml_jax.distributions.base import Likelihood, PerPoint, Values
from ebml_jax.task import Points, Scalar


class Categorical(NamedTuple):
    logits: Values

    @property
    def mean(self) -> Values:
        return jax.nn.softmax(self.logits)

    @property
    def variance(self) -> Values:
        return self.mean * (1 - self.mean)

    @property
    def std(self) -> Values:
        return jnp.sqrt(self.variance)

    def nll(self, y: Values) -> PerPoint:
        return optax.softmax_cross_entropy(self.logits, y)

    def error(self, y: Values) -> PerPoint:
        return self.nll(y)

    def whiten(self, y: Values) -> Values:
        return y[..., :0]


@dataclasses.dataclass(frozen=True)
class CategoricalLikelihood(Likelihood):
    kind: str = "categorical"

    error_name = "accuracy"
    criteria = ("nll", "accuracy")
    categorical = True

    def distribution(self, outputs: Values) -> Categorical:
        return Categorical(outputs)

    def error_of_mean(self, mean: Values, y: Values) -> PerPoint:
        return Categorical(jnp.log(mean + 1e-6)).error(y)

    def metrics(self, mean: Values, points: Points, scale: np.ndarray) -> dict[str, Scalar]:
        return {"accuracy": points.mean(mean.argmax(-1) == points.y.argmax(-1))}
