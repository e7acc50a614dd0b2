"""Stochastic gradient Langevin dynamics (EBML Eq. 3)."""

import dataclasses
from collections.abc import Callable

import jax
from jaxtyping import Array

from ebml_jax.numerics.backends import forms
from ebml_jax.settings import Natural, NonNegative
from ebml_jax.task import Key


@dataclasses.dataclass(frozen=True)
class SGLD:
    """x ← x − (η²/2)·∇E(x) + η·z, with z ~ N(0, I) (Welling and Teh, 2011).

    Attributes:
        steps: K, the length of a chain.
        step_size: η, the size of each of its steps.
        noise: A factor on the noise alone. The chain samples exp(−E) at 1, and a sharper density below 1.

    Example:
        >>> key, start = jax.random.key(0), jax.numpy.zeros(4000)
        >>> samples = SGLD(steps=200, step_size=0.3).sample(key, lambda x: (x - 2) ** 2 / 2, start)
        >>> round(float(samples.mean()), 1)
        2.0
    """

    steps: Natural = 5
    step_size: NonNegative = 0.3
    noise: NonNegative = 1.0

    def sample(self, key: Key, energy: Callable[[Array], Array], start: Array) -> Array:
        """Runs independent chains from `start`. `energy` gives one value for each chain.

        No gradient flows back through the samples (Eq. 4).
        """
        slope = jax.grad(lambda x: energy(x).sum())

        def step(x: Array, z: Array) -> tuple[Array, None]:
            return x - 0.5 * self.step_size**2 * slope(x) + self.noise * self.step_size * z, None

        noise = jax.random.normal(key, (self.steps, *start.shape), start.dtype)
        end, _ = jax.lax.scan(step, jax.lax.stop_gradient(start), noise, unroll=forms().unrolled_chain)
        return jax.lax.stop_gradient(end)


def contrast(real: Array, sampled: Array, penalty: float) -> Array:
    """The loss whose gradient is Eq. 4's, negated. The penalty on squared energies keeps them near zero."""
    return real - sampled + penalty * (real**2 + sampled**2)
