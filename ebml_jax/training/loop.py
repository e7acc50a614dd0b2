"""The loop around the compiled steps: resuming, validating, saving and stopping."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable

import jax
import numpy as np
from etils import epath
from jaxtyping import PRNGKeyArray

from ebml_jax.data import Source
from ebml_jax.energy.ebml import Params
from ebml_jax.errors import Stopped, UserError
from ebml_jax.keys import new_key
from ebml_jax.method import Trained
from ebml_jax.training.checkpoints import Checkpoint, Checkpoints, History
from ebml_jax.training.mesh import TaskMap, from_leader, is_leader, largest_anywhere, on_leader, place
from ebml_jax.training.progress import Progress
from ebml_jax.training.signals import deferred_signals
from ebml_jax.training.step import PATIENCE, Trainer, TrainState

DISPATCH_SECONDS = 0.5
"""Long enough to hide the host's work, and short enough to answer a signal at once."""
MARGIN_TASKS = 512
MOST_TROUBLE_SAVED = 5
"""A state with more recent bad steps than this may be diverging, and must not replace a good checkpoint."""
PROFILED_STEPS = 5

Validate = Callable[[Trained], dict[str, float]]
"""Figures from validation tasks. `train.keep="best"` looks for the lowest of the first one."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Loop:
    """One run of meta-training in `folder`. Every process must call `run`."""

    trainer: Trainer
    source: Source
    validate: Validate
    folder: epath.Path

    def __post_init__(self) -> None:
        self.settings = self.trainer.settings
        self.checkpoints = Checkpoints(self.folder / "checkpoints")
        self.source = place(self.trainer.mesh, self.source)
        self.history: History = []
        self.best: Trained | None = None
        self.saved_step = 0

    def run(self, key: PRNGKeyArray) -> Checkpoint:
        """Trains from the last checkpoint, or from `key`, up to `train.steps`."""
        with deferred_signals() as signals:
            state = self.resume(key)
            if state.step < self.settings.steps:
                progress = Progress(self.folder, int(state.step), self.settings.steps)
                with contextlib.closing(progress):
                    state = self.train(state, progress, signals)
            if stop := largest_anywhere(max(signals, default=0))[0]:
                raise Stopped(self.saved_step, stop)
        return Checkpoint(state, self.model(state), self.history)

    def resume(self, key: PRNGKeyArray) -> TrainState:
        template = jax.eval_shape(self.trainer.init, key, self.source)
        found = on_leader(lambda: self.checkpoints.restore(template))
        if not largest_anywhere(found is not None)[0]:
            return self.trainer.start(key, self.source)
        blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template)
        found = found or Checkpoint(blank, Trained(blank.params, np.zeros((), np.float32)), [])
        state, model = from_leader((found.state, found.model))
        # Only the leader has the history, so it alone decides which parameters are the best.
        self.history, self.saved_step = found.history, int(state.step)
        self.best = model if self.settings.keep == "best" else None
        _log.info("Resuming from step %s.", f"{self.saved_step:,}")
        return state

    def train(self, state: TrainState, progress: Progress, signals: list[int]) -> TrainState:
        settings, step, stride = self.settings, int(state.step), 1
        profile = self.trainer.runtime.profile
        while step < settings.steps:
            validation = min(_next_multiple(step, settings.validate_every), settings.steps)
            checkpoint = min(_next_multiple(step, settings.checkpoint_every), settings.steps)
            until, began = min(step + stride, validation, checkpoint), time.perf_counter()
            state = self.advance(state, until)
            pace = (until - step) / (time.perf_counter() - began)
            if profile:
                self.profile(state)
                profile = False
            step = int(state.step)
            progress.reach(step)
            self.require_stable(state)
            if step == validation:
                state = self.record(state, progress)
            stride, stop = largest_anywhere(math.ceil(DISPATCH_SECONDS * pace), max(signals, default=0))
            if step == checkpoint or stop:
                self.save(state)
            if stop:
                raise Stopped(self.saved_step, stop)
        return state

    def advance(self, state: TrainState, until: int) -> TrainState:
        arguments = place(
            self.trainer.mesh, (state, self.source, np.int32(until), np.int32(self.settings.steps))
        )
        return jax.block_until_ready(self.trainer.advance(*arguments))

    def profile(self, state: TrainState) -> None:
        """Traces a few steps, whose result is dropped."""
        with jax.profiler.trace(str(self.folder / "profile")) if is_leader() else contextlib.nullcontext():
            self.advance(state, int(state.step) + PROFILED_STEPS)

    def require_stable(self, state: TrainState) -> None:
        step, trouble = int(state.step), int(state.trouble)
        # A run that is too short to exhaust the patience has still failed if it ends in trouble.
        if trouble < PATIENCE and not (
            step == self.settings.steps and trouble > min(MOST_TROUBLE_SAVED, step // 2)
        ):
            return
        kept = f"The checkpoint of step {self.saved_step:,} is kept. " if self.saved_step else ""
        raise UserError(
            f"Training diverged by step {step:,}: losses are huge or not finite ({int(state.skipped):,} "
            f"updates skipped). {kept}Lower train.learner.rate, or an inner or SGLD step size, in a new "
            "--workdir."
        )

    def record(self, state: TrainState, progress: Progress) -> TrainState:
        """Validates, logs the mean losses since the last time, and starts new sums."""
        sums = jax.device_get(state.loss_sums)
        model = self.with_margin(state.params)
        figures = {f"validation/{name}": value for name, value in self.validate(model).items()}
        if self.settings.keep == "best":
            error = next(iter(figures))
            improved = is_leader() and figures[error] < min(
                (r[error] for r in self.history), default=math.inf
            )
            self.best = model if largest_anywhere(improved)[0] else self.best
        updates = max(float(sums["updates"]), 1)
        losses = {f"loss/{name}": float(sums[name]) / updates for name in self.trainer.method.loss_names}
        counters = {"step": int(state.step), "time": time.time(), "skipped": int(state.skipped)}
        self.history.append(counters | losses | figures)
        progress.record(self.history[-1])
        return state._replace(loss_sums=jax.tree.map(np.zeros_like, sums))

    def save(self, state: TrainState) -> None:
        if state.trouble > MOST_TROUBLE_SAVED:
            return
        checkpoint = Checkpoint(jax.device_get(state), self.model(state), self.history)
        on_leader(lambda: self.checkpoints.save(checkpoint))
        self.saved_step = int(state.step)

    def model(self, state: TrainState) -> Trained:
        return self.best or self.with_margin(state.params)

    def with_margin(self, params: Params) -> Trained:
        if self.trainer.method.ebml is None:
            return Trained(jax.device_get(params), np.zeros((), np.float32))
        energies = self.prior_energies((params, self.source), np.arange(MARGIN_TASKS))
        return Trained(jax.device_get(params), np.asarray(energies.mean()))

    @functools.cached_property
    def prior_energies(self) -> TaskMap:
        def energy(shared: tuple[Params, Source], number: jax.Array) -> jax.Array:
            params, source = shared
            task_key, latent_key = jax.random.split(new_key(number))
            return self.trainer.method.prior_energy(params, latent_key, source.sample(task_key).support)

        return TaskMap(self.trainer.mesh, energy, self.trainer.runtime.tasks_at_once())


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period
