"""Recurrent networks over the rows of a padded set."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from ebml_jax.networks.mlp import Dense
from ebml_jax.networks.sets import masked_mean

Rows = Float[Array, "rows features"]
Mask = Bool[Array, " rows"]


def run_cell(cell: nn.RNNCellBase, rows: Rows, mask: Mask, reverse: bool = False) -> Rows:
    """The cell's output at each row. A masked row leaves its memory as it was."""

    def step(cell: nn.RNNCellBase, memory: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        row, real = item
        moved, output = cell(memory, row)
        return optax.tree.where(real, moved, memory), output

    scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, reverse=reverse)
    return scan(cell, cell.initialize_carry(jax.random.key(0), rows.shape[1:]), (rows, mask))[1]


class LSTMEncoder(nn.Module):
    """Layers of bidirectional LSTMs, averaged over the rows and mapped to `outputs` numbers."""

    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, rows: Rows, mask: Mask) -> Float[Array, " outputs"]:
        for width in self.hidden:
            both_ways = [run_cell(nn.OptimizedLSTMCell(width), rows, mask, back) for back in (False, True)]
            rows = jnp.concatenate(both_ways, axis=-1)
        return Dense(self.outputs)(masked_mean(rows, mask))


class GRUAutoencoder(nn.Module):
    """Embeds the rows with one GRU, and recalls them from that embedding, last first, with another."""

    width: int

    @nn.compact
    def __call__(self, rows: Rows, mask: Mask) -> tuple[Float[Array, " width"], Rows]:
        embedding = masked_mean(run_cell(nn.GRUCell(self.width), rows, mask), mask)
        repeated = jnp.broadcast_to(embedding, (len(rows), self.width))
        recalled = run_cell(nn.GRUCell(self.width), repeated, mask, reverse=True)
        return embedding, Dense(rows.shape[-1])(recalled)
