"""What the training tasks measured of each molecule, as evidence about a new task.

Assays often share molecules, and one that resembles the new task tells more than their structure does.
A molecule's profile holds its standardised label in each training task that has it. The learner's left-out
residuals are regressed on the profiles, so a molecule that no training task has keeps its prediction.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ebml_jax.learners.base import TrainingRows
from ebml_jax.learners.gaussian_process import Posterior
from ebml_jax.numerics.linear_systems import product
from ebml_jax.task import PyTree

COLUMNS = 1_024
"""Tasks beyond so many share a profile's columns."""
MOST_TASKS = 128
"""So many of a molecule's training tasks are read."""
PRIOR_SHARE = 0.5
"""The prior variance of what a profile explains, as a share of the residuals' variance."""
ADDED_SPREAD = 0.1
"""To a task's standard deviation, so that a flat task says little."""
ROWS_AT_ONCE = 16_384


def hashed(packed: Array | np.ndarray) -> Array | np.ndarray:
    """32 bits for each fingerprint, from its bytes. Stored models depend on this rule."""
    factors = np.cumprod(np.full(packed.shape[-1], 2_654_435_761, np.uint32), dtype=np.uint32)
    return (packed.astype(np.uint32) * factors).sum(-1, dtype=np.uint32)


def remember(rows: TrainingRows, bits: int) -> PyTree:
    """The labels of each molecule in each task, sorted by the molecule's key."""
    import pandas as pd

    parts = np.array_split(rows.x[:, -bits // 8 :], len(rows.x) // ROWS_AT_ONCE + 1)
    keys, labels = np.concatenate(list(map(hashed, parts))), pd.DataFrame(rows.y)
    by_task = labels.groupby(rows.tasks)
    standard = (labels - by_task.transform("mean")) / (by_task.transform("std", ddof=0) + ADDED_SPREAD)
    entries = standard.groupby([keys, rows.tasks]).mean()
    key, task = (entries.index.get_level_values(level).to_numpy(np.int64) for level in range(2))
    used = rows.used[task]
    return {
        "keys": key.astype(np.uint32),
        "tasks": task.astype(np.int32),
        "labels": entries.to_numpy(np.float32) * used[..., None],
    }


def recalls_labels(model: Any) -> bool:
    """Whether a model's `Params` hold training labels. Those that validation did not confirm are zeros."""
    memory = model.learner.get("memory") if isinstance(model.learner, dict) else None
    return any(np.any(part) for part in jax.tree.leaves(memory))


def without_labels(model: Any) -> Any:
    """`Params` to which every molecule is new. They keep their shapes, and so their compiled programs."""
    if not recalls_labels(model):
        return model
    blank = jax.tree.map(np.zeros_like, model.learner["memory"])
    return model._replace(learner=model.learner | {"memory": blank})


def profiles(memory: PyTree, bits: Float[Array, "rows bits"]) -> Float[Array, "rows columns"]:
    """Each of a length below 1, which it nears as its labels grow in number."""
    keys, tasks, labels = (jnp.asarray(memory[name]) for name in ("keys", "tasks", "labels"))
    wanted, targets = hashed(jnp.packbits(bits > 0.5, axis=-1)), labels.shape[-1]
    places = jnp.searchsorted(keys, wanted)[:, None] + np.arange(MOST_TASKS)
    found = (places < len(keys)) & (keys[places] == wanted[:, None])
    columns = (tasks[places][..., None] * targets + np.arange(targets)) % COLUMNS
    sums = jax.vmap(lambda at, own: jnp.zeros(COLUMNS).at[at].add(own))(
        columns, found[..., None] * labels[places]
    )
    return sums * jax.lax.rsqrt(1 + (sums**2).sum(-1, keepdims=True))


def coefficients(
    known: Float[Array, "points columns"], posterior: Posterior, mask: Bool[Array, " points"]
) -> Float[Array, " columns"]:
    """A Bayesian linear regression of one target's left-out residuals, with their variances as its noise."""
    residuals, variances = posterior.left_out()
    prior = PRIOR_SHARE * (variances * mask).sum() / jnp.maximum(mask.sum(), 1)
    whitener, white = Posterior.given(prior * product(known, known.T), variances, residuals, mask)
    return prior * product(product(white, whitener), known)
