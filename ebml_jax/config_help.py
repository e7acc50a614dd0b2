"""What each config key means, from the docstring of the class that has it."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from ml_collections import ConfigDict

from ebml_jax.config import ENERGY_PREFIX, default_sections, flatten, new_config
from ebml_jax.data import DATA
from ebml_jax.learners import LEARNERS

OWN_KEYS = {
    "seed": "Decides the initial weights and the training tasks. Test tasks follow `eval.seed`.",
    "paper": "Pairs of a metric and the paper's figure, which is printed beside the run's.",
    "data.name": "The config picks it.",
    "learner.name": "The word after the colon picks it.",
}
PREFACE = """# Config keys

These are the defaults of the classes. A [bundled config](data.md) sets its own values, and leaves out the
keys that would have no effect in it. `ebml-jax show --config=CONFIG[:LEARNER]` lists one config's.
`python -m ebml_jax.config_help` prints this page from the docstrings.
"""


def meanings(config: ConfigDict) -> dict[str, str]:
    """By dotted key. A user's own class may leave some empty."""
    sections = default_sections(config.data.name, config.learner.name)
    found = {key: text for name, each in sections.items() for key, text in _attributes(each, f"{name}.")}
    known = flatten(config)
    in_order = OWN_KEYS | found
    return {key: in_order.get(key, "") for key in in_order | known if key in known}


def explained(config: ConfigDict) -> str:
    values, indent = flatten(config), " " * 4
    return "\n".join(
        line
        for key, text in meanings(config).items()
        for line in (
            f"{key} = {values[key]!r}",
            *textwrap.wrap(text, 100, initial_indent=indent, subsequent_indent=indent),
        )
    )


def page() -> str:
    """The keys that are common, then those of each kind of data, then those of each learner."""
    common = [new_config("sinusoids", f"{ENERGY_PREFIX}{name}") for name in ("cnp", "prototypes")]
    by_data = {name: new_config(name, "cnp") for name in DATA}
    by_learner = {name: new_config("images", name) for name in LEARNERS}
    tables = {
        "Every config": _rows(
            dict(enumerate(common)), ("seed", "paper", "likelihood.", "train.", "eval.", "runtime.")
        ),
        "Energies and adaptation": _rows(dict(enumerate(common)), ("energy.", "adapt.", "auto.")),
        "Data": _rows(by_data, ("data.",), "`data.name`"),
        "Learners": _rows(by_learner, ("learner.",), "Learners"),
    }
    return PREFACE + "".join(f"\n## {title}\n\n" + "".join(rows) for title, rows in tables.items())


def _rows(configs: dict[Any, ConfigDict], prefixes: tuple[str, ...], owners_title: str = "") -> Iterator[str]:
    """A row for each key and meaning, with its owners if there is a title for them."""
    found: dict[tuple[str, str], dict[str, list[str]]] = {}
    for owner, config in configs.items():
        values = flatten(config)
        for key, text in meanings(config).items():
            if key.startswith(prefixes) and not key.endswith(".name"):
                found.setdefault((key, text), {}).setdefault(f"`{values[key]!r}`", []).append(owner)
    header = ["Key", "Default", "Meaning", *filter(None, [owners_title])]
    yield _row(header)
    yield _row("---" for _ in header)
    order = [key for key, _ in found]
    for (key, text), defaults in sorted(found.items(), key=lambda item: order.index(item[0][0])):
        owners = ["; ".join(", ".join(names) for names in defaults.values())] if owners_title else []
        yield _row([f"`{key}`", "; ".join(defaults), text, *owners])


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def _attributes(settings: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """A subclass's words come after its parent's."""
    for kind in reversed(type(settings).__mro__):
        section = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:")[2]
        for name, text in re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE):
            yield prefix + name, " ".join(text.split())
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(value := getattr(settings, field.name)):
            yield from _attributes(value, f"{prefix}{field.name}.")


if __name__ == "__main__":
    print(page(), end="")
