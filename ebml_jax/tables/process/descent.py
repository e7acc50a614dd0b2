"""Trains the correction's network by Adam (Kingma and Ba, 2015), in one compiled loop."""

import jax
import jax.numpy as jnp
import numpy as np

from ebml_jax.numerics.arrays import Array, map_fields
from ebml_jax.tables.process.network import Network

BATCH = 256
STEPS_PER_CALL = 100
EPOCHS = 8
RATE = 4e-3
"""The first learning rate, which falls to zero in a straight line."""
DECAY = 0.2


def trained(
    network: Network,
    inputs: np.ndarray,
    gains: np.ndarray,
    errors: np.ndarray,
    generator: np.random.Generator,
) -> Network:
    """Minimises the mean of (errors − gains · network(inputs))²."""
    unit = np.sqrt(np.mean(errors**2)) + 1e-30
    columns = np.column_stack([inputs, gains / unit, errors / unit]).astype(np.float32)
    calls = max(EPOCHS * len(columns) // (BATCH * STEPS_PER_CALL), 1)
    rates = np.linspace(RATE, 0, calls * STEPS_PER_CALL, dtype=np.float32).reshape(calls, -1)
    network = map_fields(np.float32, network)
    # The squares begin high, so the first steps are short and need no correction of their bias.
    state = (
        network,
        map_fields(np.zeros_like, network),
        map_fields(lambda a: np.full_like(a, 1e-3), network),
    )
    for some in rates:
        state = _steps(state, columns[generator.integers(len(columns), size=(STEPS_PER_CALL, BATCH))], some)
    return map_fields(lambda array: np.asarray(array, float), state[0])


def _loss(network: Network, batch: Array) -> Array:
    return jnp.mean((batch[:, -1] - batch[:, -2] * network.of(batch[:, :-2])[:, 0]) ** 2)


@jax.jit
def _steps(state: tuple, batches: Array, rates: Array) -> tuple:
    def step(state: tuple, given: tuple) -> tuple:
        (network, means, squares), (batch, rate) = state, given
        gradient = jax.grad(_loss)(network, batch)
        means = map_fields(lambda old, new: 0.9 * old + 0.1 * new, means, gradient)
        squares = map_fields(lambda old, new: 0.99 * old + 0.01 * new**2, squares, gradient)
        moves = map_fields(lambda mean, square: mean / (jnp.sqrt(square) + 1e-8), means, squares)
        network = map_fields(lambda weight, move: weight - rate * (move + DECAY * weight), network, moves)
        return (network, means, squares), None

    return jax.lax.scan(step, state, (batches, rates))[0]
