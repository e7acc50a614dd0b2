"""The EBML paper's sinusoids, y = A·sin(B·(x + C)), and its two-valued multi-sinusoids."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ebml_jax.columns.inputs import Numeric
from ebml_jax.columns.schema import Schema
from ebml_jax.data.base import FewShotData, Sizes, Source, Splits, static
from ebml_jax.settings import NonNegative
from ebml_jax.task import Key, Points, Task

X_LIMIT = 5.0
X_SCALE = 2.0
Y_SCALE = 2.0
SECOND_CURVE_SHIFT = 0.3 * math.pi
FAMILIES = ("sinusoid", "phase", "low amplitude", "high amplitude", "frequency")


class SinusoidTasks(Source):
    sizes: Sizes = static()
    noise: float = static()
    two_curves: bool = static()
    ood: bool = static(default=False)
    testing: bool = static(default=False)
    """Test tasks take A and C from their whole ranges, and training tasks only in steps of 0.1."""

    def coefficients(self, key: Key) -> tuple[Array, Array, Array, Array]:
        """A, B, C and the family. An OOD task moves one of the three out of its range."""
        first, second, which, amount = jax.random.uniform(key, (4,))
        if self.testing:
            amplitude, phase = 1 + 3 * first, 0.5 * math.pi * second
        else:
            amplitude, phase = 1 + 0.1 * jnp.floor(31 * first), 0.1 * jnp.floor(16 * second)
        family = (1 + 4 * which).astype(int) if self.ood else jnp.zeros((), int)
        phase = jnp.where(family == 1, math.pi * (0.6 + 0.15 * amount), phase)
        amplitude = jnp.where(family == 2, 0.1 + 0.7 * amount, amplitude)
        amplitude = jnp.where(family == 3, 4.2 + 0.8 * amount, amplitude)
        frequency = jnp.where(family == 4, 1.1 + 0.15 * amount, 1.0)
        return amplitude, frequency, phase, family

    def sample(self, key: Key) -> Task:
        curve_key, x_key, noise_key, size_key = jax.random.split(key, 4)
        amplitude, frequency, phase, family = self.coefficients(curve_key)
        x = jax.random.uniform(x_key, (self.sizes.points, 1), minval=-X_LIMIT, maxval=X_LIMIT)
        if self.testing:
            x = x.at[self.sizes.shots :, 0].set(jnp.linspace(-X_LIMIT, X_LIMIT, self.sizes.queries))
        shifts = jnp.zeros((len(x), 1))
        if self.two_curves:
            # In a random order, so that every other row is not always one curve.
            first = jax.random.bernoulli(jax.random.fold_in(x_key, 0), shape=x.shape)
            shifts = SECOND_CURVE_SHIFT * jnp.concatenate([first, ~first], axis=-1)
        y = amplitude * jnp.sin(frequency * (x + phase + shifts))
        y += self.noise * jax.random.normal(noise_key, y.shape)
        task = self.sizes.task(size_key, x / X_SCALE, y / Y_SCALE, family)

        def row_per_curve(points: Points) -> Points:
            x, y, mask = points
            return Points(x.repeat(y.shape[1], 0), y.reshape(-1, 1), mask.repeat(y.shape[1]))

        return task._replace(support=row_per_curve(task.support), query=row_per_curve(task.query))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sinusoids(FewShotData):
    """Section 5.1 of the EBML paper. Test queries are an even grid over [-5, 5].

    Attributes:
        noise: The standard deviation of training targets.
        test_noise: The same for validation and test tasks.
        two_curves: Give each x a second point, on the same curve shifted by 0.3π.
    """

    shots: int = 5
    min_shots: int = 2
    queries: int = 10
    test_queries: int = 512
    noise: NonNegative = 0.2
    test_noise: NonNegative = 0.0
    two_curves: bool = False

    likelihoods = ("gaussian",)

    def load(self) -> Splits:
        test = SinusoidTasks(self.sizes(training=False), self.test_noise, self.two_curves, testing=True)
        ood = test.replace(ood=True)
        train = SinusoidTasks(self.sizes(training=True), self.noise, self.two_curves)
        schema = Schema((Numeric("x", scale=X_SCALE),), (Numeric("y", scale=Y_SCALE),))
        return Splits(train, test, test, schema, ood=ood, ood_validation=ood, families=FAMILIES)
