"""XLA's options for a program that would take longer to optimise than to run."""

import contextlib
import functools
from typing import Any

import jax

from ebml_jax.numerics.backends import forms

Options = dict[str, Any] | None


def hasty(level: int = 0) -> Options:
    """On a CPU, level 0 compiles about four times as fast and runs four times as long; level 1 is halfway."""
    if not forms().slow_to_optimise:
        return None
    return _at_level(level)


@functools.cache
def _at_level(level: int) -> Options:
    options: dict[str, Any] = {"xla_backend_optimization_level": level}
    older_emitters = options | {"xla_cpu_use_fusion_emitters": False}
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Newer versions of XLA lack that option.
        jax.jit(lambda: 0).lower().compile(older_emitters)
        return older_emitters
    return options
