"""Random keys."""

import jax
from jaxtyping import Array, PRNGKeyArray

GENERATOR = "philox4x32"
"""On a CPU, JAX's default generator runs each draw as a loop of its own, which costs a third of a step."""


def new_key(seed: int | Array) -> PRNGKeyArray:
    return jax.random.key(seed, impl=GENERATOR)


def from_words(words: Array) -> PRNGKeyArray:
    """The inverse of `jax.random.key_data`, which is how a checkpoint holds a key."""
    return jax.random.wrap_key_data(words, impl=GENERATOR)
