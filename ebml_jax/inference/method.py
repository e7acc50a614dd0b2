"""A learner alone, or with the energies, as the pure functions of one task that all other code calls."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from ebml_jax.distributions import mixture_std
from ebml_jax.energy.adaptation import Adaptation, Solution, Warp
from ebml_jax.energy.ebml import EBML, EnergySum, Params
from ebml_jax.energy.prediction import EnergyPredictor
from ebml_jax.energy.prior import Chain
from ebml_jax.learners import Learner
from ebml_jax.task import Key, Points, Scalar, Task, traced_once

Losses = dict[str, Scalar]


class Trained(NamedTuple):
    """All that prediction needs from meta-training."""

    params: Params
    margin: ArrayLike
    """m of Eq. 11: the mean prior energy of training tasks. An infinite one drops the prior."""


@dataclasses.dataclass(frozen=True)
class Method:
    """A learner without energies. It is scored by SNLL, and adapts by plain fine-tuning.

    Attributes:
        samples: Solutions that a stochastic learner draws for a task at test time.
    """

    learner: Learner
    adaptation: Adaptation = Adaptation()
    samples: int = 16

    main_score: ClassVar[str] = "snll"
    loss_names: ClassVar[tuple[str, ...]] = ("learner",)

    @property
    def takes_any_classes(self) -> bool:
        """Whether a task may have more classes than in training."""
        return self.learner.traits.latent_is_set

    def init(self, key: Key, task: Task) -> Params:
        return Params(self.learner.init(jax.random.split(key)[0], task), {}, {})

    def losses(self, params: Params, key: Key, task: Task, chain: Chain = None) -> tuple[Losses, Chain]:
        """The terms whose sum meta-training minimises, and the next position of a persistent `chain`."""
        return {"learner": self.learner.loss(params.learner, jax.random.split(key)[0], task)[0]}, None

    def new_chains(self, params: Params, key: Key, task: Task, batch_size: int) -> Array | None:
        """The persistent chains of the prior, if it has any, as NaN for not yet started."""
        return None

    def refitted(self, params: Params, draw_features: Callable[[int], Any]) -> Params:
        """See `Prior.refit`."""
        return params

    def prior_energy(self, params: Params, key: Key, support: Points) -> Scalar:
        return jnp.zeros(())

    @traced_once
    def infer(self, params: Params, key: Key, support: Points) -> Solution:
        """The learner's solutions with nothing adapted, from which a task is scored."""
        states = self.learner.solutions(params.learner, key, support, self.samples)
        return Solution(states, Warp.identity(support))

    def solve(self, params: Params, key: Key, support: Points, like_adapted: bool = False) -> Solution:
        """The learner's own solutions. With `like_adapted`, in a pytree of the shape that `adapt` gives."""
        if self.learner.traits.fine_tunes:
            alone = Method(self.learner, self.adaptation, self.samples)
            return alone.adapt(Trained(params, jnp.inf), key, support)
        if not like_adapted:
            return self.infer(params, key, support)
        zeros = self.learner.zero_offsets(params.learner, support)
        states = self.learner.solutions(params.learner, key, support, self.samples, zeros)
        return Solution(states, Warp.identity(support))

    def moments(self, params: Params, solution: Solution, size: Array, x: Array) -> tuple[Array, Array]:
        """Each solution's mean at x, and the standard deviation of their mixture, given so many labels."""
        predicted = solution.predict(self.learner, params, x)
        informed = (size > 0) | self.learner.traits.solves_empty
        return jnp.where(informed, predicted.mean, 0), jnp.where(informed, mixture_std(predicted), 1)

    def margins(self, trained: Trained) -> dict[str, ArrayLike]:
        """The ways in which a task may adapt, the usual one first."""
        return {"without prior": jnp.inf}

    @traced_once
    def adapt(self, trained: Trained, key: Key, support: Points) -> Solution:
        """The solutions after Eq. 11."""
        params, objective = trained.params.learner, functools.partial(self.objective, trained)
        (offsets, warp), _ = self.adaptation.fit(self.learner, params, objective, key, support)
        states = self.learner.solutions(params, key, warp.points(support), self.samples, offsets)
        return Solution(states, warp)

    def objective(self, trained: Trained, solution: Solution, support: Points) -> Scalar:
        """What adaptation minimises."""
        return support.sum(self.support_nll(trained.params, solution, support))

    def support_nll(self, params: Params, solution: Solution, support: Points) -> Array:
        return solution.predict_support(self.learner, params, support).nll(support.y).mean(0)

    @traced_once
    def energies(self, trained: Trained, key: Key, support: Points) -> EnergySum:
        """The main score and its terms."""
        nll = self.support_nll(trained.params, self.infer(trained.params, key, support), support)
        return EnergySum(support.mean(nll), nll, jnp.zeros(()))

    def scores(self, trained: Trained, key: Key, support: Points) -> dict[str, Scalar]:
        """OOD scores of a task from its support set: the higher, the less familiar."""
        solution = self.infer(trained.params, key, support)
        predicted = solution.predict_support(self.learner, trained.params, support)
        std, nll = mixture_std(predicted).mean(-1), predicted.nll(support.y).mean(0)
        return {"std": support.mean(std), "snll": support.mean(nll)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnergyMethod(Method):
    """A learner inside EBML. It is scored by Eq. 9, and adapts by Eq. 11."""

    ebml: EBML

    main_score = "energy_sum"
    loss_names = Params._fields

    @property
    def takes_any_classes(self) -> bool:
        data = self.ebml.data
        reads_the_labels = data.form == "free" or not data.joint or self.ebml.own_head
        return super().takes_any_classes and not (reads_the_labels or self.ebml.prior.fixes_classes)

    def init(self, key: Key, task: Task) -> Params:
        learner_key, energy_key = jax.random.split(key)
        return self.ebml.init(energy_key, self.learner, self.learner.init(learner_key, task), task)

    def losses(self, params: Params, key: Key, task: Task, chain: Chain = None) -> tuple[Losses, Chain]:
        learner_key, energy_key = jax.random.split(key)
        loss, state = self.learner.loss(params.learner, learner_key, task)
        terms, moved = self.ebml.objective(self.learner, params, energy_key, task, state, chain)
        return {"learner": loss, **terms}, None if chain is None else moved

    def new_chains(self, params: Params, key: Key, task: Task, batch_size: int) -> Array | None:
        if not self.ebml.prior.persistent:
            return None
        latent = self.learner.infer(params.learner, key, task.support).latent
        return jnp.full((self.ebml.prior.persistent, batch_size, *latent.shape), jnp.nan)

    def refitted(self, params: Params, draw_features: Callable[[int], Any]) -> Params:
        return params._replace(prior_energy=self.ebml.prior.refit(params.prior_energy, draw_features))

    def prior_energy(self, params: Params, key: Key, support: Points) -> Scalar:
        return self.ebml.prior_energy(params, self.learner.solutions(params.learner, key, support, 1))

    def margins(self, trained: Trained) -> dict[str, ArrayLike]:
        return {"with prior": trained.margin} | super().margins(trained)

    def objective(self, trained: Trained, solution: Solution, support: Points) -> Scalar:
        """Eq. 11."""
        (params, margin), (states, warp) = trained, solution
        if self.adaptation.data_term == "energy":
            # The Jacobian keeps this a density of the task's own columns, whatever the warp.
            log_jacobian = warp.y_log_scale.sum() - (warp.x_log_scale.sum() if self.ebml.data.joint else 0)
            energies = self.ebml.energy_sum(self.learner, params, states, warp.points(support))
            data = energies.data + log_jacobian
        else:
            data = self.support_nll(params, solution, support)
        prior = jax.vmap(lambda latent: self.ebml.prior(params.prior_energy, latent))(states.latent)
        return support.sum(data) + self.adaptation.prior_weight * jax.nn.relu(prior - margin).mean()

    @traced_once
    def energies(self, trained: Trained, key: Key, support: Points) -> EnergySum:
        if self.ebml.refine_steps:
            refining = self.adaptation.latent_only(self.ebml.refine_steps)
            solution = dataclasses.replace(self, adaptation=refining).adapt(trained, key, support)
        else:
            solution = self.infer(trained.params, key, support)
        return self.ebml.energy_sum(self.learner, trained.params, solution.states, support)

    def scores(self, trained: Trained, key: Key, support: Points) -> dict[str, Scalar]:
        scores = super().scores(trained, key, support)
        latents = self.infer(trained.params, key, support).states.latent
        gaussian = jax.vmap(self.ebml.prior.gaussian_nll, (None, 0))(trained.params.prior_energy, latents)
        if gaussian is not None:
            scores["gaussian_prior"] = support.size * scores["snll"] + gaussian.mean()
        total, data, prior = self.energies(trained, key, support)
        return scores | {"data_energy": support.mean(data), "prior_energy": prior, "energy_sum": total}

    def energy_predictor(self, params: Params, solution: Solution, x: Array) -> EnergyPredictor:
        """Works in the solution's warped columns."""
        return EnergyPredictor(self.learner, self.ebml, params, solution.states, solution.warp.inputs(x))


def has_energy_density(method: Method) -> TypeGuard[EnergyMethod]:
    return isinstance(method, EnergyMethod) and method.learner.likelihood.gaussian
