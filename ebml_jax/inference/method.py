"""A learner with or without the energies, as the pure functions of one task that all other code calls."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from ebml_jax.distributions import mixture_std
from ebml_jax.energy.adaptation import Adaptation, Solution, Warp
from ebml_jax.energy.ebml import EBML, EnergySum, Params
from ebml_jax.energy.prediction import EnergyPredictor
from ebml_jax.learners import Learner
from ebml_jax.task import Points, Scalar, Task


class Trained(NamedTuple):
    """All that prediction needs from meta-training."""

    params: Params
    margin: ArrayLike
    """m of Eq. 11: the mean prior energy of training tasks."""


@dataclasses.dataclass(frozen=True)
class Method:
    """A learner, the energies around it if there are any, and the way it adapts.

    Attributes:
        samples: Solutions that a stochastic learner draws for a task at test time.
    """

    learner: Learner
    ebml: EBML | None = None
    adaptation: Adaptation = Adaptation()
    samples: int = 16

    @property
    def main_score(self) -> str:
        return "snll" if self.ebml is None else "energy_sum"

    @property
    def loss_names(self) -> tuple[str, ...]:
        return ("learner",) if self.ebml is None else Params._fields

    @property
    def has_energy_density(self) -> bool:
        return self.ebml is not None and self.learner.likelihood.continuous

    @property
    def takes_any_classes(self) -> bool:
        """Whether a task may have more classes than in training."""
        ebml = self.ebml
        return self.learner.latent_is_set and (
            ebml is None or (ebml.data.residual and ebml.data.joint and not ebml.own_head)
        )

    def init(self, key: PRNGKeyArray, task: Task) -> Params:
        learner_key, energy_key = jax.random.split(key)
        learner_params = self.learner.init(learner_key, task)
        if self.ebml is None:
            return Params(learner_params, {}, {})
        return self.ebml.init(energy_key, self.learner, learner_params, task)

    def losses(
        self, params: Params, key: PRNGKeyArray, task: Task, chain: Array | None = None
    ) -> tuple[dict[str, Scalar], Array | None]:
        """The terms whose sum meta-training minimises, and the next position of a persistent `chain`."""
        learner_key, energy_key = jax.random.split(key)
        loss, state = self.learner.loss(params.learner, learner_key, task)
        if self.ebml is None:
            return {"learner": loss}, None
        terms, moved = self.ebml.objective(self.learner, params, energy_key, task, state, chain)
        return {"learner": loss, **terms}, None if chain is None else moved

    def infer(self, params: Params, key: PRNGKeyArray, support: Points) -> Solution:
        """The learner's solutions with nothing adapted, from which a task is scored."""
        states = self.learner.solutions(params.learner, key, support, self.samples)
        return Solution(states, Warp.identity(support))

    def solve(self, params: Params, key: PRNGKeyArray, support: Points) -> Solution:
        """The learner's own solutions."""
        if self.learner.fine_tunes:
            return dataclasses.replace(self, ebml=None).adapt(Trained(params, jnp.inf), key, support)
        return self.infer(params, key, support)

    def adapt(self, trained: Trained, key: PRNGKeyArray, support: Points) -> Solution:
        """The solutions after Eq. 11."""
        (offsets, warp), _ = self.adaptation.fit(self.learner, self.ebml, *trained, key, support)
        states = self.learner.solutions(
            trained.params.learner, key, warp.points(support), self.samples, offsets
        )
        return Solution(states, warp)

    def energies(self, trained: Trained, key: PRNGKeyArray, support: Points) -> EnergySum:
        """The main score and its terms. Without energies that is SNLL, and the prior's term is zero."""
        solution = self.infer(trained.params, key, support)
        if self.ebml is None:
            nll = solution.predict_support(self.learner, trained.params, support).nll(support.y).mean(0)
            return EnergySum(support.mean(nll), nll, jnp.zeros(()))
        if self.ebml.refine_steps:
            refining = self.adaptation.latent_only(self.ebml.refine_steps)
            solution = dataclasses.replace(self, adaptation=refining).adapt(trained, key, support)
        return self.ebml.energy_sum(self.learner, trained.params, solution.states, support)

    def scores(self, trained: Trained, key: PRNGKeyArray, support: Points) -> dict[str, Scalar]:
        """OOD scores of a task from its support set: the higher, the stranger."""
        solution = self.infer(trained.params, key, support)
        predicted = solution.predict_support(self.learner, trained.params, support)
        scores = {
            "std": support.mean(mixture_std(predicted).mean(-1)),
            "snll": support.mean(predicted.nll(support.y).mean(0)),
        }
        if self.ebml is None:
            return scores
        if self.ebml.prior.has_gaussian_base:
            # The paper's ablation.
            gaussian = jax.vmap(self.ebml.prior.base_nll, (None, 0))(
                trained.params.prior_energy, solution.states.latent
            )
            scores["gaussian_prior"] = support.size * scores["snll"] + gaussian.mean()
        total, data, prior = self.energies(trained, key, support)
        return scores | {"data_energy": support.mean(data), "prior_energy": prior, "energy_sum": total}

    def prior_energy(self, params: Params, key: PRNGKeyArray, support: Points) -> Scalar:
        if self.ebml is None:
            return jnp.zeros(())
        return self.ebml.prior_energy(params, self.learner.solutions(params.learner, key, support, 1))

    def energy_predictor(self, params: Params, solution: Solution, x: Array) -> EnergyPredictor:
        """Works in the solution's warped columns."""
        assert self.ebml is not None
        return EnergyPredictor(self.learner, self.ebml, params, solution.states, solution.warp.inputs(x))
