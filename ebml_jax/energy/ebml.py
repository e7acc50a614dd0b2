"""EBML's meta-training objective (Eq. 8) and its Energy Sum (Eq. 9)."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ebml_jax.distributions import Distribution, scale_gradient
from ebml_jax.energy.data_energy import DataEnergy, ResidualDataEnergy
from ebml_jax.energy.prior import Chain, Prior
from ebml_jax.energy.vector_priors import ResidualPrior
from ebml_jax.learners import Learner, TaskState
from ebml_jax.networks.mlp import MLP, apply, initialize
from ebml_jax.settings import LayerWidth, Natural, NonNegative, Share, derived
from ebml_jax.task import Key, Points, PyTree, Scalar, Task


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

    data: DataEnergy = ResidualDataEnergy()
    prior: Prior = ResidualPrior()
    coupling: Share = 0.0
    prior_weight: NonNegative = 1.0
    refine_steps: Natural = 0
    own_head: tuple[LayerWidth, ...] = ()
    unmodelled: int = derived(0)
    """Inputs at the end of x that E_ω leaves out: a fingerprint, whose density favours small molecules."""

    def init(self, key: Key, learner: Learner, learner_params: PyTree, task: Task) -> Params:
        infer_key, data_key, prior_key = jax.random.split(key, 3)
        state = learner.infer(learner_params, infer_key, task.support)
        predicted = learner.predict(learner_params, state, task.support.x)
        viewed = task.support._replace(x=self.view(learner, learner_params, state, task.support.x))
        prior_params = self.prior.init(prior_key, state.latent)
        context = self.prior.context(prior_params, state.latent)
        data_params = self.data.init(data_key, context, predicted, viewed)
        if self.own_head:
            head_key = jax.random.fold_in(data_key, 0)
            data_params["head"] = initialize(self.head(learner), head_key, viewed.x, context)
        return Params(learner_params, data_params, prior_params)

    def head(self, learner: Learner) -> MLP:
        return MLP(self.own_head, learner.likelihood.outputs, output_gain=0.3)

    def view(self, learner: Learner, learner_params: PyTree, state: TaskState, x: Array) -> Array:
        viewed = learner.view(learner_params, state, x)
        return viewed[:, : viewed.shape[-1] - self.unmodelled]

    def inputs(self, learner: Learner, params: Params, state: TaskState, x: Array) -> tuple[Array, Array]:
        """x and φ as the data energy reads them."""
        context = self.prior.context(params.prior_energy, state.latent)
        return self.view(learner, params.learner, state, x), context

    def base(
        self, learner: Learner, params: Params, state: TaskState, x: Array, places: Array | None = None
    ) -> Distribution:
        """The distribution of y that a residual data energy corrects. See `predict_left_out`."""
        if self.own_head:
            viewed, context = self.inputs(learner, params, state, x)
            outputs = apply(self.head(learner), params.data_energy["head"], viewed, context)
            return learner.likelihood.distribution(outputs)
        if places is None:
            return learner.predict(params.learner, state, x)
        return learner.predict_left_out(params.learner, state, x, places)

    def objective(
        self, learner: Learner, params: Params, key: Key, task: Task, state: TaskState, chain: Chain = None
    ) -> tuple[dict[str, Scalar], Array]:
        """The terms of Eq. 8 for φ ~ q(φ | support), and the prior chain's new position.

        They are negated, and divided by the task's size as the learner's own loss is.
        """
        data_key, prior_key = jax.random.split(key)
        latent = scale_gradient(state.latent, self.coupling)
        everywhere = jnp.arange(len(task.points.x))
        # Even strides, so that support and query points are both among them.
        some = slice(None, None, -(-len(everywhere) // self.data.points))
        points, coupled, data = task.points.take(some), state._replace(latent=latent), jnp.zeros(())
        if self.own_head:
            at_all = self.base(learner, params, coupled, task.points.x)
            data = task.points.mean(at_all.nll(task.points.y))
            predicted = jax.tree.map(lambda part: part[some], at_all)
        else:
            predicted = self.base(learner, params, coupled, points.x, everywhere[some])
        x, context = self.inputs(learner, params, coupled, points.x)
        predicted, x = jax.lax.stop_gradient((predicted, x))
        data += self.data.loss(params.data_energy, data_key, context, predicted, points._replace(x=x))
        prior, chain = self.prior.loss(params.prior_energy, prior_key, latent, chain)
        entropy = scale_gradient(jnp.asarray(state.entropy), self.coupling)
        return {"data_energy": data, "prior_energy": (prior - entropy) / task.points.size}, chain

    def point_energies(self, learner: Learner, params: Params, state: TaskState, support: Points) -> Array:
        """E_ω(x, y, φ) at each support point, for one solution."""
        x, y, _ = support
        predicted = self.base(learner, params, state, x, jnp.arange(len(x)))
        x, context = self.inputs(learner, params, state, x)
        return self.data(params.data_energy, context, predicted, x, y)

    def prior_energy(self, params: Params, states: TaskState) -> Scalar:
        """The mean of E_λ(φ) over solutions."""
        return jax.vmap(lambda latent: self.prior(params.prior_energy, latent))(states.latent).mean()

    def energy_sum(self, learner: Learner, params: Params, states: TaskState, support: Points) -> EnergySum:
        """E_q[Σ_j E_ω(x_j, y_j, φ) + E_λ(φ)] (Eq. 9): the higher, the less familiar the task."""
        each = jax.vmap(lambda state: self.point_energies(learner, params, state, support))
        data, prior = each(states).mean(0), self.prior_weight * self.prior_energy(params, states)
        chex.assert_equal_shape([data, support.mask])
        return EnergySum(support.sum(data) + prior, data, prior)
