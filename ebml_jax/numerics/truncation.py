"""A Gaussian variable that is known only to lie in an interval."""

import math

from ebml_jax.numerics.arrays import Array, namespace, special

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
OPEN_END = 1e4
"""It stands for an infinite end of an interval, and keeps gradients finite."""
NARROW = 0.05
"""An interval of fewer standard deviations counts as a point: single precision cannot part its ends."""
MOST_BLUR = 100.0
"""In variances of the prediction. A label that says less than this would lose its digits in float32."""


def truncated(mean: Array, std: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """For z ~ N(mean, std²): log P(lower < z < upper), and the mean and the variance of z given that."""
    xp, log_ndtr = namespace(mean, std, lower, upper), special(mean, std, lower, upper).log_ndtr
    narrow, middle = upper - lower < NARROW * std, (lower + upper) / 2
    # Mirrored into the lower tail, where Φ is accurate.
    side = xp.where(middle > mean, -1.0, 1.0)
    a, b = side * (lower - mean) / std, side * (upper - mean) / std
    b = xp.where(narrow, 1, xp.maximum(a, b)).clip(max=10)
    a = xp.where(narrow, 0, xp.maximum(xp.minimum(a, side * (upper - mean) / std), b - 20))
    log_mass = log_ndtr(b) + xp.log(-xp.expm1(xp.minimum(log_ndtr(a) - log_ndtr(b), -1e-6)))
    at_a, at_b = (xp.exp(-0.5 * end**2 - HALF_LOG_TWO_PI - log_mass) for end in (a, b))
    shift = at_a - at_b
    share = (1 + a * at_a - b * at_b - shift**2).clip(0, 1)
    # The density at a point, times the width of its interval if it has one.
    at_point = -0.5 * ((middle - mean) / std) ** 2 - xp.log(std) - HALF_LOG_TWO_PI
    at_point += xp.log(xp.where(upper > lower, upper - lower, 1))
    return (
        xp.where(narrow, at_point, log_mass),
        xp.where(narrow, middle, (mean + side * std * shift).clip(lower, upper)),
        xp.where(narrow, 0, share * std**2),
    )


def stand_in(mean: Array, variance: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The value and its variance, the blur, that turn a prediction into its moments inside the interval."""
    xp = namespace(mean, variance, lower, upper)
    _, inside_mean, inside_variance = truncated(mean, xp.sqrt(variance), lower, upper)
    share = xp.minimum(inside_variance / variance, MOST_BLUR / (1 + MOST_BLUR))
    return mean + (inside_mean - mean) / (1 - share), variance * share / (1 - share)
