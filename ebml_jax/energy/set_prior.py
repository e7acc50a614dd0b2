"""The prior energy of a classifier, whose φ is a set of class prototypes (EBML, section 5.1)."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.energy.domain_statistics import Sample, gaussian, nuisance_axes, of_unseen_classes
from ebml_jax.energy.prior import Prior
from ebml_jax.learners.prototypes import Prototypes, present, unit
from ebml_jax.networks.mlp import apply, initialize
from ebml_jax.networks.sets import SetFunction, masked_mean
from ebml_jax.settings import Count, NonNegative, derived
from ebml_jax.task import Key, PyTree, Scalar

NATS_PER_DEVIATION = 50.0
"""The cross-fitted base is in standard deviations. The data energy of a task varies by tens of nats."""


@dataclasses.dataclass(frozen=True)
class SetPrior(Prior):
    """A permutation-invariant energy (config section `energy.prior`, for learners with prototypes).

    The base has a Gaussian for each training domain, fitted in closed form. u is the prototypes whitened by
    the likeliest one, at unit length. A familiar task's u point in unrelated directions. An unfamiliar task's
    share an offset from every domain, however close each is by itself. So the base energy rises with
    their mean cosine.

    Its second term is low when the prototypes differ in other ways than images of one class do. That is the
    part which guides adaptation: the first only says whether a task needs it.

    Attributes:
        pooling: f is "deep_sets" or "attention".
        rank: Each Gaussian is diagonal apart from so many directions. Twice as many hold variation within
            classes.
        nuisance_weight: The weight of the second term.
        cross_fitted: Measure the base against what classes that a domain's Gaussian has not seen would give.
            False takes the NLL of the mean of u, which flags new classes of a domain that had few.
        free_reads_latent: In the free form the data energy reads the prototypes. False gives it their domain.
    """

    pooling: Literal["deep_sets", "attention"] = "deep_sets"
    rank: Count = 64
    nuisance_weight: NonNegative = 100.0
    cross_fitted: bool = True
    free_reads_latent: bool = True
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
        statistics |= {"unseen": jnp.ones((self.domains, 2, 2))} if self.cross_fitted else {}
        network = initialize(self.set_function, key, latent, present(latent))
        return {"network": network, "statistics": statistics}

    def refit(self, params: PyTree, draw_features: Callable[[int], Sample]) -> PyTree:
        """With the statistics of a new sample. No gradient reaches them."""
        old, sample = params["statistics"], draw_features(self.domains)
        rank, domains = old["axes"].shape[1], list(map(sample.of_domain, range(self.domains)))
        fits = [gaussian(own.features[own.labels.any(-1)], rank) for own in domains]
        statistics = jax.tree.map(lambda *each: np.stack(each), *fits)
        statistics["nuisance"] = nuisance_axes(domains, len(old["nuisance"]))
        if self.cross_fitted:
            statistics["unseen"] = np.stack([of_unseen_classes(own, rank) for own in domains])
        return params | {"statistics": jax.tree.map(np.float32, statistics)}

    def whiten_by_each(self, params: PyTree, latent: Prototypes) -> Float[Array, "domains classes features"]:
        statistics = jax.lax.stop_gradient(params["statistics"])
        standard = (latent - statistics["mean"][:, None]) / statistics["scale"][:, None]
        return standard - standard @ statistics["axes"].mT @ statistics["axes"]

    def surprise(self, params: PyTree, latent: Prototypes) -> Scalar:
        """How alike the prototypes are, or how far out, in standard errors of the domain that fits best."""
        mask, white = present(latent), self.whiten_by_each(params, latent)
        count, total = mask.sum(), (unit(white) * mask[:, None]).sum(1)
        pairs = jnp.maximum(count * (count - 1) / 2, 1)
        cosine = ((total**2).sum(-1) - count) / (2 * pairs)
        length = masked_mean(jnp.log((white**2).sum(-1) + 1e-12).T, mask)
        usual, spread = jax.lax.stop_gradient(params["statistics"]["unseen"]).swapaxes(0, 1)
        deviations = (jnp.stack([cosine, length], -1) - usual) / spread * jnp.sqrt(jnp.array([pairs, count]))
        return jax.nn.logsumexp(deviations, axis=-1).min()

    def whiten(self, params: PyTree, latent: Prototypes) -> tuple[Prototypes, Array]:
        """The prototypes whitened by their likeliest domain, and that domain, one-hot."""
        white, log_volume = self.whiten_by_each(params, latent), params["statistics"]["log_volume"]
        nll = masked_mean(0.5 * (white**2).sum(-1).T, present(latent)) + log_volume
        return white[nll.argmin()] * present(latent)[:, None], jax.nn.one_hot(nll.argmin(), self.domains)

    def context(self, params: PyTree, latent: Prototypes) -> Array:
        """The domain. The prototypes would give away the very images that the data energy judges."""
        return self.whiten(params, latent)[1]

    def coordinates(self, params: PyTree, latent: Prototypes) -> Prototypes:
        return unit(self.whiten(params, latent)[0]) * latent.shape[-1] ** 0.5

    def __call__(self, params: PyTree, latent: Prototypes) -> Scalar:
        # Pulling an unfamiliar task into a familiar domain would only blur its classes.
        u, mask = self.coordinates(params, jax.lax.stop_gradient(latent)), present(latent)
        if self.cross_fitted:
            base = NATS_PER_DEVIATION * self.surprise(params, jax.lax.stop_gradient(latent))
        else:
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

    @property
    def fixes_classes(self) -> bool:
        return self.free_reads_latent

    def context(self, params: PyTree, latent: Prototypes) -> Array:
        return latent.ravel() if self.free_reads_latent else super().context(params, latent)

    def coordinates(self, params: PyTree, latent: Prototypes) -> Prototypes:
        return latent

    def __call__(self, params: PyTree, latent: Prototypes) -> Scalar:
        return self.learned(params, latent)

    def base_in_chains(self, u: Prototypes) -> Scalar:
        return jnp.zeros(())
