"""Errors that a user can cure, and checks of settings that raise them."""

import contextlib
import importlib.util
import math
import re
import shlex
import sys
from collections.abc import Collection, Iterator


class UserError(ValueError):
    """Names a cause and its cure. The command line prints it without a traceback and exits with 2."""


class Stopped(Exception):
    """A signal ended training early. The last step is saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped at step {step:,}. Run the same command to resume.")
        self.signal_number = signal_number


@contextlib.contextmanager
def as_user_error(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns these kinds of exception into a `UserError`. One that is raised inside keeps its own words."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        raise UserError(message) from error


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} is {value!r}; choose one of: {', '.join(map(str, choices))}.")


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        # This interpreter's own pip finds ebml-jax installed, wherever it came from, and adds only the extra.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"ebml-jax[{extra}]"])
        raise UserError(f"{purpose} needs an extra; run `{command}`.")


def require_range(section: str, low: float, high: float = math.inf, **settings: float) -> None:
    """Checks that each of the named settings of a config section is finite and lies in [low, high]."""
    allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:,.10g}"
    for name, value in settings.items():
        if isinstance(value, str) or not (low <= value <= high and math.isfinite(value)):
            raise UserError(f"{section}{'.' if section else ''}{name} is {value}; it must be {allowed}.")


def require_layers(section: str, **layers: tuple[int, ...]) -> None:
    for name, widths in layers.items():
        if not widths:
            raise UserError(f"{section}.{name} is empty; give at least one layer, such as (64,).")
        require_range(section, 1, 65536, **{f"{name}[{index}]": width for index, width in enumerate(widths)})


def require_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise UserError(f"{name} is {value}; it must lie between 0 and 1, as 0.05 stands for 5%.")


def printable(text: str) -> str:
    """A line break or a terminal's control code in the user's text must not act."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
