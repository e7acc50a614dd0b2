"""Predictive distributions, and the likelihood setting that turns network outputs into one."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.errors import require_choice, require_range
from ebml_jax.task import Scalar

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

Values = Float[Array, "*points dims"]
PerPoint = Float[Array, "*points"]


class Gaussian(NamedTuple):
    """A diagonal Gaussian over the last axis."""

    mean: Values
    std: Values

    def nll(self, y: Values) -> PerPoint:
        return (0.5 * self.whiten(y) ** 2 + jnp.log(self.std) + HALF_LOG_TWO_PI).sum(-1)

    def error(self, y: Values) -> PerPoint:
        """The squared error of the mean, which inner loops minimise."""
        return ((y - self.mean) ** 2).mean(-1)

    def whiten(self, y: Values) -> Values:
        """Maps y to coordinates in which this distribution is a standard normal."""
        return (y - self.mean) / self.std

    def sample(self, key: PRNGKeyArray) -> Values:
        return self.mean + self.std * jax.random.normal(key, self.mean.shape)

    def entropy(self) -> Scalar:
        return (jnp.log(self.std) + HALF_LOG_TWO_PI + 0.5).sum(-1)

    def kl(self, other: "Gaussian") -> Scalar:
        """KL(self ‖ other)."""
        ratio = self.std / other.std
        return (0.5 * (ratio**2 + other.whiten(self.mean) ** 2 - 1) - jnp.log(ratio)).sum(-1)


class Bernoulli(NamedTuple):
    """Independent targets in [0, 1], such as pixel intensities."""

    logits: Values

    @property
    def mean(self) -> Values:
        return jax.nn.sigmoid(self.logits)

    @property
    def variance(self) -> Values:
        return self.mean * (1 - self.mean)

    @property
    def std(self) -> Values:
        return jnp.sqrt(self.variance)

    def nll(self, y: Values) -> PerPoint:
        return optax.sigmoid_binary_cross_entropy(self.logits, y).sum(-1)

    def error(self, y: Values) -> PerPoint:
        """The binary cross-entropy, which inner loops minimise."""
        return self.nll(y) / y.shape[-1]

    def whiten(self, y: Values) -> Values:
        """No coordinates: Langevin chains cannot move a discrete target."""
        return y[..., :0]


class Categorical(NamedTuple):
    """One of several classes. Targets are one-hot."""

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


Distribution = Gaussian | Bernoulli | Categorical
ERROR_NAMES = {"gaussian": "mse", "bernoulli": "bce", "categorical": "accuracy"}


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """What a learner's outputs mean (config section `likelihood`).

    Attributes:
        kind: "gaussian" for real targets, "bernoulli" for targets in [0, 1], "categorical" for classes.
        min_std: The floor of a Gaussian's standard deviation, in standardised units.
        beta: Training weights each point's Gaussian NLL by its variance to this power (β-NLL, Seitzer et
            al., 2022). 0 is maximum likelihood; at 1 the mean gets the gradient of the squared error.
        targets: The number of target columns, which comes from the data.
    """

    kind: str = "gaussian"
    min_std: float = 0.01
    beta: float = 0.0
    targets: int = 1

    def __post_init__(self) -> None:
        require_choice("likelihood.kind", self.kind, ERROR_NAMES)
        require_range("likelihood", 0, 1, min_std=self.min_std, beta=self.beta)

    @property
    def continuous(self) -> bool:
        return self.kind == "gaussian"

    @property
    def error_name(self) -> str:
        return ERROR_NAMES[self.kind]

    @property
    def categorical(self) -> bool:
        return self.kind == "categorical"

    @property
    def outputs(self) -> int:
        return 2 * self.targets if self.continuous else self.targets

    def distribution(self, outputs: Values) -> Distribution:
        if not self.continuous:
            return Categorical(outputs) if self.categorical else Bernoulli(outputs)
        mean, raw_std = jnp.split(outputs, 2, axis=-1)
        return Gaussian(mean, self.min_std + jax.nn.softplus(raw_std))

    def from_moments(self, mean: Values, variance: Values) -> Distribution:
        """For a learner that regresses on the targets as numbers, whatever their kind."""
        if self.continuous:
            return Gaussian(mean, jnp.sqrt(variance))
        return self.distribution((mean - 0.5) / variance)

    def interval(self, mean: Any, reach: Any) -> tuple[Any, Any]:
        """mean ± reach, within the range of the targets."""
        lower, upper = mean - reach, mean + reach
        return (lower, upper) if self.continuous else (lower.clip(0, 1), upper.clip(0, 1))

    def error_of_mean(self, mean: Values, y: Values) -> PerPoint:
        """The squared error, or the cross-entropy, of a prediction that may be a mixture's mean."""
        if self.continuous:
            return ((y - mean) ** 2).mean(-1)
        if self.categorical:
            return Categorical(jnp.log(mean + 1e-6)).error(y)
        return Bernoulli(jax.scipy.special.logit(jnp.clip(mean, 1e-6, 1 - 1e-6))).error(y)

    def training_loss(self, predicted: Distribution, y: Values) -> PerPoint:
        """The NLL of each point; `beta` reweights its gradient and leaves its value alone."""
        nll = predicted.nll(y)
        if not (self.continuous and self.beta):
            return nll
        weight = jax.lax.stop_gradient((predicted.std**2).mean(-1) ** self.beta)
        return scale_gradient(nll, weight)


def scale_gradient(value: Array, factor: Array | float) -> Array:
    """`value` itself, with its gradient multiplied by `factor`."""
    frozen = jax.lax.stop_gradient(value)
    if isinstance(factor, float) and factor == 0:
        return frozen  # Spares the whole backward pass.
    return frozen + factor * (value - frozen)


def mixture_nll(components: Distribution, y: Values) -> PerPoint:
    """The NLL under an equal mixture of the components along the leading axis."""
    nll = components.nll(y)
    return jnp.log(len(nll)) - jax.nn.logsumexp(-nll, axis=0)


def mixture_std(components: Distribution) -> Values:
    """The standard deviation of an equal mixture of the components along the leading axis."""
    return jnp.sqrt((components.std**2).mean(0) + components.mean.var(0))
