"""Reading and setting a config's dotted keys. Nothing here imports JAX."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from ebml_jax.errors import UserError, as_user_error

PLACE_KEYS = ("data.path", "data.cache", "data.weights", "runtime.")
"""They say where a run works, and leave its results as they are. The data's fingerprint guards the paths."""
AUTOMATIC, CLOSED_FORM, FOR_MOLECULES = "auto", "process", "ebml_deep_mixed"
"""A table's default `learner.name`, and the two that it comes to: without molecules, and with them."""


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every setting under its dotted key, with tuples in place of JSON's lists."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = _tuples(value)
    return flat


def update(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys, such as {"train.steps": 100}, and returns `config`."""
    known = flatten(config)
    for key, value in settings.items():
        require_key(key, known)
        *sections, name = key.split(".")
        section = config[".".join(sections)] if sections else config
        with as_user_error(f"{key} is {value!r}; it must be like its default, {known[key]!r}.", TypeError):
            section[name] = _tuples(value)
    return config


def update_known(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """`update`, passing over the keys that this config's learner lacks."""
    known = flatten(config)
    return update(config, {key: value for key, value in settings.items() if key in known})


def require_key(key: str, known: Iterable[str]) -> None:
    if key not in known:
        near = [name for name in known if name.startswith(f"{key}.") or name.endswith(f".{key}")][:3]
        near = near or difflib.get_close_matches(key, list(known), n=2)
        listing = "`ebml-jax show --config=...` lists the keys."
        hint = f"did you mean {' or '.join(near)}?" if near else listing
        raise UserError(f"This config has no key {key!r}; {hint}")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
