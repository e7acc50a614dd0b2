"""The arguments that set config keys: `--config.key=value`, `--seeds` and `--sweep`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ebml_jax.errors import UserError, as_user_error

PREFIX = "--config."
FIXED_KEYS = ("learner.name", "data.name")
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def split_overrides(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The overrides as text by key, and the other arguments. A key without a value means true."""
    overrides, others, rest = {}, [], list(arguments)
    while rest:
        argument = rest.pop(0)
        if not argument.startswith(PREFIX):
            others.append(argument)
            continue
        key, equals, text = argument.removeprefix(PREFIX).partition("=")
        if not equals:
            text = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        if key in FIXED_KEYS:
            raise UserError(f"{key} cannot be overridden; the config picks it, as in --config=curves:maml.")
        overrides[key] = text
    return overrides, others


def parse_overrides(overrides: Mapping[str, str], current: Mapping[str, Any]) -> dict[str, Any]:
    """Reads each text as the type of the setting's current value. Unknown keys pass through as text."""
    values = {}
    for key, text in overrides.items():
        like = current.get(key, "")
        message = f"{PREFIX}{key} is {text!r}; it must be like its present value, {like!r}."
        with as_user_error(message, ValueError, KeyError, OverflowError):
            values[key] = _parse(text, like)
    return values


def parse_seeds(text: str | None) -> Sequence[int]:
    """Whole numbers with commas or spaces between them, or one range such as 0-63."""
    if text is None:
        return ()
    if (ends := re.fullmatch(r"\s*(\d{1,10})\s*-\s*(\d{1,10})\s*", text)) and int(ends[1]) <= int(ends[2]):
        return range(int(ends[1]), int(ends[2]) + 1)
    items = _items(text)
    if not items or not all(re.fullmatch(r"\d{1,10}", item) for item in items):
        raise UserError(f"--seeds is {text!r}; it must be like 0,1,2 or 0-63.")
    return [*map(int, items)]


def parse_sweep(text: str | None) -> tuple[str, list[float]] | None:
    if text is None:
        return None
    with as_user_error(f"--sweep is {text!r}; it must be like train.learner.rate=0.001,0.01.", ValueError):
        key, rates = text.split("=")
        return key.strip().removeprefix("config."), [*map(float, _items(rates))]


def _items(text: str) -> list[str]:
    return text.strip("()[] ").replace(",", " ").split()


def _parse(text: str, like: Any) -> Any:
    if isinstance(like, bool):
        return TRUTH[text.lower()]
    if isinstance(like, int):
        if not float(text).is_integer():
            raise ValueError(text)
        return int(float(text))
    if isinstance(like, float):
        return float(text)
    if isinstance(like, tuple):
        items = [item.strip().strip("'\"") for item in text.strip("()[] ").split(",") if item.strip()]
        return tuple(_parse(item, like[0] if like else _guess(item)) for item in items)
    return text


def _guess(text: str) -> Any:
    """An empty tuple has no item to take a type from."""
    return "" if text[0].isalpha() else 0


def parse_shares(flag: str, text: str) -> float | list[float]:
    """One number, or several between commas."""
    try:
        shares = [float(part) for part in text.split(",")]
    except ValueError as error:
        raise UserError(f"--{flag} is {text!r}; write numbers between commas, such as 0.5,0.9.") from error
    return shares if len(shares) > 1 else shares[0]
