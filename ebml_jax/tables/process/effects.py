"""The shared mean's effects. Each group of them has a Gaussian prior, and they are integrated out exactly."""

from typing import NamedTuple

import numpy as np

from ebml_jax.columns.layout import Layout
from ebml_jax.numerics.arrays import Array, namespace, whitening
from ebml_jax.tables.process.basis import Features, blocks
from ebml_jax.tables.process.prior import SharedMean

MOST_ADDED = 320
"""So many effects may join the lines and the broad bumps."""
UPDATES = 4
H = dict(line=0.3, bump=0.1, narrow=0.003, pair=0.003, hold=0.5, h2=1.0)


class Terms(NamedTuple):
    """Each effect multiplies a product of two features, which are counted through the broad and the narrow."""

    first: np.ndarray
    """A broad feature, and for a main effect the one."""
    second: np.ndarray
    groups: np.ndarray
    usual: np.ndarray
    """For each group, a guess at the variance of its effects."""

    @staticmethod
    def main(layout: Layout) -> "Terms":
        groups, inputs = blocks(layout)[0], max(layout.columns, default=-1) + 1
        usual = np.where(np.arange(groups.max() + 1) <= inputs, H["line"], H["bump"]) / max(inputs, 1)
        usual[0] = 1.0
        return Terms(0 * groups, np.arange(len(groups)), groups, usual)

    def extended(self, layout: Layout, scores: np.ndarray) -> "Terms":
        """With the narrow bumps and the products of two blocks that have the highest mean `scores`."""
        broad, narrow = blocks(layout)
        members = np.append(broad, narrow)
        indicators = np.eye(members.max() + 1)[members]
        sizes = np.outer(indicators[: len(broad)].sum(0), indicators.sum(0))
        excess = (indicators[: len(broad)].T @ scores @ indicators - sizes) / np.sqrt(sizes.clip(1))
        one, other = np.indices(sizes.shape)
        wanted = np.where(one == 0, other > broad.max(), (one < other) & (other <= broad.max()))
        first, second, groups, usual = ([part] for part in self)
        room = MOST_ADDED
        for place in np.flatnonzero(wanted)[np.argsort(-excess[wanted], stable=True)]:
            if sizes.flat[place] > room:
                continue
            room -= sizes.flat[place]
            pairs = np.nonzero(np.outer(broad == one.flat[place], members == other.flat[place]))
            groups.append(np.full(len(pairs[0]), groups[-1].max() + 1))
            first.append(pairs[0])
            second.append(pairs[1])
            usual.append(np.array([H["pair" if one.flat[place] else "narrow"]]))
        return Terms(*map(np.concatenate, (first, second, groups, usual)))

    def design(self, features: Features) -> Array:
        xp = namespace(features.broad)
        columns = features.every
        return xp.take(columns, self.first, -1) * xp.take(columns, self.second, -1)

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
            variances = (squares + H["hold"] * H.get("h2", 0.0) * terms.usual + 1e-12) / (
                determined
                + H["hold"] * np.sqrt(variances / terms.usual).clip(0, 1) * H.get("h3", 0.0)
                + H["hold"] * H.get("h2", 0.0)
                + 1e-6
            )
        return Effects(means, root * stds, variances)
