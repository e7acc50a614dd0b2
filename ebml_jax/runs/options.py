"""What a call may change in a run's config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ebml_jax.config_keys import PLACE_KEYS, flatten, update
from ebml_jax.errors import UserError

Place = str | os.PathLike[str]
TEST_TIME_KEYS = (
    *("eval.", "adapt.", "auto.", "data.pixels", "data.test_queries", "data.ood_domains"),
    *("energy.prior_weight", "energy.refine_steps", "learner.inner.test_steps"),
)


def with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """So that `eval` finds the data from any folder."""
    config = config.copy_and_resolve_references()
    # A table's weights are a column.
    for key in ("path",) if config.data.name == "table" else ("path", "cache", "weights"):
        path = Path(config.data.get(key, "")).expanduser()
        # Weights that are not a file are the name of a model.
        if config.data.get(key) and (key != "weights" or path.exists()):
            config.data[key] = str(path.absolute())
    return config


def for_evaluation(stored: ConfigDict, overrides: Mapping[str, Any], in_place: bool) -> ConfigDict:
    """The stored config with the overrides, which must leave the fitted model as it is."""
    before = flatten(stored)
    config = with_absolute_paths(update(stored, overrides))
    for key, value in ((key, value) for key, value in flatten(config).items() if value != before[key]):
        if not key.startswith(PLACE_KEYS + TEST_TIME_KEYS):
            raise UserError(
                f"{key} was fixed by training; eval can change only: {', '.join(TEST_TIME_KEYS)}."
            )
        if key == "data.pixels" and "all" in (value, before[key]):
            raise UserError("eval can change data.pixels only between none and held_out.")
        if in_place and not key.startswith(PLACE_KEYS):
            raise UserError(f"Changing {key} changes the results; add --output with another folder.")
    return config
