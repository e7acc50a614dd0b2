"""The members that `Learner` had in version 0.1. Every registered learner gets them, so older ones work."""

import dataclasses
from typing import Any, ClassVar

import jax
from jaxtyping import Array

from ebml_jax.distributions import Distribution
from ebml_jax.learners.base import Learner, TaskState, Traits, fit_loss
from ebml_jax.networks.backbone import Backbone, Frozen
from ebml_jax.networks.conv4 import Conv4
from ebml_jax.settings import MOST_POINTS, derived
from ebml_jax.task import PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Released(Learner):
    bits: int = derived(0)
    frozen: Frozen | None = derived(None)
    conv: Conv4 = derived(Conv4())

    latent_is_set: ClassVar[bool] = False
    fine_tunes: ClassVar[bool] = False
    most_support: ClassVar[int] = MOST_POINTS
    reads_pixels: ClassVar[bool] = False
    unread_keys: ClassVar[tuple[str, ...]] = ()

    fit_loss = fit_loss

    def __post_init__(self) -> None:
        """The bundled learners had one, which a subclass may call."""

    @property
    def traits(self) -> Traits:
        backbones = (Backbone,) if self.reads_pixels else ()
        return Traits(
            self.latent_is_set, self.fine_tunes, self.most_support, False, backbones, self.unread_keys
        )

    def without_bits(self, x: Array) -> Array:
        return x[..., : x.shape[-1] - self.bits]

    def view(self, params: PyTree, state: TaskState, x: Array) -> Array:
        return self.without_bits(x)

    def predict_each(self, params: PyTree, states: TaskState, x: Array) -> Distribution:
        return jax.vmap(lambda state: self.predict(params, state, x))(states)


def with_released_members(learner: type[Learner]) -> type[Learner]:
    """They come after the class's own, so it may override them and call them through `super`."""
    if issubclass(learner, Released):
        return learner
    joined: Any = type(learner.__name__, (learner, Released), {"__doc__": learner.__doc__})
    return dataclasses.dataclass(frozen=True, kw_only=True)(joined)
