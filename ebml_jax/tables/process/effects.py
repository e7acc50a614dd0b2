"""The shared mean's effects. Each group of them has a Gaussian prior, and they are integrated out exactly."""

from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, joined, whitening
from ebml_jax.tables.process.basis import Features, blocks
from ebml_jax.tables.process.prior import SharedMean

MOST_ADDED = 320
"""So many effects may join the lines and the broad bumps."""
UPDATES = 4
"""Of the groups' variances, for each posterior."""
LINE_VARIANCE, BUMP_VARIANCE = 0.3, 0.1
"""Guesses for all inputs together. Each guess counts for half an effect when a variance is fitted."""
NARROW_VARIANCE, PRODUCT_VARIANCE = 3e-3, 1e-3
"""Guesses for one effect."""


class Terms(NamedTuple):
    """Each effect multiplies a product of two features, numbered as in `Features.every`."""

    first: np.ndarray
    """A broad feature, and for a main effect the one."""
    second: np.ndarray
    groups: np.ndarray
    usual: np.ndarray
    """For each group, a guess at the variance of its effects."""

    @staticmethod
    def main(layout: Layout) -> "Terms":
        groups, inputs = blocks(layout)[0], max(layout.columns, default=-1) + 1
        usual = np.where(np.arange(groups.max() + 1) <= inputs, LINE_VARIANCE, BUMP_VARIANCE) / max(inputs, 1)
        usual[0] = 1.0
        return Terms(0 * groups, np.arange(len(groups)), groups, usual)

    def extended(self, layout: Layout, scores: np.ndarray) -> "Terms":
        """With the narrow bumps, and the products of two blocks, whose `scores` most exceed chance."""
        broad, narrow = blocks(layout)
        every = np.append(broad, narrow)
        to_blocks = np.eye(every.max() + 1)[every]
        sizes = np.outer(to_blocks[: len(broad)].sum(0), to_blocks.sum(0)).astype(int)
        # By chance, each score has a mean of one.
        excess = (to_blocks[: len(broad)].T @ scores @ to_blocks - sizes) / np.sqrt(sizes.clip(1))
        one, other = np.indices(sizes.shape)
        offered = np.where(one == 0, other > broad.max(), (one < other) & (other <= broad.max()))
        terms, room = self, MOST_ADDED
        for left, right in np.argwhere(offered)[np.argsort(-excess[offered], stable=True)]:
            if sizes[left, right] <= room:
                room -= sizes[left, right]
                first, second = np.nonzero(np.outer(broad == left, every == right))
                usual = np.array([PRODUCT_VARIANCE if left else NARROW_VARIANCE])
                terms = joined([terms, Terms(first, second, np.full(len(first), len(terms.usual)), usual)])
        return terms

    def design(self, features: Features) -> Array:
        columns = features.every
        return columns.take(self.first, -1) * columns.take(self.second, -1)

    def into(self, shared: SharedMean, effects: np.ndarray) -> SharedMean:
        broad = len(shared.products)
        table = np.zeros((broad, broad + len(shared.details)))
        table[self.first, self.second] = effects
        return shared._replace(products=table[:, :broad], details=table[0, broad:, None])


class Effects(NamedTuple):
    """The posterior of the effects, and the prior variance of each group."""

    means: np.ndarray
    root: np.ndarray
    """R, where the covariance is RᵀR."""
    variances: np.ndarray

    @staticmethod
    def given(terms: Terms, gram: np.ndarray, variances: np.ndarray) -> "Effects":
        """`gram` is [Φ y]ᵀ·C⁻¹·[Φ y]. The variances climb the marginal likelihood by MacKay's updates."""
        variances = np.append(variances, terms.usual[len(variances) :])
        for _ in range(UPDATES):
            stds = np.sqrt(variances[terms.groups])
            root = whitening(gram[:-1, :-1] * np.outer(stds, stds) + np.eye(len(stds)))
            means = stds * (root.T @ (root @ (stds * gram[:-1, -1])))
            determined = np.bincount(terms.groups, 1 - (root**2).sum(0)).clip(0)
            squares = np.bincount(terms.groups, means**2)
            variances = (squares + terms.usual / 2) / (determined + 1 / 2)
        return Effects(means, root * stds, variances)
