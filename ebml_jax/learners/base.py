"""The protocol that every meta-learner follows."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.distributions import Distribution, Gaussian, Likelihood
from ebml_jax.errors import UserError, require_range
from ebml_jax.networks.conv4 import Conv4
from ebml_jax.networks.resnet import ResNet
from ebml_jax.task import MOST_POINTS, Points, PyTree, Scalar, Task

CONV4 = Conv4()


class TaskState(NamedTuple):
    """What a learner inferred from a support set: one solution of the task."""

    latent: Float[Array, " latent"]
    """φ, the only part that the energies see."""
    weights: PyTree = None
    """Whatever else `predict` needs."""
    entropy: Scalar | float = 0.0
    """H(q(φ | support)); zero for a point estimate."""


class Offsets(NamedTuple):
    """The learner's share of ζ (EBML Eq. 11). Zeros leave the learner as it was trained."""

    latent: PyTree
    """Moves φ."""
    weights: PyTree = None
    """Moves anything else."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner(abc.ABC):
    """A few pure functions of one task. Its fields are the keys of the config section `learner`.

    Attributes:
        bits: How many inputs, at the end of x, are a molecule's fingerprint. It comes from the data.
        frozen: The pretrained backbone for pixels, if there is one. It comes from the data too.
        conv: Or else the backbone that is trained with the learner.
    """

    likelihood: Likelihood = Likelihood()
    bits: int = 0
    frozen: ResNet | None = None
    conv: Conv4 = CONV4

    latent_is_set: ClassVar[bool] = False
    """Whether φ is a set of class prototypes, (classes, features), with zeros for an absent class."""
    unread_keys: ClassVar[tuple[str, ...]] = ()
    """Config keys that would have no effect on it, which its configs leave out."""

    @property
    def reads_pixels(self) -> bool:
        """A learner that does not is given a backbone's features in their place."""
        return False

    @property
    def fine_tunes(self) -> bool:
        """Whether its own solution is already the result of adaptation, without the prior."""
        return False

    @property
    def most_support(self) -> int:
        """A larger support set is sampled down to this size."""
        return MOST_POINTS

    @property
    def stochastic(self) -> bool:
        """Whether `infer` depends on its key."""
        return False

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray, task: Task) -> PyTree:
        """The meta-parameters ψ, for tasks with this one's columns."""

    @abc.abstractmethod
    def infer(
        self, params: PyTree, key: PRNGKeyArray, support: Points, offsets: Offsets | None = None
    ) -> TaskState:
        """Draws one solution from q(φ | support), moved by `offsets` if there are any."""

    @abc.abstractmethod
    def predict(self, params: PyTree, state: TaskState, x: Float[Array, "points inputs"]) -> Distribution:
        """The distribution of y at each x. No row may depend on another."""

    @abc.abstractmethod
    def zero_offsets(self, params: PyTree, support: Points) -> Offsets:
        """Says, by its shapes, what adaptation may move."""

    def loss(self, params: PyTree, key: PRNGKeyArray, task: Task) -> tuple[Scalar, TaskState]:
        """The meta-training loss per point, and a solution inferred from the support set alone."""
        state = self.infer(params, key, task.support)
        return self.fit_loss(params, state, task.query), state

    def predict_left_out(self, params: PyTree, state: TaskState, x: Array, places: Array) -> Distribution:
        """`predict` at the task's own points: `places` index the support set, or go past it for queries.

        A learner that fits its support set closely should predict each of those points from the others.
        """
        return self.predict(params, state, x)

    def view(self, params: PyTree, state: TaskState, x: Array) -> Float[Array, "points features"]:
        """The inputs as the data energy models them."""
        return self.without_bits(x)

    def without_bits(self, x: Array) -> Array:
        return x[..., : x.shape[-1] - self.bits]

    def embeddings(self, params: PyTree, state: TaskState) -> dict[str, Array]:
        """Named vectors of a task, other than φ, that the report should map."""
        return {}

    def solutions(
        self, params: PyTree, key: PRNGKeyArray, support: Points, count: int, offsets: Offsets | None = None
    ) -> TaskState:
        """Solutions along a leading axis: `count` draws, or the only one of a deterministic learner."""
        keys = jax.random.split(key, count if self.stochastic else 1)
        return jax.vmap(lambda key: self.infer(params, key, support, offsets))(keys)

    def predict_each(self, params: PyTree, states: TaskState, x: Array) -> Distribution:
        """`predict` for each of `solutions`."""
        return jax.vmap(lambda state: self.predict(params, state, x))(states)

    def fit_loss(self, params: PyTree, state: TaskState, points: Points) -> Scalar:
        predicted = self.predict(params, state, points.x)
        return points.mean(self.likelihood.training_loss(predicted, points.y))


def latent_gaussian(outputs: Float[Array, "*sets statistics"], min_std: float) -> Gaussian:
    """Reads an encoder's outputs as a mean and a standard deviation of at least `min_std`."""
    mean, raw_std = jnp.split(outputs, 2, axis=-1)
    return Gaussian(mean, min_std + (1 - min_std) * jax.nn.softplus(raw_std - 1))


def support_and_all(task: Task) -> Array:
    """Two masks over `task.points`: the support set, and every point."""
    support_only = jnp.concatenate([task.support.mask, jnp.zeros_like(task.query.mask)])
    return jnp.stack([support_only, task.points.mask])


def require_layers(section: str, **layers: tuple[int, ...]) -> None:
    for name, widths in layers.items():
        if not widths:
            raise UserError(f"{section}.{name} is empty; give at least one layer, such as (64,).")
        require_range(section, 1, 65536, **{f"{name}[{index}]": width for index, width in enumerate(widths)})
