"""From the rows of a padded set to one vector."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def masked_mean(rows: Float[Array, "rows features"], mask: Bool[Array, " rows"]) -> Float[Array, " features"]:
    return jnp.where(mask[:, None], rows, 0).sum(0) / jnp.maximum(mask.sum(), 1)
