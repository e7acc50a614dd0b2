"""Several runs of one trainer in one compiled program, each with its own seed and learning rates."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from ebml_jax.data import Source
from ebml_jax.energy.params import Params
from ebml_jax.numerics.backends import forms
from ebml_jax.numerics.compiling import usual
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import PyTree
from ebml_jax.training.mesh import MEMBERS, TASKS, place
from ebml_jax.training.step import FULL_RATES, Count, Trainer, TrainState


class Together:
    """Members are spread over the devices, and share nothing but the source of their tasks.

    Devices that are left over split each member's batch, as they would in a run of its own.
    """

    def __init__(self, trainer: Trainer, count: int, scales: Sequence[Params] = ()) -> None:
        """`scales` gives each member's factors on the trainer's three rates."""
        devices = trainer.mesh.devices
        self.mesh = Mesh(devices.reshape(math.gcd(count, devices.size), -1), (MEMBERS, TASKS))
        self._trainer, self._count = dataclasses.replace(trainer, mesh=self.mesh), count
        self._scales = self.stack(jax.tree.map(np.float32, list(scales) or [FULL_RATES] * count))

    def stack(self, trees: Sequence[PyTree]) -> PyTree:
        return place(self.mesh, jax.tree.map(lambda *leaves: np.stack(leaves), *trees), MEMBERS)

    def unstack(self, states: TrainState) -> list[TrainState]:
        states = jax.device_get(states)
        return [jax.tree.map(operator.itemgetter(number), states) for number in range(self._count)]

    def advance(self, states: TrainState, source: Source, until: ArrayLike, steps: int) -> TrainState:
        """`Trainer.advance` for each member. `until` is one step, or one for each."""
        limits = np.full(self._count, until, np.int32)
        own = place(self.mesh, (states, limits, self._scales), MEMBERS)
        return self._advance(own, *place(self.mesh, (source, np.int32(steps))))

    def _members_at_once(self, states: TrainState, source: Source) -> int:
        """One, if the user or the size of a task limits the micro-batch, or a step needs a real branch."""
        trainer, most = self._trainer, self._trainer.runtime.tasks_at_once()
        params = jax.tree.map(operator.itemgetter(0), states.params)
        work = new_key(0), source, params
        if trainer.runtime.micro_batch or trainer.quicker(*work) or trainer.tasks_at_once(*work) < most:
            return 1
        room = max(forms().tasks_of_members // min(trainer.share, most), 1)
        # A remainder would be compiled a second time.
        return max(size for size in range(1, room + 1) if len(states.step) % size == 0)

    @functools.cached_property
    def _advance(self) -> jax.stages.Wrapped:
        trainer = self._trainer

        def run(own: tuple[TrainState, Count, Params], source: Source, steps: Count) -> TrainState:
            def member(each: tuple[TrainState, Count, Params]) -> TrainState:
                state, until, scales = each
                return trainer.run(state, source, until, steps, scales)

            at_once = self._members_at_once(own[0], source)
            return jax.lax.map(member, own, batch_size=at_once if at_once > 1 else None)

        split, whole = PartitionSpec(MEMBERS), PartitionSpec()
        specs: Any = {"in_specs": (split, whole, whole), "out_specs": split}
        sharded = jax.shard_map(run, mesh=self.mesh, check_vma=False, **specs)
        # The leader writes every member's folder, so every process gets every state.
        return jax.jit(sharded, out_shardings=NamedSharding(self.mesh, whole), compiler_options=usual())
