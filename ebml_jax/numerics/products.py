"""Matrix products in the one layout for which XLA's CPU back end has fast kernels.

Differentiating x·W gives xᵀ·Δ, which sums over the rows of both. XLA runs that up to four times slower than a
transposition followed by a plain product. JAX writes such products itself, so they are changed after tracing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from ebml_jax.numerics.backends import forms


def with_plain_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with the same results. Products inside its loops stay as they are."""
    if not forms().plain_products:
        return function

    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        steps = [_as_plain(step) if _sums_over_rows(step) else step for step in traced.eqns]
        program = core.jaxpr_as_fun(core.ClosedJaxpr(traced.jaxpr.replace(eqns=steps), traced.consts))
        return jax.tree.unflatten(jax.tree.structure(shapes), program(*jax.tree.leaves(arguments)))

    return rewritten


def _sums_over_rows(step: Any) -> bool:
    if step.primitive is not jax.lax.dot_general_p:
        return False
    summed, _ = step.params["dimension_numbers"]
    return all(
        axes and each.aval.ndim - 1 not in axes for axes, each in zip(summed, step.invars, strict=True)
    )


def _as_plain(step: Any) -> Any:
    """The step as a call of `_plain_product`."""
    call = jax.jit(functools.partial(_plain_product, **step.params))
    (traced,) = jax.make_jaxpr(call)(*(each.aval for each in step.invars)).eqns
    return step.replace(primitive=traced.primitive, params=traced.params)


def _plain_product(left: Array, right: Array, *, dimension_numbers: Any, **options: Any) -> Array:
    """`dot_general`, as (batch, kept, summed) times (batch, summed, kept). The narrower one is transposed."""

    def as_matrices(array: Array, summed: tuple[int, ...], batch: tuple[int, ...]) -> tuple[Array, list[int]]:
        kept = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
        batch_shape, summed_shape, kept_shape = (
            [array.shape[a] for a in axes] for axes in (batch, summed, kept)
        )
        moved = array.transpose(*batch, *summed, *kept)
        return moved.reshape(*batch_shape, math.prod(summed_shape), math.prod(kept_shape)), kept_shape

    def product(first: Array, second: Array) -> Array:
        # The barriers keep XLA from folding the transpositions back into the product.
        operands = jax.lax.optimization_barrier((first.mT, second))
        kinds = {name: options[name] for name in ("precision", "preferred_element_type")}
        return jax.lax.optimization_barrier(jnp.matmul(*operands, **kinds))

    (left, rows), (right, columns) = map(as_matrices, (left, right), *dimension_numbers)
    result = product(left, right) if left.shape[-1] < right.shape[-1] else product(right, left).mT
    return result.reshape(*result.shape[:-2], *rows, *columns)
