"""A network of a molecule's fingerprint and descriptors."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ebml_jax.networks.mlp import Dense, silu

DROPPED = 0.35


class MoleculeNetwork(nn.Module):
    """One wide layer. Each of its heads gives a unit embedding, and `outputs` more numbers."""

    width: int
    heads: int
    embedding: int
    outputs: int

    @nn.compact
    def __call__(
        self, bits: Float[Array, "rows bits"], dense: Float[Array, "rows features"]
    ) -> tuple[Float[Array, "heads rows embedding"], Float[Array, "heads rows outputs"]]:
        table = self.param("bits", nn.initializers.normal(0.05), (bits.shape[-1], self.width))
        x = jax.nn.standardize(bits @ table + Dense(self.width, gain=0.15, name="dense")(dense))
        size = self.embedding + self.outputs
        both = Dense(self.heads * size, name="output")(silu(x)).reshape(-1, self.heads, size).swapaxes(0, 1)
        embedding, others = jnp.split(both, [self.embedding], axis=-1)
        return embedding * jax.lax.rsqrt((embedding**2).sum(-1, keepdims=True) + 1e-6), 0.3 * others


def with_dropout(key: Array, bits: Array) -> Array:
    """Without it, the network would know each training molecule by its rarest bits."""
    # One random word serves four bits.
    words = jax.random.bits(key, (len(bits), bits.shape[-1] // 4), jnp.uint32)
    draws = jnp.hstack([words >> shift & 255 for shift in (0, 8, 16, 24)])
    return jnp.where(draws >= 256 * DROPPED, bits / (1 - DROPPED), 0)
