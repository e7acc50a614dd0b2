"""The training tasks of each step, on the devices."""

import concurrent.futures
import sys

from jax.sharding import Mesh

from ebml_jax.data import Source
from ebml_jax.data.base import Stream
from ebml_jax.training.mesh import place


class Feed:
    """A stream's next part is read while this one trains."""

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
