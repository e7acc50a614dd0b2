"""Small linear systems, solved without LAPACK.

On a CPU, JAX's batched LAPACK calls can deadlock when several devices make them at once.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Matrix = Float[Array, "size size"]
Vector = Float[Array, " size"]


def solve_definite(matrix: Matrix, vector: Vector) -> Vector:
    """For a matrix that needs no pivoting, such as a positive definite one with scaled rows."""
    frozen = jax.lax.stop_gradient(matrix)

    def product(x: Vector) -> Vector:
        return (matrix * x).sum(-1)

    def solver(system: Matrix) -> Callable[[Callable, Vector], Vector]:
        return lambda _, right: _gauss_jordan(system, right)[0]

    return jax.lax.custom_linear_solve(product, vector, solver(frozen), solver(frozen.T))


def log_determinant(matrix: Matrix) -> Array:
    """Of a positive definite matrix."""
    return jnp.log(_gauss_jordan(matrix, jnp.zeros(len(matrix)))[1]).sum()


def _gauss_jordan(matrix: Matrix, vector: Vector) -> tuple[Vector, Vector]:
    """The solution, and the pivots."""

    def eliminate(rows: Array, index: Array) -> tuple[Array, Array]:
        pivot_row = rows[index] / rows[index, index]
        cleared = rows - rows[:, index, None] * pivot_row
        return jnp.where(jnp.arange(len(rows))[:, None] == index, pivot_row, cleared), rows[index, index]

    rows, pivots = jax.lax.scan(eliminate, jnp.column_stack([matrix, vector]), jnp.arange(len(matrix)))
    return rows[:, -1], pivots
