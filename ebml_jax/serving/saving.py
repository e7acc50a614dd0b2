"""Saving and pickling, for the models that users hold."""

import operator
import os
from typing import Protocol


class Origin(Protocol):
    """The work directory of a model, as it was when the model was opened. Unpickled, it can `open` it."""

    def save(self, workdir: str | os.PathLike[str]) -> None: ...


class Saveable:
    _origin: Origin

    def save(self, workdir: str | os.PathLike[str]) -> None:
        """Writes a work directory that `load` opens. A folder that holds another run is refused."""
        self._origin.save(workdir)

    def __reduce__(self) -> tuple:
        # A pickle holds the files, and so lasts through upgrades as they do.
        return operator.methodcaller("open"), (self._origin,)
