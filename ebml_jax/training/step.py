"""The pure training step, and the compiled program that takes many of them on a mesh."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from ebml_jax.data import Source
from ebml_jax.energy.ebml import Params
from ebml_jax.energy.prior import Chain
from ebml_jax.inference.method import Losses, Method
from ebml_jax.numerics.keys import from_words
from ebml_jax.task import Key, PyTree, Scalar
from ebml_jax.training.mesh import TASKS, place
from ebml_jax.training.runtime import Runtime
from ebml_jax.training.settings import Training

EXPLODED_LOSS = 1e6
"""Data are standardised, so a loss of this size is as bad a sign as NaN."""
PATIENCE = 50
"""Training has diverged once bad steps outnumber good ones by this many."""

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

        def init(key: Array, source: Source) -> TrainState:
            return self.init(from_words(key), source)

        # This runs once, and optimising its many random generators would take seconds.
        compiled = jax.jit(init, compiler_options={"xla_backend_optimization_level": 0})
        return jax.device_get(compiled(*place(self.mesh, (jax.random.key_data(key), source))))

    def task_losses(self, params: Params, source: Source, key: Key, chain: Chain) -> tuple[Losses, Chain]:
        task_key, loss_key = jax.random.split(key)
        # Without the barrier XLA draws the task again for each hidden unit that reads it.
        task = jax.lax.optimization_barrier(source.sample(task_key))
        return self.method.losses(params, loss_key, task, chain)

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
            gradient, (losses, moved) = jax.grad(loss, has_aux=True)(params)
        new_chains = None if chains is None else jnp.zeros_like(chains).at[tasks].set(moved, mode="drop")
        return gradient, losses, new_chains

    def gradient(self, params: Params, source: Source, key: Key, chains: Chain) -> Sums:
        """Sums `partial_gradient` over this device's micro-batches, then over devices."""
        share = -(-self.settings.batch_size // self.mesh.size)
        rounds = -(-share // self.runtime.tasks_at_once())
        size = -(-share // rounds)
        tasks = jnp.arange(rounds * size).reshape(rounds, size) + jax.lax.axis_index(TASKS) * rounds * size
        part = jax.jit(functools.partial(self.partial_gradient, params, source, key, chains))
        if rounds == 1:
            total = part(tasks[0])
        else:
            zeros = optax.tree.zeros_like(jax.eval_shape(part, tasks[0]))
            total, _ = jax.lax.scan(lambda total, row: (optax.tree.add(total, part(row)), None), zeros, tasks)
        if self.mesh.size == 1:
            return total
        flat, unflatten = ravel_pytree(total)
        return unflatten(jax.lax.psum(flat, TASKS))

    def update(self, state: TrainState, gradient: Params, steps: Count) -> tuple[Params, Params]:
        """New parameters and optimizer states: each of ψ, ω and λ goes through its own optimizer."""
        factor = self.settings.rate_factor(state.step, steps)

        def group(
            optimizer: optax.GradientTransformation, params: PyTree, slope: PyTree, old: PyTree
        ) -> PyTree:
            if not params:
                return params, old
            updates, new = optimizer.update(slope, old, params)
            return optax.tree.add_scale(params, factor, updates), new

        groups = map(group, self.settings.optimizers(), state.params, gradient, state.optimizer_states)
        params, states = zip(*groups, strict=True)
        return Params(*params), Params(*states)

    def step(self, state: TrainState, source: Source, steps: Count) -> TrainState:
        """One update, out of `steps` in all. One that is not finite changes nothing but the counters."""
        key = jax.random.fold_in(from_words(state.key), state.step)
        slot = 0 if state.chains is None else state.step % len(state.chains)
        chains = None if state.chains is None else state.chains[slot]
        gradient, losses, chains = self.gradient(state.params, source, key, chains)
        loss = jnp.abs(jnp.stack(list(losses.values()))).sum()
        finite = jnp.isfinite(loss + jnp.square(ravel_pytree(gradient)[0]).sum())

        def updated() -> TrainState:
            params, states = self.update(state, gradient, steps)
            moved = None if state.chains is None else state.chains.at[slot].set(chains)
            sums = optax.tree.add(state.loss_sums, {**losses, "updates": 1.0})
            return state._replace(params=params, optimizer_states=states, chains=moved, loss_sums=sums)

        trouble = jnp.maximum(state.trouble + jnp.where(finite & (loss < EXPLODED_LOSS), -1, 1), 0)
        new = jax.lax.cond(finite, updated, lambda: state)
        return new._replace(step=state.step + 1, skipped=state.skipped + ~finite, trouble=trouble)

    @functools.cached_property
    def advance(self) -> jax.stages.Wrapped:
        """(state, source, until, steps) → the state at `until`, or where it diverged, in one dispatch."""

        def run(state: TrainState, source: Source, until: Count, steps: Count) -> TrainState:
            def goes_on(state: TrainState) -> Array:
                return (state.step < until) & (state.trouble < PATIENCE)

            return jax.lax.while_loop(goes_on, lambda state: self.step(state, source, steps), state)

        # With check_vma, JAX would sum each inner-loop gradient over devices, and tasks would mix.
        whole = PartitionSpec()
        return jax.jit(jax.shard_map(run, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False))
