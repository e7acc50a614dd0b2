"""Hierarchical soft clustering (Yao et al., 2019)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ebml_jax.networks.mlp import Dense


class ClusterTree(nn.Module):
    """Passes a vector up through `levels` of clusters, then to a single root.

    Each node is shared among the next level's clusters by its distance to their centres, and each
    cluster transforms what it receives in its own way.
    """

    levels: tuple[int, ...]

    @nn.compact
    def __call__(self, vector: Float[Array, " width"]) -> Float[Array, " width"]:
        nodes, width = vector[None], len(vector)
        for level, clusters in enumerate(self.levels):
            centres = self.param(f"centres_{level}", nn.initializers.normal(0.3), (clusters, width))
            shares = jax.nn.softmax(-0.5 * ((nodes[:, None] - centres) ** 2).sum(-1), axis=-1)
            messages = jnp.tanh(Dense(clusters * width)(nodes)).reshape(len(nodes), clusters, width)
            nodes = (shares[..., None] * messages).sum(0)
        return jnp.tanh(Dense(width)(nodes)).sum(0)
