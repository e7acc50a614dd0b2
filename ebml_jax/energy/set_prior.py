"""The prior energy of a classifier, whose φ is a set of class prototypes (EBML, section 5.1)."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.energy.prior import Prior
from ebml_jax.learners.prototypes import Prototypes, present, unit
from ebml_jax.networks.mlp import apply, initialize
from ebml_jax.networks.sets import SetFunction, masked_mean
from ebml_jax.settings import Count, NonNegative, derived
from ebml_jax.task import Key, PyTree, Scalar

SHRINKAGE = 0.1
"""Added to each standardised variance, because a domain may have fewer images than features."""
NUISANCE_KNEE = 5.0
"""An axis of variance v within classes has the weight v / (v + this), where v is 1 on average over axes."""


class Sample(NamedTuple):
    """The features of training images, one task after another."""

    features: Float[np.ndarray, "tasks points features"]
    labels: Float[np.ndarray, "tasks points classes"]
    """One-hot, and all zero for padding."""
    domains: np.ndarray
    classes: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class SetPrior(Prior):
    """A permutation-invariant energy (config section `energy.prior`, for learners with prototypes).

    The base has a Gaussian for each training domain, fitted in closed form. u is the prototypes whitened by
    the likeliest one, at unit length. A familiar task's u point in unrelated directions. An unfamiliar task's
    share an offset from every domain, however close each is by itself. So the base energy is the NLL of their
    mean.

    Its second term is low when the prototypes differ in other ways than images of one class do. That is the
    part which guides adaptation: the first only says whether a task needs it.

    Attributes:
        pooling: f is "deep_sets" or "attention".
        rank: Each Gaussian is diagonal apart from so many directions. Twice as many hold variation within
            classes.
        nuisance_weight: The weight of the second term.
    """

    pooling: Literal["deep_sets", "attention"] = "deep_sets"
    rank: Count = 64
    nuisance_weight: NonNegative = 100.0
    domains: int = derived(1)

    @property
    def set_function(self) -> SetFunction:
        return SetFunction(self.hidden, self.pooling == "attention")

    def init(self, key: Key, latent: Prototypes) -> PyTree:
        size = latent.shape[-1]
        rank = min(self.rank, size - 1)
        statistics = {
            "mean": jnp.zeros((self.domains, size)),
            "scale": jnp.ones((self.domains, size)),
            "axes": jnp.zeros((self.domains, rank, size)),
            "log_volume": jnp.zeros(self.domains),
            "nuisance": jnp.zeros((min(2 * rank, size), size)),
        }
        network = initialize(self.set_function, key, latent, present(latent))
        return {"network": network, "statistics": statistics}

    def refit(self, params: PyTree, draw_features: Callable[[int], Sample]) -> PyTree:
        """With the statistics of a new sample. No gradient reaches them."""
        sample = draw_features(self.domains)
        old, real = params["statistics"], sample.labels.any(-1)
        # A domain that the sample happens to miss takes the statistics of all.
        members = [(sample.domains == domain)[:, None] & real for domain in range(self.domains)]
        rank = old["axes"].shape[1]
        gaussians = [_gaussian(sample.features[own if own.any() else real], rank) for own in members]
        means = sample.labels.mT @ sample.features / np.maximum(sample.labels.sum(1), 1)[..., None]
        residuals = sample.features - sample.labels @ means
        scatters = [(rows := residuals[own]).T @ rows for own in members]
        within = np.mean([scatter / max(np.trace(scatter), 1e-12) for scatter in scatters], axis=0)
        largest = slice(-len(old["nuisance"]), None)
        variances, axes = (part[..., largest] for part in np.linalg.eigh(within * len(within)))
        nuisance = (axes * np.sqrt(variances.clip(0) / (variances + NUISANCE_KNEE))).T
        statistics = jax.tree.map(lambda *each: np.stack(each), *gaussians) | {"nuisance": nuisance}
        return params | {"statistics": jax.tree.map(np.float32, statistics)}

    def whiten(self, params: PyTree, latent: Prototypes) -> tuple[Prototypes, Array]:
        """The prototypes whitened by their likeliest domain, and that domain, one-hot."""
        statistics = jax.lax.stop_gradient(params["statistics"])
        standard = (latent - statistics["mean"][:, None]) / statistics["scale"][:, None]
        white = standard - standard @ statistics["axes"].mT @ statistics["axes"]
        nll = masked_mean(0.5 * (white**2).sum(-1).T, present(latent)) + statistics["log_volume"]
        return white[nll.argmin()] * present(latent)[:, None], jax.nn.one_hot(nll.argmin(), self.domains)

    def context(self, params: PyTree, latent: Prototypes) -> Array:
        """The domain. The prototypes would give away the very images that the data energy judges."""
        return self.whiten(params, latent)[1]

    def coordinates(self, params: PyTree, latent: Prototypes) -> Prototypes:
        return unit(self.whiten(params, latent)[0]) * latent.shape[-1] ** 0.5

    def __call__(self, params: PyTree, latent: Prototypes) -> Scalar:
        # Pulling an unfamiliar task into a familiar domain would only blur its classes.
        u, mask = self.coordinates(params, jax.lax.stop_gradient(latent)), present(latent)
        base = 0.5 * mask.sum() * (masked_mean(u, mask) ** 2).sum()
        return base + self.learned(params, u) + self.nuisance_weight * self.nuisance(params, latent)

    def diagnostics(self, params: PyTree, latent: Prototypes) -> dict[str, Scalar]:
        distances = jnp.linalg.norm(unit(latent)[:, None] - unit(latent), axis=-1)
        spread, nuisance = distances.sum() / (distances.size - len(distances)), self.nuisance(params, latent)
        return {"prior's nuisance term": nuisance, "distance between unit prototypes": spread}

    def nuisance(self, params: PyTree, latent: Prototypes) -> Scalar:
        """The share of the differences between prototypes that lies along variation within classes."""
        mask, axes = present(latent), jax.lax.stop_gradient(params["statistics"]["nuisance"])
        return masked_mean((unit(latent - masked_mean(latent, mask)) @ axes.T) ** 2, mask).sum()

    def learned(self, params: PyTree, u: Prototypes) -> Scalar:
        if self.form == "gaussian":
            return jnp.zeros(())
        return apply(self.set_function, params["network"], u, present(u))


@dataclasses.dataclass(frozen=True)
class FreeSetPrior(SetPrior):
    """The paper's form: f of the prototypes as they are."""

    form: Literal["free"] = "free"

    def coordinates(self, params: PyTree, latent: Prototypes) -> Prototypes:
        return latent

    def __call__(self, params: PyTree, latent: Prototypes) -> Scalar:
        return self.learned(params, latent)

    def base_in_chains(self, u: Prototypes) -> Scalar:
        return jnp.zeros(())


def _gaussian(features: np.ndarray, rank: int) -> dict[str, np.ndarray]:
    """Probabilistic PCA of the standardised features, as a whitening map z − z·axesᵀ·axes."""
    variance = features.var(0, dtype=float)
    scale = np.sqrt(variance + 0.05 * variance.mean() + 1e-12)
    standard = ((features - features.mean(0)) / scale).astype(np.float32)
    variances, axes = np.linalg.eigh((standard.T @ standard).astype(float) / len(standard))
    floor, top = variances[:-rank].mean() + SHRINKAGE, variances[-rank:] + SHRINKAGE
    return {
        "mean": features.mean(0, dtype=float),
        "scale": scale * np.sqrt(floor),
        "axes": (axes[:, -rank:] * np.sqrt((1 - np.sqrt(floor / top)).clip(0))).T,
        "log_volume": np.log(scale * np.sqrt(floor)).sum() + 0.5 * np.log(top / floor).sum(),
    }
