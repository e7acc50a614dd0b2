"""Permutation-invariant networks of padded sets, after Zaheer et al., 2017."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ebml_jax.networks.mlp import MLP, Dense


def masked_mean(rows: Float[Array, "rows features"], mask: Bool[Array, " rows"]) -> Float[Array, " features"]:
    return jnp.where(mask[:, None], rows, 0).sum(0) / jnp.maximum(mask.sum(), 1)


class SetEncoder(nn.Module):
    """ρ(mean of g(x, y)), for one or more subsets of the same rows; g runs once for all of them.

    g also multiplies features of x by y. Their means are the sufficient statistics of
    a linear regression, which a plain MLP learns only slowly.
    """

    point_hidden: Sequence[int]
    set_hidden: Sequence[int]
    outputs: int

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "rows inputs"],
        y: Float[Array, "rows targets"],
        subsets: Bool[Array, "*subsets rows"],
    ) -> Float[Array, "*subsets outputs"]:
        pairs = jnp.concatenate([x, y], axis=-1)
        features = MLP(self.point_hidden, name="point")(pairs)
        features *= 1 + Dense(features.shape[-1], name="product")(y)
        size = jnp.maximum(subsets.sum(-1, keepdims=True), 1)
        mean = (subsets / size).astype(features.dtype) @ features
        # A mean hides how many rows it stands on, and the uncertainty depends on that.
        summary = jnp.concatenate([mean, (size**-0.5).astype(mean.dtype)], axis=-1)
        return MLP(self.set_hidden, self.outputs, name="set")(summary)


class SetFunction(nn.Module):
    """A number from a set of vectors, by DeepSets or self-attention."""

    hidden: Sequence[int]
    attention: bool = False

    @nn.compact
    def __call__(
        self, members: Float[Array, "members features"], mask: Bool[Array, " members"]
    ) -> Float[Array, ""]:
        each = MLP(self.hidden[:1], name="member")(members)
        if self.attention:
            each += nn.MultiHeadDotProductAttention(num_heads=1)(each, mask=mask[None, None])
        return MLP(self.hidden[1:], 1, output_gain=0.1, name="set")(masked_mean(each, mask))[0]
