"""The loop around the compiled steps: feeding, resuming, validating, saving and stopping."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from ebml_jax.data import Source
from ebml_jax.data.base import Stream
from ebml_jax.errors import Stopped, UserError
from ebml_jax.inference.method import Trained
from ebml_jax.numerics.compiling import hasty
from ebml_jax.task import Key
from ebml_jax.training.checkpoints import Checkpoint, Checkpoints, History
from ebml_jax.training.mesh import from_leader, is_leader, largest_anywhere, on_leader, place
from ebml_jax.training.runtime import deferred_signals
from ebml_jax.training.sampling import TrainingSample
from ebml_jax.training.step import PATIENCE, Trainer, TrainState

if TYPE_CHECKING:
    from ebml_jax.training.progress import Progress

DISPATCH_SECONDS = 0.5
"""Long enough to hide the host's work, and short enough to answer a signal at once."""
MOST_TROUBLE_SAVED = 5
"""A state with more recent bad steps than this may be diverging, and must not replace a good checkpoint."""
PROFILED_STEPS = 5

Validate = Callable[[Trained], dict[str, float]]
"""Figures from validation tasks, of which the first is the error."""

_log = logging.getLogger(__name__)


class Feed:
    """The training tasks of each step, on the devices. A stream's next part is read while this one trains."""

    def __init__(self, mesh: Mesh, first: Source, stream: Stream | None) -> None:
        self._mesh, self._stream = mesh, stream
        self._number, self._source = 0, place(mesh, first)
        self._reader = concurrent.futures.ThreadPoolExecutor(1)
        self._ahead: dict[int, concurrent.futures.Future[Source]] = {}

    @property
    def period(self) -> int:
        """Steps between changes of the source."""
        return self._stream.period if self._stream else sys.maxsize

    def at(self, step: int) -> Source:
        """It depends on the step alone, so a resumed run meets the same tasks."""
        number = step // self.period
        if self._stream is None:
            return self._source
        if number != self._number:
            waiting = self._ahead.pop(number, None)
            part = waiting.result() if waiting else self._stream.part(number)
            self._number, self._source = number, place(self._mesh, part)
        if number + 1 not in self._ahead:
            self._ahead = {number + 1: self._reader.submit(self._stream.part, number + 1)}
        return self._source


@dataclasses.dataclass
class Loop:
    """One run of meta-training in `folder`. Every process must call `run`."""

    trainer: Trainer
    source: Source
    validate: Validate
    folder: epath.Path
    stream: Stream | None = None
    choose: Callable[[Trained], Trained] = lambda model: model
    """Picks one of the learner's variants."""
    rehearse: Callable[[Trained], None] | None = None
    """Is given the first model, in another thread, so that evaluation is compiled while training is."""

    def __post_init__(self) -> None:
        trainer, self.settings = self.trainer, self.trainer.settings
        self.checkpoints = Checkpoints(self.folder / "checkpoints")
        self.feed = Feed(trainer.mesh, self.source, self.stream)
        options = hasty() if trainer.brief else None
        self.sample = TrainingSample(trainer.method, trainer.mesh, trainer.runtime.tasks_at_once(), options)
        self.history: History = []
        self.best: Trained | None = None
        self.saved_step = 0

    def run(self, key: Key) -> Checkpoint:
        """Trains from the last checkpoint, or from `key`, up to `train.steps`."""
        with deferred_signals() as signals:
            state = self.resume(key)
            if state.step < self.settings.steps and not self.stalled():
                from ebml_jax.training.progress import Progress  # tensorboardX imports PyTorch if it can.

                progress = Progress(self.folder, int(state.step), self.settings.steps)
                with concurrent.futures.ThreadPoolExecutor(1) as other, contextlib.closing(progress):
                    if self.rehearse:
                        # Tracing holds the interpreter's lock, which compiling leaves to the other thread.
                        self.trainer.advance.lower(*self.arguments(state, 0))
                        other.submit(self.rehearse_on, state)
                    state = self.train(state, progress, signals)
            if state.step < self.settings.steps and is_leader() and not signals:
                _log.info("Validation has stopped improving. To train on, raise train.patience.")
            if stop := largest_anywhere(max(signals, default=0))[0]:
                raise Stopped(self.saved_step, stop)
        return Checkpoint(state, self.model(state), self.history)

    @np.errstate(all="ignore")  # An untrained model's figures may overflow, and are not kept.
    def rehearse_on(self, state: TrainState) -> None:
        if self.rehearse:
            self.rehearse(self.with_margin(state))

    def resume(self, key: Key) -> TrainState:
        if not largest_anywhere(bool(on_leader(self.checkpoints.steps)))[0]:
            return self.refitted(self.trainer.start(key, self.feed.at(0)))
        template = jax.eval_shape(self.trainer.init, key, self.source)
        found = on_leader(lambda: self.checkpoints.restore(template))
        blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template)
        found = found or Checkpoint(
            blank, Trained(blank.params, np.zeros(self.trainer.members or (), np.float32)), []
        )
        state, model = from_leader((found.state, found.model))
        # Only the leader has the history, so it alone decides which parameters are the best.
        self.history, self.saved_step = found.history, int(state.step)
        self.best = model if self.settings.keep == "best" else None
        _log.info("Resuming from step %s.", f"{self.saved_step:,}")
        return state

    def train(self, state: TrainState, progress: "Progress", signals: list[int]) -> TrainState:
        settings, step, stride = self.settings, int(state.step), 1
        profile = self.trainer.runtime.profile
        while step < settings.steps:
            validation = min(_next_multiple(step, settings.validate_every), settings.steps)
            checkpoint = min(_next_multiple(step, settings.checkpoint_every), settings.steps)
            refresh = _next_multiple(step, self.feed.period)
            until, began = min(step + stride, validation, checkpoint, refresh), time.perf_counter()
            state = self.advance(state, until)
            pace = (until - step) / (time.perf_counter() - began)
            if profile:
                self.profile(state)
                profile = False
            step = int(state.step)
            progress.advance_to(step)
            self.require_stable(state)
            if step == validation:
                state = self.record(self.refitted(state), progress)
            stride, stop = largest_anywhere(math.ceil(DISPATCH_SECONDS * pace), max(signals, default=0))
            stalled = step == validation and self.stalled()
            if step == checkpoint or stop or stalled:
                self.save(state)
            if stop:
                raise Stopped(self.saved_step, stop)
            if stalled:
                break
        return state

    def arguments(self, state: TrainState, until: int) -> tuple:
        counts = np.int32(until), np.int32(self.settings.steps)
        return place(self.trainer.mesh, (state, self.feed.at(int(state.step)), *counts))

    def advance(self, state: TrainState, until: int) -> TrainState:
        return jax.block_until_ready(self.trainer.advance(*self.arguments(state, until)))

    def profile(self, state: TrainState) -> None:
        """Traces a few steps, whose result is dropped."""
        with jax.profiler.trace(str(self.folder / "profile")) if is_leader() else contextlib.nullcontext():
            self.advance(state, int(state.step) + PROFILED_STEPS)

    def require_stable(self, state: TrainState) -> None:
        step, trouble = int(state.step), int(state.trouble)
        # A run that is too short to exhaust the patience has still failed if it ends in trouble.
        ends_in_trouble = step == self.settings.steps and trouble > min(MOST_TROUBLE_SAVED, step // 2)
        if trouble < PATIENCE and not ends_in_trouble:
            return
        kept = f"The checkpoint of step {self.saved_step:,} is kept. " if self.saved_step else ""
        raise UserError(
            f"Training diverged by step {step:,}: losses are huge or not finite ({int(state.skipped):,} "
            f"updates skipped). {kept}Lower train.learner.rate, or an inner or SGLD step size, in a new "
            "--workdir."
        )

    def record(self, state: TrainState, progress: "Progress") -> TrainState:
        """Validates, logs the mean losses since the last time, and starts new sums."""
        sums = jax.device_get(state.loss_sums)
        model = self.with_margin(state)
        figures = {f"validation/{name}": value for name, value in self.validate(model).items()}
        updates = max(float(sums["updates"]), 1)
        losses = {f"loss/{name}": float(sums[name]) / updates for name in self.trainer.method.loss_names}
        counters = {"step": int(state.step), "time": time.time(), "skipped": int(state.skipped)}
        self.history.append(counters | losses | figures)
        if self.settings.keep == "best" and largest_anywhere(is_leader() and not self.since_best())[0]:
            self.best = model
        progress.record(self.history[-1])
        return state._replace(loss_sums=jax.tree.map(np.zeros_like, sums))

    def since_best(self) -> int:
        """How many validations came after the best one. Only the leader's history is whole."""
        names = [name for name in self.history[-1] if name.startswith("validation/")]
        by_nll = self.settings.criterion == "nll" and "validation/nll" in names
        name = "validation/nll" if by_nll else names[0]
        values = np.nan_to_num([record[name] for record in self.history], nan=np.inf)
        return len(values) - 1 - int(values.argmin())

    def stalled(self) -> bool:
        patience = self.settings.patience
        waited = is_leader() and bool(self.history) and self.since_best() >= patience
        return bool(patience and largest_anywhere(waited)[0])

    def save(self, state: TrainState) -> None:
        if state.trouble > MOST_TROUBLE_SAVED:
            return
        checkpoint = Checkpoint(jax.device_get(state), self.model(state), self.history)
        on_leader(lambda: self.checkpoints.save(checkpoint))
        self.saved_step = int(state.step)

    def model(self, state: TrainState) -> Trained:
        return self.best or self.with_margin(state)

    def with_margin(self, state: TrainState) -> Trained:
        return self.choose(
            self.sample.with_margin(state.params, self.feed.at(int(state.step)), self.trainer.members)
        )

    def refitted(self, state: TrainState) -> TrainState:
        return state._replace(params=self.sample.refitted(state.params, self.feed.at(int(state.step))))


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period
