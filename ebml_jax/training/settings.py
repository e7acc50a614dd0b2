"""The settings of meta-training, and the optimizers that they describe."""

import dataclasses
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ebml_jax.energy.params import Params
from ebml_jax.settings import Natural, NonNegative, Range, Share
from ebml_jax.task import PyTree, Scalar

MOST_TASKS = 2**24
NEWTON_SCHULZ_STEPS = 3
"""Muon usually takes five. On networks this small, three learn as fast and cost less."""
NARROWEST_MUON_MATRIX = 8
"""Input and output layers are narrower. Orthogonalising them costs time and gains nothing."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """How one group of parameters is updated (config sections `train.learner`, `train.data_energy`, ...).

    Attributes:
        kind: "adam", or "muon", which orthogonalises the update of each matrix and leaves the rest to Adam.
        rate: The peak learning rate.
        weight_decay: Decoupled, as in AdamW. Muon applies it to its own matrices only.
        clip: The largest norm of the group's gradient; 0 for no clipping.
    """

    kind: Literal["adam", "muon"] = "adam"
    rate: NonNegative = 3e-3
    weight_decay: NonNegative = 0.0
    clip: NonNegative = 1.0

    def build(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.clip) if self.clip else optax.identity()
        decay = self.weight_decay
        if self.kind == "muon":
            rule: Any = {"consistent_rms": 0.2, "muon_weight_dimension_numbers": _wide_matrices}
            muon = optax.contrib.muon(self.rate, ns_steps=NEWTON_SCHULZ_STEPS, weight_decay=decay, **rule)
            return optax.chain(clip, muon)
        # One flat vector costs a few operations per step, and a tree a few per array.
        return optax.flatten(optax.chain(clip, optax.adamw(self.rate, b2=0.99, weight_decay=decay)))


def _wide_matrices(params: PyTree) -> PyTree:
    def axes(path: tuple, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        wide = getattr(path[-1], "key", None) == "kernel" and min(leaf.shape[-2:]) >= NARROWEST_MUON_MATRIX
        return optax.contrib.MuonDimensionNumbers(-2, -1) if wide else None

    return jax.tree.map_with_path(axes, params)


@dataclasses.dataclass(frozen=True)
class Training:
    """The config section `train`.

    Attributes:
        steps: Updates in all; 0 for a number that suits the size of a table. Raising it continues a run.
        batch_size: Tasks per step, over all devices.
        checkpoint_every: Steps between checkpoints.
        validate_every: Steps between validations, which are also the points of the training curves.
        validation_tasks: Tasks in each validation.
        keep: Which parameters become the model: the "last", or the "best" on validation tasks.
        criterion: What is best: the lowest "error", or the lowest "nll". Pixels and classes have only
            the second, their cross-entropy.
        patience: Stop after this many validations without a new best; 0 for never.
        warmup: Steps over which the rates rise from zero.
        decay_share: The last share of the steps, over which the rates fall to zero in a straight line.
        learner: The optimizer of ψ.
        data_energy: The optimizer of ω.
        prior_energy: The optimizer of λ.
    """

    steps: Annotated[int, Range(0, 2**31 - 1)] = 10_000
    batch_size: Annotated[int, Range(1, MOST_TASKS)] = 32
    checkpoint_every: Annotated[int, Range(1, 2**31 - 1)] = 5_000
    validate_every: Annotated[int, Range(1, 2**31 - 1)] = 1_000
    validation_tasks: Annotated[int, Range(1, MOST_TASKS)] = 256
    keep: Literal["last", "best"] = "last"
    criterion: Literal["error", "nll"] = "error"
    patience: Natural = 0
    warmup: Natural = 100
    decay_share: Share = 0.7
    learner: Optimizer = Optimizer()
    data_energy: Optimizer = Optimizer(rate=5e-3)
    prior_energy: Optimizer = Optimizer(rate=0.01)

    def optimizers(self) -> Params:
        return Params(self.learner.build(), self.data_energy.build(), self.prior_energy.build())

    def rate_factor(self, step: Array, steps: Array) -> Scalar:
        """The share of the peak rates at `step` of `steps`."""
        rising = (step + 1) / (self.warmup + 1)
        falling = (steps - step) / jnp.maximum(self.decay_share * steps, 1)
        return jnp.minimum(jnp.minimum(rising, falling), 1)


def steps_for(rows: int) -> int:
    """From 300 steps for a small table to 6,000 for one of 430,000 rows."""
    return 100 * min(max(round(rows**0.5 / 11), 3), 60)
