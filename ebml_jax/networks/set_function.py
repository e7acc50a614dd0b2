"""A number from a set of vectors, in any order, by DeepSets (Zaheer et al., 2017) or self-attention."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Bool, Float

from ebml_jax.networks.mlp import MLP
from ebml_jax.networks.pooling import masked_mean


class SetFunction(nn.Module):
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
