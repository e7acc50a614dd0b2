"""Adaptation to an out-of-distribution task (EBML Eq. 11)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.distributions import Distribution, Gaussian
from ebml_jax.energy.ebml import EBML, Params
from ebml_jax.errors import require_choice, require_range
from ebml_jax.learners import Learner, Offsets, TaskState
from ebml_jax.task import Points, PyTree, Scalar


class Warp(NamedTuple):
    """A scale and a shift for each column, which carry a task to where the learner is at home."""

    x_log_scale: Float[Array, " inputs"]
    x_shift: Float[Array, " inputs"]
    y_log_scale: Float[Array, " targets"]
    y_shift: Float[Array, " targets"]

    @staticmethod
    def identity(points: Points) -> "Warp":
        x, y = jnp.zeros(points.x.shape[-1]), jnp.zeros(points.y.shape[-1])
        return Warp(x, x, y, y)

    def inputs(self, x: Array) -> Array:
        return x * jnp.exp(self.x_log_scale) + self.x_shift

    def targets(self, y: Array) -> Array:
        return (y - self.y_shift) * jnp.exp(-self.y_log_scale)

    def points(self, points: Points) -> Points:
        return Points(self.inputs(points.x), self.targets(points.y), points.mask)

    def restore(self, y: Array) -> Array:
        """The inverse of `targets`."""
        return y * jnp.exp(self.y_log_scale) + self.y_shift

    def restore_distribution(self, predicted: Distribution) -> Distribution:
        if not isinstance(predicted, Gaussian):
            return predicted
        return Gaussian(self.restore(predicted.mean), predicted.std * jnp.exp(self.y_log_scale))


class Solution(NamedTuple):
    """A learner's solutions of one task, along a leading axis, and the warp under which they hold."""

    states: TaskState
    warp: Warp

    def predict(self, learner: Learner, params: Params, x: Array) -> Distribution:
        predicted = learner.predict_each(params.learner, self.states, self.warp.inputs(x))
        return self.warp.restore_distribution(predicted)


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """Minimises Σ_j E_ω(x_j, y_j, φ) + max(E_λ(φ) − m, 0) over ζ with Adam (config section `adapt`).

    ζ is the learner's offsets and a warp of the columns. Each part is written as a scale times a variable
    with a standard normal prior, so its scale says how far it may move; 0 freezes it.

    Attributes:
        steps: Adam steps, with a rate that falls to zero along a cosine.
        rate: The first rate, in units of the scales below.
        latent_scale: For the offsets that move φ.
        weight_scale: For the learner's other offsets.
        input_scale: For the log scale and the shift of x.
        target_scale: For the log scale and the shift of y.
        prior_weight: The weight of the second term. 0 adapts without the learned prior.
        data_term: "head" takes the learner's NLL as the first term, as the paper's experiments do;
            "energy" takes E_ω itself.
        samples: Draws of φ for the expectation, if the learner is stochastic.
    """

    steps: int = 100
    rate: float = 0.1
    latent_scale: float = 1.0
    weight_scale: float = 0.05
    input_scale: float = 0.1
    target_scale: float = 0.3
    prior_weight: float = 1.0
    data_term: str = "head"
    samples: int = 2

    def __post_init__(self) -> None:
        require_choice("adapt.data_term", self.data_term, ("head", "energy"))
        require_range("adapt", 1, samples=self.samples)
        require_range("adapt", 0, steps=self.steps, rate=self.rate, prior_weight=self.prior_weight)
        require_range("adapt", 0, latent_scale=self.latent_scale, weight_scale=self.weight_scale)
        require_range("adapt", 0, input_scale=self.input_scale, target_scale=self.target_scale)

    def latent_only(self, steps: int) -> "Adaptation":
        """The rule that lowers the Energy Sum itself, by moving φ alone."""
        return Adaptation(
            steps=steps,
            rate=self.rate,
            latent_scale=self.latent_scale,
            weight_scale=0.0,
            input_scale=0.0,
            target_scale=0.0,
            prior_weight=self.prior_weight,
            data_term="energy",
        )

    def fit(
        self,
        learner: Learner,
        ebml: EBML | None,
        params: Params,
        margin: ArrayLike,
        key: PRNGKeyArray,
        support: Points,
    ) -> tuple[Offsets, Warp]:
        """ζ for one task. Without energies this is fine-tuning on the support set's NLL."""

        def loss(variables: tuple[Offsets, Warp]) -> Scalar:
            offsets, warp = self.scaled(variables, learner.likelihood.continuous)
            states = learner.solutions(params.learner, key, warp.points(support), self.samples, offsets)
            energy = self.objective(learner, ebml, params, margin, Solution(states, warp), support)
            return energy + 0.5 * optax.tree.norm(variables, squared=True)

        start = learner.zero_offsets(params.learner), Warp.identity(support)
        return self.scaled(minimise(loss, start, self.steps, self.rate), learner.likelihood.continuous)

    def scaled(self, variables: tuple[Offsets, Warp], continuous: bool) -> tuple[Offsets, Warp]:
        offsets, warp = variables
        target_scale = self.target_scale if continuous else 0.0
        scales = self.input_scale, self.input_scale, target_scale, target_scale
        return (
            Offsets(
                optax.tree.scale(self.latent_scale, offsets.latent),
                optax.tree.scale(self.weight_scale, offsets.weights),
            ),
            Warp(*(scale * part for scale, part in zip(scales, warp, strict=True))),
        )

    def objective(
        self,
        learner: Learner,
        ebml: EBML | None,
        params: Params,
        margin: ArrayLike,
        solution: Solution,
        support: Points,
    ) -> Scalar:
        """Eq. 11 for the given solutions."""
        states, warp = solution
        if ebml is not None and self.data_term == "energy":
            # The Jacobian keeps this a density of the task's own columns, whatever the warp.
            log_jacobian = warp.y_log_scale.sum() - (warp.x_log_scale.sum() if ebml.data.joint else 0)
            data = ebml.energy_sum(learner, params, states, warp.points(support)).data + log_jacobian
        else:
            data = solution.predict(learner, params, support.x).nll(support.y).mean(0)
        if ebml is None:
            return support.sum(data)
        prior = jax.vmap(lambda latent: ebml.prior(params.prior_energy, latent))(states.latent)
        return support.sum(data) + self.prior_weight * jax.nn.relu(prior - margin).mean()


def minimise(loss: Callable[[PyTree], Scalar], start: PyTree, steps: int, rate: float) -> PyTree:
    """The best point that Adam visits, so the result is never worse than `start`, and never NaN."""
    optimizer = optax.flatten(optax.adam(optax.cosine_decay_schedule(rate, max(steps, 1)), b2=0.9))

    def step(_: int, carry: PyTree) -> PyTree:
        point, optimizer_state, best, lowest = carry
        value, slope = jax.value_and_grad(loss)(point)
        best, lowest = optax.tree.where(value < lowest, (point, value), (best, lowest))
        updates, optimizer_state = optimizer.update(slope, optimizer_state)
        return optax.apply_updates(point, updates), optimizer_state, best, lowest

    return jax.lax.fori_loop(0, steps + 1, step, (start, optimizer.init(start), start, jnp.inf))[2]
