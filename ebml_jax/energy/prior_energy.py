"""The latent prior energy E_λ(φ) (EBML Eq. 7)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.distributions import HALF_LOG_TWO_PI
from ebml_jax.energy.sgld import SGLD, contrast
from ebml_jax.errors import require_choice, require_range
from ebml_jax.learners.base import require_layers
from ebml_jax.networks.mlp import MLP, apply, initialize
from ebml_jax.task import PyTree, Scalar

Latent = Float[Array, " latent"]


@dataclasses.dataclass(frozen=True)
class PriorEnergy:
    """The energy of a task's latent (config section `energy.prior`).

    The "residual" form is −log N(φ; μ, Σ) + f(u), with u the latent whitened by that Gaussian, which is
    fitted by maximum likelihood. The chains move in u, so one step size suits every learner's φ.
    The "free" form is the paper's: f(φ) alone. The "gaussian" form is the base alone, the paper's ablation.

    Attributes:
        form: "residual", "free" or "gaussian".
        hidden: The layers of f, the learned part of the energy.
        sgld: The sampler of negatives.
        penalty: The weight on f².
        jitter: Noise added to φ while the Gaussian is fitted. It keeps Σ invertible when the latents lie
            on a surface of lower dimension.
        near_share: The share of new chains that start near a real latent. The others start from N(0, I).
        persistent: Keep this many batches of chains from step to step; 0 starts all chains anew.
        restart: The chance that a persistent chain starts anew.
    """

    form: str = "residual"
    hidden: tuple[int, ...] = (64, 64)
    sgld: SGLD = SGLD(steps=10, step_size=0.2)
    penalty: float = 0.02
    jitter: float = 0.02
    near_share: float = 0.5
    persistent: int = 0
    restart: float = 0.05

    def __post_init__(self) -> None:
        require_choice("energy.prior.form", self.form, ("residual", "free", "gaussian"))
        require_layers("energy.prior", hidden=self.hidden)
        require_range("energy.prior", 0, penalty=self.penalty, jitter=self.jitter, persistent=self.persistent)
        require_range("energy.prior", 0, 1, near_share=self.near_share, restart=self.restart)

    @property
    def residual(self) -> bool:
        return self.form != "free"

    @property
    def has_gaussian_base(self) -> bool:
        """Whether `base_nll` is that of φ under a Gaussian, fitted by maximum likelihood."""
        return self.residual

    @property
    def network(self) -> MLP:
        return MLP(self.hidden, 1, output_gain=0.1)

    def init(self, key: PRNGKeyArray, latent: Latent) -> PyTree:
        params = {"network": initialize(self.network, key, latent)}
        if self.residual:
            size = len(latent)
            params |= {"mean": latent, "log_scale": jnp.zeros(size), "shear": jnp.zeros((size, size))}
        return params

    def __call__(self, params: PyTree, latent: Latent) -> Scalar:
        return self.base_nll(params, latent) + self.learned(params, self.coordinates(params, latent))

    def context(self, params: PyTree, latent: Latent) -> Array:
        """What the data energy is told of φ."""
        return latent

    def coordinates(self, params: PyTree, latent: Latent) -> Latent:
        """Whitens φ with a triangular map, whose determinant is the product of its scales."""
        if not self.residual:
            return latent
        centred = latent - params["mean"]
        return (centred + centred @ jnp.triu(params["shear"], 1)) * jnp.exp(-params["log_scale"])

    def base_nll(self, params: PyTree, latent: Latent) -> Scalar:
        if not self.residual:
            return jnp.zeros(())
        return (0.5 * self.coordinates(params, latent) ** 2 + params["log_scale"] + HALF_LOG_TWO_PI).sum()

    def learned(self, params: PyTree, coordinates: Latent) -> Scalar:
        energy = apply(self.network, params["network"], coordinates)[..., 0]
        return jnp.zeros_like(energy) if self.form == "gaussian" else energy

    def new_chain(self, key: PRNGKeyArray, real: Latent) -> Latent:
        """Starts near `real`, at a distance of mixed scale, or from a standard normal."""
        noise_key, choice_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, real.shape)
        choice, scale = jax.random.uniform(choice_key, (2,))
        return jnp.where(choice < self.near_share, real + 0.1 * 20**scale * noise, noise)

    def negative(self, params: PyTree, key: PRNGKeyArray, real: Latent, chain: Latent | None) -> Latent:
        """A sample from p_λ, which continues `chain` unless that is None or NaN (not yet started)."""
        params, real = jax.lax.stop_gradient((params, real))
        start_key, restart_key, chain_key = jax.random.split(key, 3)
        start = self.new_chain(start_key, real)
        if chain is not None:
            restart = jax.random.bernoulli(restart_key, self.restart) | jnp.isnan(chain).any()
            start = jnp.where(restart, start, chain)

        def energy(u: Latent) -> Scalar:
            return self.learned(params, u) + (0.5 * (u**2).sum() if self.residual else 0)

        return self.sgld.sample(chain_key, energy, start)

    def loss(
        self, params: PyTree, key: PRNGKeyArray, latent: Latent, chain: Latent | None = None
    ) -> tuple[Scalar, Latent]:
        """E_λ(φ) − E_λ(φ′) of Eq. 8, and the chain's new position φ′."""
        jitter_key, chain_key = jax.random.split(key)
        latent += self.jitter * jax.random.normal(jitter_key, latent.shape)
        # f must not move the Gaussian, which has its own exact likelihood.
        real = self.coordinates(jax.lax.stop_gradient(params), latent)
        sampled = self.negative(params, chain_key, real, chain)
        contrastive = contrast(self.learned(params, real), self.learned(params, sampled), self.penalty)
        return self.base_nll(params, latent) + contrastive, sampled
