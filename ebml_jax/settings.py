"""The fields of settings classes: the values that each allows, and those that are no config keys."""

import csv
import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from ebml_jax.errors import require_choice, require_layers, require_range

Settings = TypeVar("Settings")

MOST_POINTS = 65_536
"""The limit on a task's support points, and on its query points."""


class Range(NamedTuple):
    """In a field's annotation: its value must be finite, and lie in [low, high]."""

    low: float
    high: float = math.inf


Natural = Annotated[int, Range(0)]
Count = Annotated[int, Range(1)]
NonNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Width = Annotated[int, Range(1, 4096)]
Octaves = Annotated[int, Range(0, 16)]
LayerWidth = Annotated[int, Range(1, 65536)]
Layers = Annotated[tuple[int, ...], "at least one layer"]


def check_values(kind: type, values: Mapping[str, Any], section: str) -> None:
    """Refuses what the annotations of `kind` do not allow. A field that it redeclares keeps its old range."""
    for owner in kind.__mro__:
        try:
            annotations = inspect.get_annotations(owner, eval_str=True)
        except Exception:  # A user's postponed annotations may be anything, and then stay as text.
            annotations = inspect.get_annotations(owner)
        for name in (name for name in annotations if name in values):
            _check(annotations[name], values[name], section, name)


def _check(annotation: Any, value: Any, section: str, name: str) -> None:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == Layers:
        require_layers(section, **{name: value})
    elif origin is Annotated and isinstance(arguments[1], Range):
        require_range(section, *arguments[1], **{name: value})
    elif origin is Literal:
        require_choice(f"{section}.{name}", value, arguments)
    elif origin is tuple and arguments[1:] == (...,):
        for index, item in enumerate(value or ()):
            _check(arguments[0], item, section, f"{name}[{index}]")


def derived(default: Any) -> Any:
    """Declares a field that comes from the data or from another section, and so is no config key."""
    return dataclasses.field(default=default, metadata={"derived": True})


def derived_names(settings: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(settings) if field.metadata.get("derived")}


def given(settings: Settings, **facts: Any) -> Settings:
    """`settings` with those of the facts that its class asks for."""
    asked = {name: facts[name] for name in derived_names(settings) & facts.keys()}
    return dataclasses.replace(settings, **asked)  # type: ignore[type-var]


def names_in(text: str) -> list[str]:
    """Names between commas. A name that has a comma goes in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), []) if name.strip()]


def as_names(names: str | Sequence[str]) -> str:
    """A list as `names_in` reads it. A single text stays as it is."""
    if isinstance(names, str | int):
        return str(names)
    texts = map(str, names)
    return ",".join('"' + text.replace('"', '""') + '"' if {",", '"'} & set(text) else text for text in texts)
