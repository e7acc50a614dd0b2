"""Images as features, and a wrapper that lets a learner of vectors work on images."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ebml_jax.distributions import Distribution
from ebml_jax.learners.base import Learner, Offsets, TaskState
from ebml_jax.networks.mlp import Film, apply, initialize
from ebml_jax.networks.resnet import resnet_features
from ebml_jax.task import Points, PyTree, Scalar, Task, are_pixels


def init_backbone(learner: Learner, key: PRNGKeyArray, x: Array) -> PyTree:
    """Conv4's parameters under "backbone", unless there is a frozen backbone or no need of one."""
    if learner.frozen is not None or not are_pixels(x):
        return {}
    return {"backbone": initialize(learner.conv, key, x)}


def embed(
    learner: Learner, params: PyTree, x: Array, adapters: list[Array] | None = None, film: Film | None = None
) -> Float[Array, "points features"]:
    """Pixels go through the backbone. Anything else is features already."""
    if not are_pixels(x):
        return x.astype(jnp.float32)
    if learner.frozen is not None:
        return resnet_features(learner.frozen.weights, x, adapters, film)
    return apply(learner.conv, params["backbone"], x, film)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embedded(Learner):
    """`inner` on a backbone's features. Conv4 is meta-trained, and stays as it is within a task."""

    inner: Learner

    @staticmethod
    def around(inner: Learner) -> "Embedded":
        shared = {field.name: getattr(inner, field.name) for field in dataclasses.fields(Learner)}
        return Embedded(inner=inner, **shared)

    @property
    def stochastic(self) -> bool:
        return self.inner.stochastic

    @property
    def reads_pixels(self) -> bool:
        return True

    def embedded(self, params: PyTree, points: Points) -> Points:
        return points._replace(x=embed(self, params, points.x))

    def embedded_task(self, params: PyTree, task: Task) -> Task:
        return task._replace(
            support=self.embedded(params, task.support), query=self.embedded(params, task.query)
        )

    def init(self, key: PRNGKeyArray, task: Task) -> PyTree:
        backbone_key, inner_key = jax.random.split(key)
        params = init_backbone(self, backbone_key, task.support.x)
        return params | {"inner": self.inner.init(inner_key, self.embedded_task(params, task))}

    def infer(
        self, params: PyTree, key: PRNGKeyArray, support: Points, offsets: Offsets | None = None
    ) -> TaskState:
        return self.inner.infer(params["inner"], key, self.embedded(params, support), offsets)

    def solutions(
        self, params: PyTree, key: PRNGKeyArray, support: Points, count: int, offsets: Offsets | None = None
    ) -> TaskState:
        return self.inner.solutions(params["inner"], key, self.embedded(params, support), count, offsets)

    def predict(self, params: PyTree, state: TaskState, x: Array) -> Distribution:
        return self.inner.predict(params["inner"], state, embed(self, params, x))

    def predict_left_out(self, params: PyTree, state: TaskState, x: Array, places: Array) -> Distribution:
        return self.inner.predict_left_out(params["inner"], state, embed(self, params, x), places)

    def view(self, params: PyTree, state: TaskState, x: Array) -> Array:
        return embed(self, params, x)

    def zero_offsets(self, params: PyTree, support: Points) -> Offsets:
        return self.inner.zero_offsets(params["inner"], self.embedded(params, support))

    def loss(self, params: PyTree, key: PRNGKeyArray, task: Task) -> tuple[Scalar, TaskState]:
        return self.inner.loss(params["inner"], key, self.embedded_task(params, task))

    def embeddings(self, params: PyTree, state: TaskState) -> dict[str, Array]:
        return self.inner.embeddings(params["inner"], state)
