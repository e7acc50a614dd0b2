"""Expectation propagation (Minka, 2001) for a Gaussian process whose labels give only intervals."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ebml_jax.distributions.latent import truncated
from ebml_jax.learners.gaussian_process import Moments, Posterior, Values

SWEEPS = 3
MOST_BLUR = 100.0
"""In variances of the prediction. A label that says less than this would lose its digits in float32."""


def stand_in(mean: Values, variance: Values, lower: Values, upper: Values) -> Moments:
    """The value and the blur that turn a prediction into its moments inside the interval."""
    _, inside_mean, inside_variance = truncated(mean, jnp.sqrt(variance), lower, upper)
    share = jnp.minimum(inside_variance / variance, MOST_BLUR / (1 + MOST_BLUR))
    return mean + (inside_mean - mean) / (1 - share), variance * share / (1 - share)


def propagate(
    kernel: Float[Array, "points points"],
    noise: Values,
    lower: Values,
    upper: Values,
    mask: Bool[Array, " points"],
) -> Moments:
    """For each label a value and a variance, its blur, that act on the others as its interval does.

    All labels are updated at once. No gradient passes: at the fixed point, the marginal likelihood has the
    gradient of a regression on those values.
    """
    kernel, noise, lower, upper = jax.lax.stop_gradient((kernel, noise, lower, upper))

    def sweep(_: int, sites: Moments) -> Moments:
        values, blur = sites
        residual, variance = Posterior.given(kernel, noise + blur, values, mask).left_out()
        return stand_in(values - residual, jnp.maximum(variance - blur, noise), lower, upper)

    first = stand_in(jnp.zeros_like(noise), kernel.diagonal() + noise, lower, upper)
    return jax.lax.fori_loop(0, SWEEPS, sweep, first)
