"""The task energy's network, and its training by contrast of corrupted support sets with real ones.

For each column c the network gives f_c(s), from the set's statistics s. The loss is the cross-entropy of
"real, or which column was corrupted", with a logit of 0 for real. At its minimum the energy

    E(s) = log Σ_c exp f_c(s)

is the log ratio of the densities of corrupted and of real sets, up to a constant. That is the most powerful
test between the two (Neyman and Pearson), and its largest term names the column.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from ebml_jax.networks.mlp import MLP, apply, initialize
from ebml_jax.task import Key, PyTree, Scalar

HIDDEN = (96, 96)
BATCH = 128
RATE = 4e-3
WEIGHT_DECAY = 0.1
MOST_NOISE = 0.6
NOISY_TASKS = 50
"""The noise on each statistic is this over the number of training tasks."""
BLEND = 0.25
"""The share of the difference between two real sets that is added too. It keeps the statistics' relations."""


class Examples(NamedTuple):
    inputs: Float[Array, "sets inputs"]
    faulty: Float[Array, "sets columns"]
    """1 for each column that was corrupted."""


def column_energies(params: PyTree, inputs: Array) -> Float[Array, "*sets columns"]:
    return apply(MLP(HIDDEN, len(params["output"]["bias"])), params, inputs)


def loss(params: PyTree, examples: Examples) -> Scalar:
    """Either column of a pair is a right answer."""
    logits = jnp.pad(column_energies(params, examples.inputs), ((0, 0), (1, 0)))
    right = jnp.column_stack([~examples.faulty.any(-1), examples.faulty > 0])
    return (jax.nn.logsumexp(logits, -1) - jax.nn.logsumexp(logits, -1, where=right)).mean()


def draw_noise(key: Key, real: Float[Array, "2 count statistics"], tasks: int) -> Array:
    """It keeps the network from recalling the tasks that it has seen."""
    own = min(NOISY_TASKS / tasks, MOST_NOISE) * jax.random.normal(key, real.shape[1:])
    return own + BLEND * (real[0] - real[1])


def train(key: Key, examples: Examples, batches: Int[Array, "steps batch"], noise: Array) -> PyTree:
    """`noise` is a bank of rows for the inputs, which costs far less than a draw for each step."""
    rates = optax.cosine_decay_schedule(RATE, len(batches))
    optimizer = optax.flatten(optax.adamw(rates, b2=0.99, weight_decay=WEIGHT_DECAY))
    params = initialize(MLP(HIDDEN, examples.faulty.shape[-1], output_gain=0.1), key, examples.inputs[0])

    def step(carry: PyTree, numbered: tuple[Array, Array]) -> tuple[PyTree, None]:
        (params, state), (number, rows) = carry, numbered
        inputs = examples.inputs[rows] + noise[(rows + number) % len(noise)]
        updates, state = optimizer.update(
            jax.grad(loss)(params, Examples(inputs, examples.faulty[rows])), state, params
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), (jnp.arange(len(batches)), batches))[0][0]
