"""Process 0 alone reads a work directory, since the other hosts may not see the same disk."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ebml_jax.config import new_config
from ebml_jax.config_keys import flatten, update
from ebml_jax.training.mesh import from_leader, largest_anywhere, on_leader


def told_by_leader(read: Callable[[], Any]) -> Any:
    """What `read` gives in process 0, as JSON holds it. Every process must call it."""
    text = json.dumps(on_leader(read)).encode()
    (length,) = largest_anywhere(len(text))
    return json.loads(from_leader(np.frombuffer(text.ljust(length), np.uint8)).astype(np.uint8).tobytes())


def config_of_leader(own: ConfigDict, resumed: Callable[[], ConfigDict]) -> ConfigDict:
    """What `resumed` changes in the leader's config changes in each process's `own`."""
    before = flatten(own)

    def changes() -> dict[str, Any]:
        return {key: value for key, value in flatten(resumed()).items() if (key, value) not in before.items()}

    changed = told_by_leader(changes)
    if "learner.name" not in changed:
        return update(own.copy_and_resolve_references(), changed)
    config = new_config(own.data.name, changed["learner.name"])
    return update(config, {key: before[key] for key in before.keys() & flatten(config).keys()} | changed)
