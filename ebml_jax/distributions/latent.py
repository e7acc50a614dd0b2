"""Labels that say only in which interval a Gaussian variable z lies: counts, yes or no, classes and bounds.

A number is z itself, and a positive amount is exp(z). A count stands for the z that round to it, a yes for
all z above zero, and ">10000" for all z above that. So one Gaussian learner serves every kind of target.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.scipy.special import log_ndtr
from jaxtyping import Array

from ebml_jax.distributions.base import PerPoint, Values
from ebml_jax.distributions.categorical import class_columns
from ebml_jax.distributions.gaussian import HALF_LOG_TWO_PI, Gaussian, GaussianLikelihood
from ebml_jax.settings import derived
from ebml_jax.task import Layout, Points, Scalar

OPEN_END = 1e4
"""It stands for an infinite end of an interval, and keeps gradients finite."""
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(24) / np.array([[1], [np.sqrt(2 * np.pi)]])
"""For the mean of a function of a standard normal."""
NARROW = 0.05
"""An interval of fewer standard deviations counts as a point: single precision cannot part its ends."""


class Target(Protocol):
    """What a likelihood asks of a target column. All of z, `mean` and `std` are (..., width)."""

    @property
    def width(self) -> int: ...

    @property
    def discrete(self) -> bool: ...

    @property
    def exponential(self) -> bool: ...

    def ends(self, z: Array) -> tuple[Array, Array]:
        """The interval that an encoded label stands for."""

    def label(self, z: Array) -> Array:
        """The label that z gives."""

    def expected(self, mean: Array, std: Array) -> Array:
        """The mean of that label, for a Gaussian z."""

    def log_jacobian(self, z: Array) -> Array:
        """What turns the NLL of z into that of its label."""


def truncated(mean: Array, std: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """For z ~ N(mean, std²): log P(lower < z < upper), and the mean and the variance of z given that."""
    narrow, middle = upper - lower < NARROW * std, (lower + upper) / 2
    # Mirrored into the lower tail, where Φ is accurate.
    side = jnp.where(middle > mean, -1.0, 1.0)
    a, b = side * (lower - mean) / std, side * (upper - mean) / std
    b = jnp.where(narrow, 1, jnp.maximum(a, b)).clip(max=10)
    a = jnp.where(narrow, 0, jnp.maximum(jnp.minimum(a, side * (upper - mean) / std), b - 20))
    log_mass = log_ndtr(b) + jnp.log(-jnp.expm1(jnp.minimum(log_ndtr(a) - log_ndtr(b), -1e-6)))
    at_a, at_b = (jnp.exp(-0.5 * end**2 - HALF_LOG_TWO_PI - log_mass) for end in (a, b))
    shift = at_a - at_b
    share = (1 + a * at_a - b * at_b - shift**2).clip(0, 1)
    # The density at a point, times the width of its interval if it has one.
    at_point = -0.5 * ((middle - mean) / std) ** 2 - jnp.log(std) - HALF_LOG_TWO_PI
    at_point += jnp.log(jnp.where(upper > lower, upper - lower, 1))
    return (
        jnp.where(narrow, at_point, log_mass),
        jnp.where(narrow, middle, (mean + side * std * shift).clip(lower, upper)),
        jnp.where(narrow, 0, share * std**2),
    )


class Latent(struct.PyTreeNode):
    """The Gaussian distribution of z. `relation` is 1 where a label is a lower bound, and -1 an upper one."""

    mean: Values
    std: Values
    relation: Values
    likelihood: "LatentLikelihood" = struct.field(pytree_node=False)

    def nll(self, y: Values) -> PerPoint:
        return -truncated(self.mean, self.std, *self.likelihood.ends(y, self.relation))[0].sum(-1)

    def error(self, y: Values) -> PerPoint:
        return Gaussian(self.mean, self.std).error(y)

    def whiten(self, y: Values) -> Values:
        """Langevin chains cannot move a discrete target."""
        return (y - self.mean) / self.std if self.likelihood.continuous else y[..., :0]

    def rescaled(self, shift: Array, scale: Array) -> "Latent":
        return self.replace(mean=self.mean * scale + shift, std=self.std * scale)


@dataclasses.dataclass(frozen=True)
class LatentLikelihood(GaussianLikelihood):
    """For a table with a target that is not a plain number. Metrics and predictions are of the labels."""

    kinds: tuple[Target, ...] = derived(())
    layout: Layout = derived(Layout((), ()))

    gaussian = False

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        return not any(kind.discrete for kind in self.kinds)

    @property
    def scalable(self) -> np.ndarray:
        return np.repeat([not kind.discrete for kind in self.kinds], [kind.width for kind in self.kinds])

    @property
    def exponential(self) -> np.ndarray:
        return np.repeat([kind.exponential for kind in self.kinds], [kind.width for kind in self.kinds])

    @property
    def exact(self) -> bool:
        return self.continuous and not self.layout.relations

    def by_column(self, method: str, *parts: Array) -> Any:
        """Each target's `method` of its own part of the last axis, joined again."""
        ends = np.cumsum([kind.width for kind in self.kinds])[:-1]
        own = zip(self.kinds, *(jnp.split(part, ends, axis=-1) for part in parts), strict=True)
        results = [getattr(kind, method)(*arguments) for kind, *arguments in own]
        return jax.tree.map(lambda *columns: jnp.concatenate(columns, axis=-1), *results)

    def label_ends(self, points: Points) -> tuple[Values, Values]:
        return self.ends(points.y, self.layout.relation(points.x))

    def ends(self, y: Values, relation: Array) -> tuple[Values, Values]:
        lower, upper = self.by_column("ends", y)
        return jnp.where(relation < 0, -OPEN_END, lower), jnp.where(relation > 0, OPEN_END, upper)

    def distribution(self, outputs: Values) -> Latent:  # type: ignore[override]
        mean, std = super().distribution(outputs)
        return Latent(mean, std, jnp.zeros_like(mean), self)

    def from_moments(self, mean: Values, variance: Values) -> Latent:  # type: ignore[override]
        return Latent(mean, jnp.sqrt(variance), jnp.zeros_like(mean), self)

    def known(self, points: Points) -> Points:
        return points._replace(y=self.by_column("label", points.y))

    def expected(self, mean: Values, std: Values) -> Values:
        return self.by_column("expected", mean, jnp.broadcast_to(std, mean.shape))

    def within_bounds(self, expected: Values, labels: Points) -> Values:
        return jnp.where(self.layout.relation(labels.x) * (expected - labels.y) > 0, labels.y, expected)

    def label_std(self, mean: Values, std: Values) -> Values:
        """By quadrature, and as a multiple of its largest term, whose square may overflow."""
        deviations = self.by_column("label", mean + std * NODES[:, None, None]) - self.expected(mean, std)
        largest = jnp.maximum(jnp.abs(deviations).max(0), 1e-30)
        return largest * jnp.sqrt((WEIGHTS[:, None, None] * (deviations / largest) ** 2).sum(0))

    def residuals(self, mean: Values, std: Values, points: Points) -> Values:
        """To the nearest z that gives the label. A bound has none."""
        lower, upper = self.by_column("ends", points.y)
        distance = jnp.maximum(jnp.maximum(lower - mean, mean - upper), 0) / std
        return jnp.where(points.mask[:, None] & (self.layout.relation(points.x) == 0), distance, jnp.nan)

    def interval(self, mean: Values, half_width: Values) -> tuple[Values, Values]:
        return self.by_column("label", mean - half_width), self.by_column("label", mean + half_width)

    def log_jacobian(self, y: Values) -> PerPoint:
        return self.by_column("log_jacobian", y).sum(-1)


@dataclasses.dataclass(frozen=True)
class ClassLikelihood(LatentLikelihood):
    """One target of named classes. Each has a z that is above zero where it holds; two classes share one."""

    classes: tuple[str, ...] = derived(())

    error_name = "brier"
    criteria = ("brier", "nll")
    has_intervals = False

    def metrics(self, mean: Values, points: Points, scale: np.ndarray) -> dict[str, Scalar]:
        """A simple model regresses on the one-hot labels, so its predictions are made probabilities first."""
        probabilities = mean.clip(1e-3, 1) / mean.clip(1e-3, 1).sum(-1, keepdims=True)
        return {
            "brier": points.mean(((probabilities - points.y) ** 2).sum(-1)),
            "log_loss": points.mean(-(points.y * jnp.log(probabilities)).sum(-1)),
            "accuracy": points.mean(mean.argmax(-1) == points.y.argmax(-1)),
        }

    def interval(self, mean: Values, half_width: Values) -> tuple[Values, Values]:
        """Of each class's indicator, which is 0 or 1."""
        return self.by_column("indicators", mean, half_width)

    def columns(self, targets: Sequence[str], mean: np.ndarray, *_: np.ndarray) -> dict[str, np.ndarray]:
        numbered = all(re.fullmatch(r"-?[1-9]\d{0,9}|0", name) for name in self.classes)
        return class_columns(np.array(self.classes, int if numbered else object), mean)
