"""Fields of a settings class that come from the data or from another section, and so are no config keys."""

import dataclasses
from typing import Any, TypeVar

Settings = TypeVar("Settings")


def derived(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"derived": True})


def derived_names(settings: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(settings) if field.metadata.get("derived")}


def given(settings: Settings, **facts: Any) -> Settings:
    """`settings` with those of the facts that its class asks for."""
    asked = {name: facts[name] for name in derived_names(settings) & facts.keys()}
    return dataclasses.replace(settings, **asked)  # type: ignore[type-var]
