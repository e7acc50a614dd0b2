"""What the kernel's parameters minimise: the expected negative log marginal likelihood, and a weak prior."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, map_fields
from ebml_jax.tables.process import basis, kernel
from ebml_jax.tables.process.basis import Features
from ebml_jax.tables.process.kernel import Kernel, covariance

H = dict(
    shape=0.15,
    shape_bump=0.1,
    shape_mean=0.15,
    mod=0.2,
    mod_bump=0.2,
    mod_mean=0.3,
    floor=0.1,
    std=1.5,
    slope=1.5,
    rate=1.0,
    slope0=0.1,
    amp0=0.15,
    rate0=0.7,
    rough0=0.3,
    p_shape=0.1,
    p_mod=0.3,
    shape1=0.5,
)


class Pieces(NamedTuple):
    """Small sets of rows, each from one task."""

    features: Features
    mean: Array
    scatter: Array
    """(pieces, rows, rows): the expected outer product of the labels' deviations from the shared mean."""
    blur: Array
    mask: Array
    weights: Array


class Hyperprior(NamedTuple):
    """A Gaussian for each of the kernel's parameters, and the units in which the optimiser moves it."""

    centre: Kernel
    std: Kernel
    unit: Kernel

    @staticmethod
    def of(layout: Layout, within: np.ndarray, spread: float) -> "Hyperprior":
        """
        Args:
            within: For each broad feature and the mean, the share of its variance that lies within tasks.
            spread: The std of the labels around the shared mean.
        """
        lines = basis.line_blocks(layout)
        groups, curves = max(lines.max(), 1), max(basis.curve_count(layout), 1)
        kinds = np.repeat([0, 1, 2, 3], [1, len(lines) - 1, len(within) - len(lines) - 1, 1])
        trust = np.sqrt(H["floor"] + (1 - H["floor"]) * within)
        trust[0] = 1
        shapes = (
            np.array([H["shape1"], H["shape"] / groups**0.5, H["shape_bump"] / curves**0.5, H["shape_mean"]])[
                kinds
            ]
            * trust
            * spread
            * 2
        )
        modulations = (
            np.array([1e-3, H["mod"] / groups**0.5, H["mod_bump"] / curves**0.5, H["mod_mean"]])[kinds]
            * trust
        )
        std = Kernel(
            shapes=np.tile(shapes[:, None], kernel.SHAPES),
            modulations=np.tile(modulations[:, None], 3),
            log_stds=np.full(3 + len(layout.levels), H["std"]),
            log_slopes=np.full(lines.max() + 2, H["slope"]),
            log_rates=np.full((2, lines.max() + 2), H["rate"]),
        )
        slopes = np.append(0.3, np.full(lines.max() + 1, H["slope0"] / groups**0.5))
        centre = Kernel(
            shapes=0 * std.shapes,
            modulations=0 * std.modulations,
            log_stds=np.log(spread * np.array([0.4, *[H["amp0"]] * (2 + len(layout.levels))])),
            log_slopes=np.log(spread * slopes),
            log_rates=np.log(np.array([[H["rate0"]], [H["rough0"]]]) / groups**0.5) + 0 * std.log_rates,
        )
        unit = Kernel(
            std.shapes,
            std.modulations,
            *(
                0 * part + u
                for part, u in zip(
                    std[2:], (H.get("u1", 0.7), H.get("u2", 1.0), H.get("u3", 1.0)), strict=True
                )
            ),
        )
        return Hyperprior(centre, std, unit._replace(shapes=unit.shapes * H.get("u0", 0.5)))


def flattened(parameters: Kernel) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parameters])


def unflattened(vector: Array, shapes: tuple[tuple[int, ...], ...]) -> Kernel:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return Kernel(*(vector[end - math.prod(s) : end].reshape(s) for end, s in zip(ends, shapes, strict=True)))


@functools.partial(jax.jit, static_argnames=("layout", "shapes"))
@jax.value_and_grad
def loss_and_gradient(vector: Array, pieces: Pieces, firmness: Array, layout: Layout, shapes: tuple) -> Array:
    """The pieces' negative log-likelihood under a Student-t process, but for a constant."""
    rows = unflattened(vector, shapes).rows(layout, pieces.features, pieces.mean)
    rows = map_fields(lambda field: field.reshape(*pieces.mask.shape, field.shape[-1]), rows)
    noise = jnp.where(pieces.mask, rows.noise[..., 0] + pieces.blur, 1)
    matrices = covariance(rows, rows) * (pieces.mask[:, :, None] & pieces.mask[:, None, :])
    matrices += noise[..., None] * jnp.eye(noise.shape[-1])
    return _student_loss(matrices, pieces, firmness)


def _student_loss(matrices: Array, pieces: Pieces, firmness: Array) -> Array:
    """Its derivative in the matrices has a closed form, so none is taken through their inversion."""
    frozen = jax.lax.stop_gradient(matrices)
    inverses, log_determinants = _inverted(frozen)
    spread = firmness + (inverses * pieces.scatter).sum((1, 2))
    power = firmness + pieces.mask.sum(-1) + 2
    losses = log_determinants + power * jnp.log(spread / firmness)
    slopes = inverses - (power / spread)[:, None, None] * (inverses @ pieces.scatter @ inverses)
    return pieces.weights @ (losses + (slopes * (matrices - frozen)).sum((1, 2))) / 2


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """Inverses and log determinants by the sweep operator, since batched LAPACK calls can deadlock."""
    places = jnp.arange(matrices.shape[-1])[:, None]

    def sweep(swept: Array, place: Array) -> tuple[Array, Array]:
        pivot, here = swept[place, place], places == place
        row = jnp.where(here, -1, swept[place])
        return jnp.where(here[:, None] | here[None], 0, swept) - row[:, None] * (row / pivot)[None], pivot

    # The batch goes last, where the processor's vector units can run along it.
    swept, pivots = jax.lax.scan(sweep, jnp.moveaxis(matrices, 0, -1), places[:, 0])
    return -jnp.moveaxis(swept, -1, 0), jnp.log(pivots).sum(0)
