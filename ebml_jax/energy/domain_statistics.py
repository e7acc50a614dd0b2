"""What a set prior fits in closed form to the features of training images."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

SHRINKAGE = 0.1
"""Added to each standardised variance, because a domain may have fewer images than features."""
NUISANCE_KNEE = 5.0
"""An axis of variance v within classes has the weight v / (v + this), where v is 1 on average over axes."""
FOLDS = 5
MOST_HELD_OUT = 200
"""Prototypes of one fold, which give a few times ten thousand pairs."""

Statistics = dict[str, np.ndarray]


class Sample(NamedTuple):
    """The features of training images, one task after another."""

    features: Float[np.ndarray, "tasks points features"]
    labels: Float[np.ndarray, "tasks points classes"]
    """One-hot, and all zero for padding."""
    domains: np.ndarray
    classes: np.ndarray | None
    in_support: Bool[np.ndarray, "tasks points"] | None = None

    def class_ids(self) -> np.ndarray:
        """(tasks, classes). Where the data do not say, no two tasks share a class."""
        tasks, _, ways = self.labels.shape
        return np.arange(tasks * ways).reshape(tasks, ways) if self.classes is None else self.classes

    def point_classes(self) -> np.ndarray:
        return np.take_along_axis(self.class_ids(), self.labels.argmax(-1), axis=1)

    def class_means(self, of_support: bool = False) -> Float[np.ndarray, "tasks classes features"]:
        labels = (
            self.labels * self.in_support[..., None]
            if of_support and self.in_support is not None
            else self.labels
        )
        return labels.mT @ self.features / np.maximum(labels.sum(1), 1)[..., None]

    def of_domain(self, domain: int) -> "Sample":
        """A domain that the sample happens to miss takes the images of all."""
        own = self.domains == domain
        return Sample(*(None if part is None else part[own] for part in self)) if own.any() else self  # type: ignore[arg-type]


def gaussian(features: np.ndarray, rank: int) -> Statistics:
    """Probabilistic PCA of the standardised features, as a whitening map z − z·axesᵀ·axes."""
    from sklearn.utils.extmath import randomized_svd

    # A sample draws a small domain's images many times over.
    _, first, counts = np.unique(
        features @ np.cos(np.arange(features.shape[1])), return_index=True, return_counts=True
    )
    rows, shares = features[first], counts / counts.sum()
    mean = shares @ rows
    variance = shares @ (rows - mean) ** 2
    scale = np.sqrt(variance + 0.05 * variance.mean() + 1e-12)
    standard = ((rows - mean) / scale * np.sqrt(shares)[:, None]).astype(np.float32)
    standard = np.pad(standard, ((0, max(rank - len(rows), 0)), (0, 0)))
    _, singular, axes = randomized_svd(standard, rank, n_iter=4, random_state=0)
    floor = max((standard**2).sum() - (singular**2).sum(), 0) / (len(mean) - rank) + SHRINKAGE
    top = singular**2 + SHRINKAGE
    return {
        "mean": mean,
        "scale": scale * np.sqrt(floor),
        "axes": axes * np.sqrt((1 - np.sqrt(floor / top)).clip(0))[:, None],
        "log_volume": np.log(scale * np.sqrt(floor)).sum() + 0.5 * np.log(top / floor).sum(),
    }


def of_unseen_classes(sample: Sample, rank: int) -> Float[np.ndarray, "2 2"]:
    """The mean and the spread, in one domain, of two prototypes' cosine and of one's log squared length.

    Each is whitened by a Gaussian that was fitted without its class, as a new task's would be.
    """
    real, prototypes = sample.labels.any(-1), sample.class_means(of_support=True)
    features, classes, shown = sample.features[real], sample.point_classes()[real], prototypes.any(-1)
    prototypes, ids = prototypes[shown], sample.class_ids()[shown]
    names, cosines, lengths = np.unique(ids), [], []
    for fold in range(FOLDS):
        held = np.roll(names, -(fold * len(names) // FOLDS))[: max(len(names) // FOLDS, 2)]
        others = ~np.isin(classes, held)
        fitted = gaussian(features[others] if others.any() else features, rank)
        chosen = np.flatnonzero(np.isin(ids, held))[:MOST_HELD_OUT]
        standard = (prototypes[chosen] - fitted["mean"]) / fitted["scale"]
        white = standard - standard @ fitted["axes"].T @ fitted["axes"]
        squares = (white**2).sum(-1) + 1e-12
        cosines.append(
            (white @ white.T / np.sqrt(squares[:, None] * squares))[ids[chosen, None] != ids[chosen]]
        )
        lengths.append(np.log(squares))
    both = np.concatenate(cosines), np.concatenate(lengths)
    return np.array([[each.mean() for each in both], [each.std() + 1e-3 for each in both]])


def nuisance_axes(domains: list[Sample], count: int) -> Float[np.ndarray, "count features"]:
    """The main directions of variation within classes, each times the root of its weight."""

    def scatter(sample: Sample) -> np.ndarray:
        rows = (sample.features - sample.labels @ sample.class_means())[sample.labels.any(-1)]
        return (products := rows.T @ rows) / max(np.trace(products), 1e-12)

    within = np.mean(list(map(scatter, domains)), axis=0)
    variances, axes = (part[..., -count:] for part in np.linalg.eigh(within * len(within)))
    return (axes * np.sqrt(variances.clip(0) / (variances + NUISANCE_KNEE))).T
