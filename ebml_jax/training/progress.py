"""What a run shows while it trains: a progress bar and TensorBoard scalars."""

import sys

from etils import epath
from tensorboardX import SummaryWriter
from tqdm import tqdm

from ebml_jax.training.mesh import is_leader

SECONDS_BETWEEN_LOG_LINES = 15


class Progress:
    """Does nothing in any process but the leader."""

    def __init__(self, folder: epath.Path, start: int, steps: int) -> None:
        self._bar = tqdm(
            desc="Training",
            initial=start,
            total=steps,
            unit="step",
            disable=not is_leader(),
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LOG_LINES,
        )
        # Purging hides what a killed run logged after its last checkpoint.
        self._events = SummaryWriter(str(folder), purge_step=start + 1) if is_leader() else None

    def reach(self, step: int) -> None:
        self._bar.update(step - self._bar.n)

    def record(self, record: dict[str, float]) -> None:
        if self._events is None:
            return
        scalars = {name: value for name, value in record.items() if name not in ("step", "time")}
        for name, value in scalars.items():
            self._events.add_scalar(name, value, record["step"])
        self._events.flush()
        prefix = "validation/"
        shown = {
            name.removeprefix(prefix): value for name, value in scalars.items() if name.startswith(prefix)
        }
        self._bar.set_postfix(shown, refresh=False)

    def close(self) -> None:
        self._bar.close()
        if self._events is not None:
            self._events.close()
