"""EBML's meta-training objective (Eq. 8) and its Energy Sum (Eq. 9)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.distributions import scale_gradient
from ebml_jax.energy.data_energy import DataEnergy
from ebml_jax.energy.prior_energy import PriorEnergy
from ebml_jax.errors import require_range
from ebml_jax.learners import Learner, TaskState
from ebml_jax.task import Points, PyTree, Scalar, Task

LEFT_OUT_AT_ONCE = 16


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
        leave_one_out: Score each support point under a solution that has not seen it, where Eq. 9 takes one
            solution for all. This suits a learner that is flexible enough to fit any support set.
    """

    data: DataEnergy = DataEnergy()
    prior: PriorEnergy = PriorEnergy()
    coupling: float = 0.0
    prior_weight: float = 1.0
    leave_one_out: bool = False
    refine_steps: int = 0

    def __post_init__(self) -> None:
        require_range("energy", 0, 1, coupling=self.coupling)
        require_range("energy", 0, prior_weight=self.prior_weight, refine_steps=self.refine_steps)

    def init(self, key: PRNGKeyArray, learner: Learner, learner_params: PyTree, task: Task) -> Params:
        infer_key, data_key, prior_key = jax.random.split(key, 3)
        state = learner.infer(learner_params, infer_key, task.support)
        predicted = learner.predict(learner_params, state, task.support.x)
        data_params = self.data.init(data_key, state.latent, predicted, task.support)
        return Params(learner_params, data_params, self.prior.init(prior_key, state.latent))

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
        points = _spread(task.query if self.leave_one_out else task.points, self.data.points)
        predicted = learner.predict(*jax.lax.stop_gradient((params.learner, state)), points.x)
        data = self.data.loss(params.data_energy, data_key, latent, predicted, points)
        prior, chain = self.prior.loss(params.prior_energy, prior_key, latent, chain)
        entropy = scale_gradient(jnp.asarray(state.entropy), self.coupling)
        return {"data_energy": data, "prior_energy": (prior - entropy) / task.points.size}, chain

    def point_energies(self, learner: Learner, params: Params, state: TaskState, x: Array, y: Array) -> Array:
        """E_ω(x, y, φ) for one solution."""
        return self.data(params.data_energy, state.latent, learner.predict(params.learner, state, x), x, y)

    def prior_energy(self, params: Params, states: TaskState) -> Scalar:
        """The mean of E_λ(φ) over solutions."""
        return jax.vmap(lambda latent: self.prior(params.prior_energy, latent))(states.latent).mean()

    def energy_sum(self, learner: Learner, params: Params, states: TaskState, support: Points) -> EnergySum:
        """E_q[Σ_j E_ω(x_j, y_j, φ) + E_λ(φ)] (Eq. 9): the higher, the stranger the task."""
        each = jax.vmap(lambda state: self.point_energies(learner, params, state, support.x, support.y))
        data, prior = each(states).mean(0), self.prior_energy(params, states)
        return EnergySum(support.sum(data) + self.prior_weight * prior, data, prior)

    def score(
        self, learner: Learner, params: Params, key: PRNGKeyArray, states: TaskState, support: Points
    ) -> EnergySum:
        """The Energy Sum of a task whose solutions are `states`, with `leave_one_out` if that is set."""
        if not self.leave_one_out:
            return self.energy_sum(learner, params, states, support)
        rows = jnp.arange(len(support.mask))

        def left_out(row: Array) -> Scalar:
            others = support._replace(mask=support.mask & (rows != row))
            unaware = learner.solutions(params.learner, key, others, len(states.latent))
            return self.energy_sum(learner, params, unaware, support.take(row[None])).data[0]

        data, prior = (
            jax.lax.map(left_out, rows, batch_size=LEFT_OUT_AT_ONCE),
            self.prior_energy(params, states),
        )
        return EnergySum(support.sum(data) + self.prior_weight * prior, data, prior)


def _spread(points: Points, count: int) -> Points:
    """At most `count` points, at even strides so that support and query points are both among them."""
    return points.take(slice(None, None, -(-len(points.x) // count)))
