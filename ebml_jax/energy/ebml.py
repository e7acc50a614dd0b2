"""EBML's meta-training objective (Eq. 8) and its Energy Sum (Eq. 9)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.distributions import Distribution, scale_gradient
from ebml_jax.energy.data_energy import DataEnergy
from ebml_jax.energy.prior_energy import PriorEnergy
from ebml_jax.errors import require_range
from ebml_jax.learners import Learner, TaskState
from ebml_jax.learners.base import require_layers
from ebml_jax.networks.mlp import MLP, apply, initialize
from ebml_jax.task import Points, PyTree, Scalar, Task


class Params(NamedTuple):
    """Everything that meta-training learns. A learner without energies leaves the last two empty."""

    learner: PyTree
    """ψ."""
    data_energy: PyTree
    """ω."""
    prior_energy: PyTree
    """λ."""


class EnergySum(NamedTuple):
    """Eq. 9 and its two terms, each averaged over the learner's solutions."""

    total: Scalar
    data: Float[Array, " points"]
    prior: Scalar


@dataclasses.dataclass(frozen=True)
class EBML:
    """The two energies (config section `energy`).

    Attributes:
        data: E_ω.
        prior: E_λ.
        coupling: How much of the energies' gradient reaches the learner through φ. Eq. 8 has 1; at 0 the
            learner trains exactly as it would alone.
        prior_weight: The weight of E_λ in the Energy Sum. Eq. 9 has 1.
        refine_steps: Steps of Eq. 11 on φ alone before a task is scored. Eq. 9 has none.
        own_head: The layers of a head that reads only (x, φ), as the base of a residual E_ω; empty to take
            the learner's prediction. It suits a learner whose inner loop can fit any support set.
    """

    data: DataEnergy = DataEnergy()
    prior: PriorEnergy = PriorEnergy()
    coupling: float = 0.0
    prior_weight: float = 1.0
    refine_steps: int = 0
    own_head: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_range("energy", 0, 1, coupling=self.coupling)
        require_range("energy", 0, prior_weight=self.prior_weight, refine_steps=self.refine_steps)
        if self.own_head:
            require_layers("energy", own_head=self.own_head)

    def init(self, key: PRNGKeyArray, learner: Learner, learner_params: PyTree, task: Task) -> Params:
        infer_key, data_key, prior_key = jax.random.split(key, 3)
        state = learner.infer(learner_params, infer_key, task.support)
        predicted = learner.predict(learner_params, state, task.support.x)
        data_params = self.data.init(data_key, state.latent, predicted, task.support)
        if self.own_head:
            head_key = jax.random.fold_in(data_key, 0)
            data_params["head"] = initialize(self.head(learner), head_key, task.support.x, state.latent)
        return Params(learner_params, data_params, self.prior.init(prior_key, state.latent))

    def head(self, learner: Learner) -> MLP:
        return MLP(self.own_head, learner.likelihood.outputs, output_gain=0.3)

    def base(self, learner: Learner, params: Params, state: TaskState, x: Array) -> Distribution:
        """The distribution of y that a residual data energy corrects."""
        if not self.own_head:
            return learner.predict(params.learner, state, x)
        outputs = apply(self.head(learner), params.data_energy["head"], x, state.latent)
        return learner.likelihood.distribution(outputs)

    def objective(
        self,
        learner: Learner,
        params: Params,
        key: PRNGKeyArray,
        task: Task,
        state: TaskState,
        chain: Array | None = None,
    ) -> tuple[dict[str, Scalar], Array]:
        """The terms of Eq. 8 for φ ~ q(φ | support), and the prior chain's new position.

        They are negated, and divided by the task's size as the learner's own loss is.
        """
        data_key, prior_key = jax.random.split(key)
        latent = scale_gradient(state.latent, self.coupling)
        points = _spread(task.points, self.data.points)
        coupled = state._replace(latent=latent)
        predicted = jax.lax.stop_gradient(self.base(learner, params, coupled, points.x))
        data = self.data.loss(params.data_energy, data_key, latent, predicted, points)
        if self.own_head:
            x, y, _ = task.points
            data += task.points.mean(self.base(learner, params, coupled, x).nll(y))
        prior, chain = self.prior.loss(params.prior_energy, prior_key, latent, chain)
        entropy = scale_gradient(jnp.asarray(state.entropy), self.coupling)
        return {"data_energy": data, "prior_energy": (prior - entropy) / task.points.size}, chain

    def point_energies(self, learner: Learner, params: Params, state: TaskState, x: Array, y: Array) -> Array:
        """E_ω(x, y, φ) for one solution."""
        return self.data(params.data_energy, state.latent, self.base(learner, params, state, x), x, y)

    def prior_energy(self, params: Params, states: TaskState) -> Scalar:
        """The mean of E_λ(φ) over solutions."""
        return jax.vmap(lambda latent: self.prior(params.prior_energy, latent))(states.latent).mean()

    def energy_sum(self, learner: Learner, params: Params, states: TaskState, support: Points) -> EnergySum:
        """E_q[Σ_j E_ω(x_j, y_j, φ) + E_λ(φ)] (Eq. 9): the higher, the stranger the task."""
        each = jax.vmap(lambda state: self.point_energies(learner, params, state, support.x, support.y))
        data, prior = each(states).mean(0), self.prior_energy(params, states)
        return EnergySum(support.sum(data) + self.prior_weight * prior, data, prior)


def _spread(points: Points, count: int) -> Points:
    """At most `count` points, at even strides so that support and query points are both among them."""
    return points.take(slice(None, None, -(-len(points.x) // count)))
