"""The ST-MAML paper's six families of curves and surfaces, and two more to be out of distribution."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ebml_jax.columns.inputs import Numeric
from ebml_jax.columns.schema import Schema
from ebml_jax.data.base import FewShotData, Sizes, Source, Splits, static
from ebml_jax.errors import UserError, require_choice
from ebml_jax.settings import NonNegative
from ebml_jax.task import Key, Task

X_LIMIT = 5.0
X_SCALE = 2.5
Y_SCALE = 4.0
MOST_COEFFICIENTS = 4


class Family(NamedTuple):
    function: Callable[..., Array]
    """(x₁, x₂, *coefficients) → y."""
    ranges: tuple[tuple[float, float], ...]
    surface: bool = False
    """A curve's second input is fixed at 1."""


def _around_zero(*limits: float) -> tuple[tuple[float, float], ...]:
    return tuple((-limit, limit) for limit in limits)


FAMILIES = {
    "sinusoid": Family(lambda x, _, a, w, b: a * jnp.sin(w * x - b), ((0.1, 5), (0.8, 1.2), (0, math.tau))),
    "line": Family(lambda x, _, a, b: a * x + b, _around_zero(3, 3)),
    "quadratic": Family(lambda x, _, a, b, c: a * x**2 + b * x + c, _around_zero(0.2, 2, 3)),
    "cubic": Family(lambda x, _, a, b, c, d: a * x**3 + b * x**2 + c * x + d, _around_zero(0.1, 0.2, 2, 3)),
    "quadratic_surface": Family(lambda u, v, a, b: a * u**2 + b * v**2, _around_zero(1, 1), surface=True),
    "ripple": Family(lambda u, v, a, b: jnp.sin(-a * (u**2 + v**2)) + b, _around_zero(0.2, 3), surface=True),
    "sawtooth": Family(lambda x, _, a, p, b: a * (2 * ((x / p + b) % 1) - 1), ((1, 5), (2, 5), (0, 1))),
    "plane": Family(lambda u, v, a, b, c: a * u + b * v + c, _around_zero(2, 2, 3), surface=True),
}
PAPER_FAMILIES = tuple(FAMILIES)[:6]


class CurveTasks(Source):
    sizes: Sizes = static()
    noise: float = static()
    families: tuple[str, ...] = static()

    def sample(self, key: Key) -> Task:
        uniform_key, noise_key, size_key = jax.random.split(key, 3)
        uniform = jax.random.uniform(uniform_key, (1 + MOST_COEFFICIENTS + 2 * self.sizes.points,))
        which, shares, x = jnp.split(uniform, [1, 1 + MOST_COEFFICIENTS])
        chosen = (which[0] * len(self.families)).astype(int)
        u, v = X_LIMIT * (2 * x.reshape(2, -1) - 1)
        v = jnp.where(jnp.array([FAMILIES[name].surface for name in self.families])[chosen], v, 1.0)

        def curve(family: Family) -> Array:
            coefficients = (low + (high - low) * shares[at] for at, (low, high) in enumerate(family.ranges))
            return family.function(u, v, *coefficients)

        y = jax.lax.select_n(chosen, *(curve(FAMILIES[name]) for name in self.families))
        y += self.noise * jax.random.normal(noise_key, y.shape)
        family = jnp.asarray(np.array([list(FAMILIES).index(name) for name in self.families]))[chosen]
        return self.sizes.task(size_key, jnp.stack([u, v], axis=-1) / X_SCALE, y[:, None] / Y_SCALE, family)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curves(FewShotData):
    """Section 4.1 of the ST-MAML paper. Each task takes one of the families with equal chance.

    Attributes:
        families: The families of the training, validation and test tasks.
        ood_families: The families of the OOD tasks, if any.
        noise: The standard deviation of all targets, the test queries' too.
    """

    families: tuple[str, ...] = PAPER_FAMILIES
    ood_families: tuple[str, ...] = ()
    noise: NonNegative = 0.3

    likelihoods = ("gaussian",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.families:
            raise UserError(f"data.families is empty; choose some of: {', '.join(FAMILIES)}.")
        for name in self.families + self.ood_families:
            require_choice("A family of curves", name, FAMILIES)

    def load(self) -> Splits:
        test = CurveTasks(self.sizes(training=False), self.noise, self.families)
        ood = test.replace(families=self.ood_families) if self.ood_families else None
        inputs = Numeric("x1", scale=X_SCALE), Numeric("x2", scale=X_SCALE)
        train = test.replace(sizes=self.sizes(training=True))
        schema = Schema(inputs, (Numeric("y", scale=Y_SCALE),))
        return Splits(train, test, test, schema, ood=ood, ood_validation=ood, families=tuple(FAMILIES))
