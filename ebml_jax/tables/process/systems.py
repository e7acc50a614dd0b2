"""The covariance C = K + diag(noise) of a task's labels, factorised so that it can be solved."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import Array, map_fields, namespace, whitening
from ebml_jax.tables.process.kernel import Rows, covariance


class ExactSystem(NamedTuple):
    rows: Rows
    mask: Array
    whitener: Array
    """W, with C⁻¹ = WᵀW."""

    def solve(self, values: Array) -> Array:
        """C⁻¹·values, for values (rows, columns) that are zero at padding."""
        return self.whitener.mT @ (self.whitener @ values)

    def gram(self, values: Array) -> Array:
        """valuesᵀ·C⁻¹·values, summed over the sets."""
        return _inner(self.whitener @ values)

    @property
    def precisions(self) -> Array:
        """The diagonal of C⁻¹."""
        return namespace(self.whitener).einsum("...ij,...ij->...j", self.whitener, self.whitener)

    @property
    def log_determinant(self) -> Array:
        return _log_determinant(self.whitener)

    def at(self, queries: Rows, solved: Array) -> tuple[Array, Array]:
        """The posterior mean of f for each column that was `solved`, and the variance that labels remove."""
        cross = covariance(queries, self.rows) * self.mask[..., None, :]
        return cross @ solved, _squared_norms(cross @ self.whitener.mT)


class AnchoredSystem(NamedTuple):
    """K ≈ FFᵀ + a diagonal, where F is what f at some anchor rows explains (Snelson and Ghahramani, 2006).

    Its cost is linear in the rows. It is exact if every row is an anchor.
    """

    rows: Rows
    """The anchors."""
    projection: Array
    """From the covariances with the anchors to F."""
    features: Array
    """F."""
    diagonal: Array
    """D: the noise, and what F leaves of the variance of f."""
    whitener: Array
    """Of I + FᵀD⁻¹F."""

    def solve(self, values: Array) -> Array:
        weighted = self.features.mT @ (values / self.diagonal[..., None])
        explained = self.features @ (self.whitener.mT @ (self.whitener @ weighted))
        return (values - explained) / self.diagonal[..., None]

    def gram(self, values: Array) -> Array:
        explained = self.whitener @ ((self.features / self.diagonal[..., None]).mT @ values)
        return _inner(values * self.diagonal[..., None] ** -0.5) - _inner(explained)

    @property
    def precisions(self) -> Array:
        return (1 - _squared_norms(self.features @ self.whitener.mT) / self.diagonal) / self.diagonal

    @property
    def log_determinant(self) -> Array:
        return _log_determinant(self.whitener) + namespace(self.diagonal).log(self.diagonal).sum(-1)

    def at(self, queries: Rows, solved: Array) -> tuple[Array, Array]:
        features = covariance(queries, self.rows) @ self.projection
        removed = _squared_norms(features) - _squared_norms(features @ self.whitener.mT)
        return features @ (self.features.mT @ solved), removed


System = ExactSystem | AnchoredSystem


@dataclasses.dataclass(frozen=True)
class Signal:
    """K of some sets of rows, ready to be joined with any noise.

    A set of more than twice `most` rows is seen through `most` anchors. A shorter one is cheaper without.
    """

    rows: Rows
    mask: Array
    x: Array
    most: int
    time: int | None = None

    def plus(self, noise: Array) -> System:
        xp = namespace(noise)
        if self.mask.shape[-1] <= 2 * self.most:
            return ExactSystem(
                self.rows, self.mask, whitening(_with_diagonal(self._matrix, noise, self.mask))
            )
        anchors, projection, features = self.low_rank
        unexplained = (self.rows.variance - _squared_norms(features)).clip(0)
        diagonal = xp.where(self.mask, noise + unexplained, 1)
        scaled = features * diagonal[..., None] ** -0.5
        whitener = whitening(scaled.mT @ scaled + xp.eye(self.most, dtype=scaled.dtype))
        return AnchoredSystem(anchors, projection, features, diagonal, whitener)

    @functools.cached_property
    def _matrix(self) -> Array:
        return _among(self.rows, self.mask)

    @functools.cached_property
    def low_rank(self) -> tuple[Rows, Array, Array]:
        """The anchors, the projection and the features of an `AnchoredSystem`."""
        xp = namespace(self.rows.linear, self.mask)
        chosen = (xp.arange(len(self.mask))[:, None], _anchors(self.x, self.mask, self.most, self.time))
        anchors, real = map_fields(lambda field: field[..., *chosen, :], self.rows), self.mask[chosen]
        jitter = xp.finfo(anchors.linear.dtype).eps ** 0.6 * anchors.variance
        projection = (whitening(_with_diagonal(_among(anchors, real), jitter, real)) * real[..., None, :]).mT
        return anchors, projection, covariance(self.rows, anchors) @ projection * self.mask[..., None]


def _among(rows: Rows, mask: Array) -> Array:
    # Padding has no variance, and so no covariance.
    rows = rows._replace(linear=rows.linear * mask[..., None], stds=rows.stds * mask[..., None])
    return covariance(rows, rows)


def _anchors(x: Array, mask: Array, count: int, time: int | None) -> Array:
    """Rows chosen by a hash of their inputs, so that their order does not matter. Repeats come last."""
    xp = namespace(x, mask)
    hashes = xp.sin(1e3 * (x.clip(-1e3, 1e3) * xp.sqrt(2.0 + xp.arange(x.shape[-1]))).sum(-1))
    if time is not None:  # A forecast leans on the latest rows.
        times = xp.where(mask, x[..., time], -np.inf)
        hashes -= 2 * (times > xp.sort(times)[..., -(count // 4), None])
    hashes = xp.where(mask, hashes, 20)
    order = xp.argsort(hashes)
    ranked = xp.take_along_axis(hashes, order, -1)
    repeats = xp.diff(ranked, prepend=ranked[..., :1] - 1) == 0
    return xp.take_along_axis(order, xp.argsort(ranked + 10 * repeats)[..., :count], -1)


def _with_diagonal(matrix: Array, diagonal: Array, mask: Array) -> Array:
    xp = namespace(matrix, diagonal)
    diagonal = xp.where(mask, diagonal, 1)
    if xp is not np:
        return matrix + diagonal[..., None] * xp.eye(mask.shape[-1], dtype=matrix.dtype)
    total = np.broadcast_to(matrix, (*diagonal.shape, diagonal.shape[-1])).copy()
    np.einsum("...ii->...i", total)[...] += diagonal
    return total


def _inner(values: Array) -> Array:
    flat = values.reshape(-1, values.shape[-1])
    return flat.T @ flat


def _squared_norms(vectors: Array) -> Array:
    return namespace(vectors).einsum("...i,...i", vectors, vectors)


def _log_determinant(whitener: Array) -> Array:
    xp = namespace(whitener)
    return -2 * xp.log(xp.diagonal(whitener, axis1=-2, axis2=-1)).sum(-1)
