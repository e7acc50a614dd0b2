"""Meta-SGD (Li et al., 2017): MAML that also learns an inner rate for each weight."""

import dataclasses

import optax

from ebml_jax.learners.base import Offsets, TaskState
from ebml_jax.learners.maml import MAML
from ebml_jax.task import Key, Points, PyTree, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class MetaSGD(MAML):
    """θ ← θ − α ⊙ ∇L. α starts at `inner.rate` and is unconstrained."""

    def init(self, key: Key, task: Task) -> PyTree:
        start = self.init_weights(key, task)
        return {"start": start, "rates": optax.tree.full_like(start, self.inner.rate)}

    def solve(
        self, params: PyTree, key: Key, support: Points, offsets: Offsets | None, training: bool
    ) -> TaskState:
        return self.head_state(self.fine_tune(params["start"], support, training, params["rates"]), offsets)
