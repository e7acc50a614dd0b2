"""The pure training step, and the compiled program that takes many of them on a mesh."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from ebml_jax.data import Source
from ebml_jax.energy.method import CHAIN, Losses, Method
from ebml_jax.energy.params import Params
from ebml_jax.energy.prior import Chain
from ebml_jax.numerics.backends import forms
from ebml_jax.numerics.compiling import hasty, usual
from ebml_jax.numerics.keys import from_words
from ebml_jax.numerics.products import with_plain_products
from ebml_jax.task import Key, PyTree, Scalar
from ebml_jax.training.mesh import TASKS, place
from ebml_jax.training.runtime import Runtime
from ebml_jax.training.settings import Training

EXPLODED_LOSS = 1e6
"""Data are standardised, so a loss of this size is as bad a sign as NaN."""
PATIENCE = 50
"""Training has diverged once bad steps outnumber good ones by this many."""
FULL_RATES = Params(1.0, 1.0, 1.0)

Count = Int[Array, ""]
Sums = tuple[Params, Losses, Chain]
"""Over tasks: the gradient, the losses and the new chains."""


class TrainState(NamedTuple):
    """Everything that the next step depends on."""

    step: Count
    key: UInt32[Array, " key"]
    params: Params
    optimizer_states: Params
    chains: Float[Array, "slots batch latent"] | None
    """Persistent prior chains. Step t continues slot t mod `slots`."""
    loss_sums: Losses
    """Sums over the updates since the last validation, whose number is under "updates"."""
    skipped: Count
    """Updates that were not finite."""
    trouble: Count
    """Up by one for each bad step, and down by one, as far as zero, for each good one."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Meta-training as pure functions. Task i of step t depends on (key, t, i) alone, on any mesh."""

    method: Method
    settings: Training
    mesh: Mesh
    runtime: Runtime = Runtime()

    @property
    def share(self) -> int:
        """A device's tasks in one step."""
        return -(-self.settings.batch_size // self.mesh.shape[TASKS])

    def init(self, key: Key, source: Source) -> TrainState:
        init_key, steps_key = jax.random.split(key)
        task = source.sample(init_key)
        params = self.method.init(init_key, task)
        optimizers = zip(self.settings.optimizers(), params, strict=True)
        states = Params(*(optimizer.init(group) if group else () for optimizer, group in optimizers))
        chains = self.method.new_chains(params, init_key, task, self.settings.batch_size)
        sums = dict.fromkeys([*self.method.loss_names, "updates"], jnp.zeros(()))
        zero = jnp.zeros((), int)
        return TrainState(zero, jax.random.key_data(steps_key), params, states, chains, sums, zero, zero)

    def start(self, key: Key, source: Source) -> TrainState:
        """`init`, compiled, with its result on the host."""
        return jax.device_get(self._start(*place(self.mesh, (jax.random.key_data(key), source))))

    @functools.cached_property
    def _start(self) -> jax.stages.Wrapped:
        # This runs once, and optimising its many random generators would take seconds.
        return jax.jit(lambda words, source: self.init(from_words(words), source), compiler_options=hasty())

    def task_losses(self, params: Params, source: Source, key: Key, chain: Chain) -> tuple[Losses, Chain]:
        task_key, loss_key = jax.random.split(key)
        # Without the barrier XLA draws the task again for each hidden unit that reads it.
        task = jax.lax.optimization_barrier(source.sample(task_key))
        _, parts = self.method.loss(params, loss_key, task, chain)
        return {name: parts[name] for name in self.method.loss_names}, parts.get(CHAIN)

    def partial_gradient(self, params: Params, source: Source, key: Key, chains: Chain, tasks: Array) -> Sums:
        """What the tasks with these numbers add to the batch's gradient, losses and new chains."""
        batch_size = self.settings.batch_size
        real = tasks < batch_size
        # A number past the batch only fills a device: it repeats the last task, with no weight.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.minimum(tasks, batch_size - 1))

        def loss(params: Params) -> tuple[Scalar, PyTree]:
            own = None if chains is None else chains[tasks]
            losses, moved = jax.vmap(self.task_losses, (None, None, 0, 0))(params, source, keys, own)
            means = {name: (values * real).sum() / batch_size for name, values in losses.items()}
            return jnp.stack(list(means.values())).sum(), (means, moved)

        with self.runtime.products():
            gradient, (losses, moved) = with_plain_products(jax.grad(loss, has_aux=True))(params)
        new_chains = None if chains is None else jnp.zeros_like(chains).at[tasks].set(moved, mode="drop")
        return gradient, losses, new_chains

    def tasks_at_once(self, key: Key, source: Source, params: Params, chains: Chain = None) -> int:
        """The micro-batch. Its arrays should fit a cache, but not be smaller than the sum that it adds to."""
        most = self.runtime.tasks_at_once()
        if not forms().cache_numbers:
            return most
        one_task = jax.make_jaxpr(self.task_losses)(
            params, source, key, None if chains is None else chains[0]
        )
        largest = max(math.prod(result.aval.shape) for step in one_task.eqns for result in step.outvars)
        gradient_size = sum(leaf.size for leaf in jax.tree.leaves(params))
        return min(max(max(forms().cache_numbers, gradient_size) // largest, 1), most)

    def own_gradient(self, key: Key, source: Source, params: Params, chains: Chain) -> Sums:
        """Sums `partial_gradient` over this device's micro-batches."""
        rounds = -(-self.share // self.tasks_at_once(key, source, params, chains))
        size = -(-self.share // rounds)
        tasks = jnp.arange(rounds * size).reshape(rounds, size) + jax.lax.axis_index(TASKS) * rounds * size
        part = jax.jit(functools.partial(self.partial_gradient, params, source, key, chains))
        if rounds == 1:
            return part(tasks[0])
        zeros = optax.tree.zeros_like(jax.eval_shape(part, tasks[0]))
        return jax.lax.scan(lambda total, row: (optax.tree.add(total, part(row)), None), zeros, tasks)[0]

    def quicker(self, key: Key, source: Source, params: Params) -> "Trainer | None":
        """With the learner's `quicker_form`. Without a real branch, as under a vmap, both forms would run."""
        if not forms().branches:
            return None
        learner = self.method.learner.quicker_form(params.learner, key, jax.eval_shape(source.sample, key))
        if learner is None:
            return None
        return dataclasses.replace(self, method=dataclasses.replace(self.method, learner=learner))

    def gradient(self, key: Key, source: Source, params: Params, chains: Chain) -> Sums:
        """Sums over the devices. One on which the quicker form fails does its share again in full."""
        in_full = functools.partial(self.own_gradient, key, source, params, chains)
        if quicker := self.quicker(key, source, params):
            tried = gradient, losses, _ = quicker.own_gradient(key, source, params, chains)
            failed = jnp.isnan(ravel_pytree((gradient, losses))[0]).any()
            total = jax.lax.cond(failed, in_full, lambda: tried)
        else:
            total = in_full()
        if self.mesh.shape[TASKS] == 1:
            return total
        flat, unflatten = ravel_pytree(total)
        return unflatten(jax.lax.psum(flat, TASKS))

    def update(
        self, factors: Params, params: Params, states: Params, gradient: Params
    ) -> tuple[Params, Params]:
        """New parameters and optimizer states: each of ψ, ω and λ goes through its own optimizer."""

        def group(
            optimizer: optax.GradientTransformation,
            factor: Scalar,
            params: PyTree,
            slope: PyTree,
            old: PyTree,
        ) -> PyTree:
            if not params:
                return params, old
            updates, new = optimizer.update(slope, old, params)
            return optax.tree.add_scale(params, factor, updates), new

        groups = map(group, self.settings.optimizers(), factors, params, gradient, states)
        new_params, new_states = zip(*groups, strict=True)
        return Params(*new_params), Params(*new_states)

    def step(
        self, state: TrainState, source: Source, steps: Count, scales: Params = FULL_RATES
    ) -> TrainState:
        """One update, out of `steps` in all. One that is not finite changes nothing but the counters.

        `scales` are factors on the rates of ψ, ω and λ.
        """
        key = jax.random.fold_in(from_words(state.key), state.step)
        slot = None if state.chains is None else state.step % len(state.chains)
        chains = None if state.chains is None else state.chains[slot]
        gradient, losses, chains = self.gradient(key, source, state.params, chains)
        loss = jnp.abs(jnp.stack(list(losses.values()))).sum()
        finite = jnp.isfinite(loss + jnp.square(ravel_pytree(gradient)[0]).sum())

        def updated() -> TrainState:
            factors = optax.tree.scale(self.settings.rate_factor(state.step, steps), scales)
            params, states = self.update(factors, state.params, state.optimizer_states, gradient)
            moved = None if state.chains is None else state.chains.at[slot].set(chains)
            sums = optax.tree.add(state.loss_sums, {**losses, "updates": 1.0})
            return state._replace(params=params, optimizer_states=states, chains=moved, loss_sums=sums)

        trouble = jnp.maximum(state.trouble + jnp.where(finite & (loss < EXPLODED_LOSS), -1, 1), 0)
        if forms().branches:
            new = jax.lax.cond(finite, updated, lambda: state)
        else:
            new = optax.tree.where(finite, updated(), state)
        return new._replace(step=state.step + 1, skipped=state.skipped + ~finite, trouble=trouble)

    def run(
        self, state: TrainState, source: Source, until: Count, steps: Count, scales: Params = FULL_RATES
    ) -> TrainState:
        """The state at step `until`, or where it diverged."""

        def goes_on(state: TrainState) -> Array:
            return (state.step < until) & (state.trouble < PATIENCE)

        def step(state: TrainState) -> TrainState:
            return self.step(state, source, steps, scales)

        def turn(state: TrainState) -> TrainState:
            def step_if_due(_: Array, state: TrainState) -> TrainState:
                return optax.tree.where(goes_on(state), step(state), state)

            return jax.lax.fori_loop(0, forms().steps_per_turn, step_if_due, state)

        return jax.lax.while_loop(goes_on, turn if forms().steps_per_turn > 1 else step, state)

    @functools.cached_property
    def advance(self) -> jax.stages.Wrapped:
        """`run` on the mesh, in one dispatch."""
        # With check_vma, JAX would sum each inner-loop gradient over devices, and tasks would mix.
        whole = PartitionSpec()
        sharded = jax.shard_map(self.run, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False)
        return jax.jit(sharded, compiler_options=usual())
