"""The task-specific data energy E_ω(x, y, φ) (EBML Eq. 6)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.distributions import Distribution, Gaussian
from ebml_jax.energy.sgld import SGLD, contrast
from ebml_jax.errors import require_choice, require_range
from ebml_jax.learners.base import require_layers
from ebml_jax.networks.mlp import MLP, apply, initialize
from ebml_jax.task import Points, PyTree, Scalar

FREE_START_RANGE = 3.0
"""Free-form chains start uniformly within this many standard deviations of the data's mean."""

Inputs = Float[Array, "points inputs"]
Targets = Float[Array, "points targets"]
Energies = Float[Array, " points"]


@dataclasses.dataclass(frozen=True)
class DataEnergy:
    """The energy of one labelled point given its task (config section `energy.data`).

    The "residual" form is −log N(x | φ) − log p(y | x, φ) + f(u, φ): a normalised base, made of a Gaussian
    over x and the learner's own prediction, plus a learned correction f. u is (x, y) whitened by that base.
    In u the base is a standard normal, so chains start from exact samples of it and never call the learner.
    Where x stays fixed, f also reads the width of the learner's prediction, which whitening hides.

    The "free" form is the paper's: f(x, y, φ) alone, with chains that start from uniform noise.

    Attributes:
        form: "residual" or "free".
        joint: Model p(x, y | φ). False models p(y | x, φ) only.
        hidden: The layers of f, the learned part of the energy.
        sgld: The sampler of negatives.
        candidates: Above 1, a residual chain starts from one of this many points, the real one and samples
            of the base, picked in proportion to exp(−f). Short chains can then reach narrow modes.
        penalty: The weight on f².
        points: At most this many points of a task train the energy in one step.
        input_min_std: The floor of the Gaussian over x, which keeps a constant column's density finite.
        input_weight: The weight of that Gaussian's NLL. Below 1, many inputs cannot drown one target.
    """

    form: str = "residual"
    joint: bool = True
    hidden: tuple[int, ...] = (32, 32)
    sgld: SGLD = SGLD()
    candidates: int = 1
    penalty: float = 0.1
    points: int = 16
    input_min_std: float = 0.1
    input_weight: float = 1.0

    def __post_init__(self) -> None:
        require_choice("energy.data.form", self.form, ("residual", "free"))
        require_layers("energy.data", hidden=self.hidden)
        require_range("energy.data", 0, penalty=self.penalty, input_min_std=self.input_min_std)
        require_range("energy.data", 0, input_weight=self.input_weight)
        require_range("energy.data", 1, points=self.points, candidates=self.candidates)

    @property
    def residual(self) -> bool:
        return self.form == "residual"

    @property
    def network(self) -> MLP:
        return MLP(self.hidden, 1, output_gain=0.1)

    def input_network(self, inputs: int) -> MLP:
        return MLP(self.hidden[:1], 2 * inputs, output_gain=0.1)

    def init(self, key: PRNGKeyArray, latent: Array, predicted: Distribution, points: Points) -> PyTree:
        network_key, input_key = jax.random.split(key)
        params = {}
        if self.residual and self.joint:
            params["input"] = initialize(self.input_network(points.x.shape[-1]), input_key, latent)
        coordinates = self.coordinates(params, latent, predicted, points.x, points.y)
        return {**params, "network": initialize(self.network, network_key, coordinates, latent)}

    def __call__(
        self, params: PyTree, latent: Array, predicted: Distribution, x: Inputs, y: Targets
    ) -> Energies:
        """E_ω at each point. `predicted` is the learner's distribution of y at x."""
        learned = self.learned(params, latent, self.coordinates(params, latent, predicted, x, y))
        return learned + predicted.nll(y) + self.input_nll(params, latent, x) if self.residual else learned

    def input_density(self, params: PyTree, latent: Array, inputs: int) -> Gaussian:
        mean, raw_std = jnp.split(apply(self.input_network(inputs), params["input"], latent), 2)
        return Gaussian(mean, self.input_min_std + jax.nn.softplus(raw_std))

    def input_nll(self, params: PyTree, latent: Array, x: Inputs) -> Energies:
        if not (self.residual and self.joint):
            return jnp.zeros(len(x))
        return self.input_weight * self.input_density(params, latent, x.shape[-1]).nll(x)

    def coordinates(
        self, params: PyTree, latent: Array, predicted: Distribution, x: Inputs, y: Targets
    ) -> Array:
        """Where the points lie in the space that f reads and the chains move in."""
        if not self.residual:
            return jnp.concatenate([x, y], axis=-1)
        if self.joint:
            x = self.input_density(params, latent, x.shape[-1]).whiten(x)
            return jnp.concatenate([x, predicted.whiten(y)], axis=-1)
        return jnp.concatenate([jnp.log(predicted.std + 1e-6), x, predicted.whiten(y)], axis=-1)

    def learned(self, params: PyTree, latent: Array, coordinates: Array) -> Energies:
        return apply(self.network, params["network"], coordinates, latent)[..., 0]

    def negatives(self, params: PyTree, key: PRNGKeyArray, latent: Array, real: Array, targets: int) -> Array:
        """A sample from p_ω(· | φ) for each real point. A conditional energy moves only the targets."""
        params, latent, real = jax.lax.stop_gradient((params, latent, real))
        start_key, chain_key = jax.random.split(key)
        fixed, moving = jnp.split(real, [0 if self.joint else real.shape[-1] - targets], axis=-1)

        def learned(moving: Array) -> Energies:
            return self.learned(params, latent, jnp.concatenate([fixed, moving], axis=-1))

        def energy(moving: Array) -> Energies:
            return learned(moving) + (0.5 * (moving**2).sum(-1) if self.residual else 0)

        if self.residual:
            start = self.residual_start(start_key, learned, moving)
        else:
            start = FREE_START_RANGE * jax.random.uniform(start_key, moving.shape, minval=-1)
        return jnp.concatenate([fixed, self.sgld.sample(chain_key, energy, start)], axis=-1)

    def residual_start(self, key: PRNGKeyArray, learned: Callable[[Array], Energies], real: Array) -> Array:
        if self.candidates == 1:
            return jax.random.normal(key, real.shape)
        draw_key, pick_key = jax.random.split(key)
        # With the real point among the candidates, the true density is a fixed point of training.
        candidates = jax.random.normal(draw_key, (self.candidates, *real.shape)).at[0].set(real)
        picked = jax.random.categorical(pick_key, -jax.vmap(learned)(candidates), axis=0)
        return candidates[picked, jnp.arange(len(real))]

    def loss(
        self, params: PyTree, key: PRNGKeyArray, latent: Array, predicted: Distribution, points: Points
    ) -> Scalar:
        """The first line of Eq. 8, negated, per point. The base is trained by its own exact likelihood."""
        real = jax.lax.stop_gradient(self.coordinates(params, latent, predicted, points.x, points.y))
        targets = (predicted.whiten(points.y) if self.residual else points.y).shape[-1]
        sampled = self.negatives(params, key, latent, real, targets)
        real_energy, sampled_energy = self.learned(params, latent, jnp.stack([real, sampled]))
        contrastive = contrast(real_energy, sampled_energy, self.penalty)
        return points.mean(contrastive + self.input_nll(params, latent, points.x))
