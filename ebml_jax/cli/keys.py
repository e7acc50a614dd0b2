"""What each config key means, from the docstring of the class that has it."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from ebml_jax.config import ENERGY_PREFIX, default_sections, flatten, new_config
from ebml_jax.data import DATA
from ebml_jax.learners import LEARNERS
from ebml_jax.migrations.former_settings import UNLISTED_KEYS

OWN_KEYS = {
    "seed": "Decides the initial weights and the training tasks. Test tasks follow `eval.seed`.",
    "paper": "Pairs of a metric and the paper's figure, which is printed beside the run's.",
    "data.name": "The config picks it.",
    "learner.name": "The word after the colon picks it, as in `--config=table:ebml_st_maml`.",
}
MAIN_KEYS = (
    *("data.path", "data.task", "data.target", "data.inputs", "data.ignore", "data.categorical"),
    *(
        "data.smiles",
        "data.time",
        "data.target_kind",
        *("data.relation", "data.weights"),
        *("data.decimal", "data.date_order", "data.missing", "data.far_labels"),
        "data.ood_tasks",
        "data.shots",
        "data.max_shots",
        "data.split_seed",
        "data.sets",
    ),
    *("data.domains", "data.ood_domains", "data.ways", "data.size", "data.backbone", "data.weights"),
    *("data.cache", "seed", "learner.name", "train.steps", "train.batch_size", "train.learner.rate"),
    *("train.patience", "eval.tasks", "eval.split", "eval.fewer_shots"),
    *("runtime.micro_batch", "runtime.cluster"),
)
"""Those that a user may need. The others are for research."""
PREFACE = """# Config keys

`--config.KEY=VALUE` sets a key. `ebml-jax show --config=CONFIG[:LEARNER]` lists a config's main keys, and
with `--all` those for research too. A bundled config sets its own values in place of these defaults, and
leaves out keys that would have no effect. `python -m ebml_jax.config_help` prints this page.
"""


def meanings(config: ConfigDict) -> dict[str, str]:
    """By dotted key. A user's own class may leave some empty."""
    sections = default_sections(config.data.name, config.learner.name)
    found = {key: text for name, each in sections.items() for key, text in _attributes(each, f"{name}.")}
    known = flatten(config)
    in_order = OWN_KEYS | found
    return {key: in_order.get(key, "") for key in in_order | known if key in known.keys() - UNLISTED_KEYS}


def explained(config: ConfigDict, everything: bool, overridden: Collection[str]) -> str:
    """The main keys, and those that the user has set, or else every key."""
    values, texts, indent = flatten(config), meanings(config), " " * 4
    shown = [key for key in texts if everything or key in MAIN_KEYS or key in overridden]
    lines = []
    for key in shown:
        lines.append(f"{key} = {values[key]!r}")
        lines += textwrap.wrap(texts[key], 100, initial_indent=indent, subsequent_indent=indent)
    if len(shown) < len(texts):
        lines.append(f"\n--all lists {len(texts) - len(shown)} more keys, which are for research.")
    return "\n".join(lines)


def page() -> str:
    """The main keys with their meanings, then the defaults of all others."""
    by_data = {name: new_config(name, "cnp") for name in DATA}
    by_learner = {name: new_config("images", name) for name in LEARNERS}
    main = {f"`{key}`": _meaning_by_data(key, by_data) for key in MAIN_KEYS}
    classifier, regressor = (new_config("sinusoids", ENERGY_PREFIX + name) for name in ("prototypes", "cnp"))
    shared = flatten(classifier) | flatten(regressor)
    sections = {key.rpartition(".")[0] for key in shared if not key.startswith(("data.", "learner."))}
    rows = {f"`{section}`" if section else "None": _defaults(shared, section) for section in sorted(sections)}
    for section, configs in (("data", by_data), ("learner", by_learner)):
        rows |= {f"`{section}` of {name}": _defaults(flatten(configs[name]), section) for name in configs}
    rows["`learner.inner` of the MAML family"] = _defaults(flatten(by_learner["maml"]), "learner.inner")
    every = "`show --all` gives their meanings.\n\n" + _table("Section", "Keys and defaults", rows)
    return f"{PREFACE}\n## Main keys\n\n{_table('Key', 'Meaning', main)}\n## Every key\n\n{every}"


def _meaning_by_data(key: str, configs: Mapping[str, ConfigDict]) -> str:
    """Names the kinds of data only where they differ in it."""
    owners: dict[str, list[str]] = {}
    for name, config in configs.items():
        if text := meanings(config).get(key):
            owners.setdefault(text, []).append(name)
    return " ".join(f"*{', '.join(owners[text])}:* {text}" if len(owners) > 1 else text for text in owners)


def _defaults(values: Mapping[str, Any], section: str) -> str:
    own = {
        key.rpartition(".")[2]: values[key]
        for key in values
        if key.rpartition(".")[0] == section and key not in UNLISTED_KEYS
    }
    return ", ".join(f"`{name}={own[name]!r}`".replace(", ", ",") for name in own if name != "name")


def _table(left: str, right: str, cells: Mapping[str, str]) -> str:
    rows = [(left, right), ("---", "---"), *(row for row in cells.items() if row[1])]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in rows)


def _attributes(settings: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """A subclass's words come after its parent's."""
    for kind in reversed(type(settings).__mro__):
        section = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:")[2]
        for name, text in re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE):
            yield prefix + name, " ".join(text.split())
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(value := getattr(settings, field.name)):
            yield from _attributes(value, f"{prefix}{field.name}.")
