"""What a run shows while it trains: a progress bar and TensorBoard scalars."""

import contextlib
import logging
import statistics
import sys
import time
from collections.abc import Mapping
from typing import Any

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tqdm import tqdm

from ebml_jax.training.mesh import is_leader

SECONDS_BETWEEN_LOG_LINES = 15

_log = logging.getLogger(__name__)


class Progress:
    """One bar for all the runs that train together. Does nothing in any process but the leader."""

    def __init__(self, starts: Mapping[epath.Path, int], steps: int) -> None:
        """`starts` gives the step that each run's folder has reached."""
        interval = 0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LOG_LINES
        style = {"desc": "Training", "unit": "step", "dynamic_ncols": True, "mininterval": interval}
        self._bar = tqdm(initial=min(starts.values()), total=steps, disable=not is_leader(), **style)
        self._events = {folder: Events(folder, start) for folder, start in starts.items()}
        self._latest: dict[epath.Path, dict[str, float]] = {}

    def advance_to(self, step: int) -> None:
        self._bar.update(step - self._bar.n)

    def record(self, folder: epath.Path, record: dict[str, float]) -> None:
        """The bar shows the median of the runs' latest validations."""
        self._events[folder].record(record)
        self._latest[folder] = record
        shown = {
            name.removeprefix("validation/"): statistics.median(each[name] for each in self._latest.values())
            for name in record
            if name.startswith("validation/")
        }
        self._bar.set_postfix(shown, refresh=False)

    def close(self) -> None:
        self._bar.close()
        for events in self._events.values():
            events.close()


class Events:
    """One run's scalars for TensorBoard."""

    def __init__(self, folder: epath.Path, start: int) -> None:
        self._folder, self._writes = folder, is_leader()
        self._events: EventsWriter | None = None
        # This mark hides what a killed run logged after its last checkpoint.
        self._write(step=start + 1, session_log=SessionLog(status=SessionLog.START))

    def record(self, record: dict[str, float]) -> None:
        scalars = {name: value for name, value in record.items() if name not in ("step", "time")}
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(step=record["step"], summary=Summary(value=values))

    def close(self) -> None:
        if self._events is not None:
            with contextlib.suppress(Exception):
                self._events.close()

    def _write(self, **fields: Any) -> None:
        """After an error, training goes on without its events."""
        if not self._writes:
            return
        try:
            # `SummaryWriter` would write in a thread, where nothing can catch a full disk.
            if self._events is None:
                if "://" not in str(self._folder):  # A bucket has no folders to make.
                    self._folder.mkdir(parents=True, exist_ok=True)
                self._events = EventsWriter(str(self._folder / "events"))
            self._events.write_event(Event(wall_time=time.time(), **fields))
            self._events.flush()
        except Exception as error:  # A bucket's client has errors of its own, which are not `OSError`.
            self._writes = False
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            _log.warning("Warning: cannot write TensorBoard's events (%s).", cause)
