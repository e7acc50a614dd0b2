"""A trained model as users hold it."""

import dataclasses
import functools
import os
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from ebml_jax.config import build_method
from ebml_jax.data import Schema
from ebml_jax.data.base import MOST_POINTS
from ebml_jax.distributions import mixture_std
from ebml_jax.errors import UserError, require_choice
from ebml_jax.keys import new_key
from ebml_jax.method import Method, Trained
from ebml_jax.task import Points
from ebml_jax.training.checkpoints import Checkpoints
from ebml_jax.workdir import Workdir

SMALLEST_BUCKET = 8
POINTS_AT_ONCE = 2**15
"""Tasks are predicted in chunks of about this many points, which bounds the memory."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """The answer for one task, in the data's own units. With a task axis, every field has it too.

    Attributes:
        mean: (queries, targets), averaged over the learner's solutions.
        std: (queries, targets), the learner's own standard deviation, which is not calibrated.
        samples: (solutions, queries, targets), the mean of each solution. A deterministic learner has one.
        ood_score: The higher, the stranger the task: the Energy Sum, or SNLL for a learner without
            energies. It does not depend on `adapt`. Compare only scores of equally large support sets.
        adapted: Whether Eq. 11 was applied.
    """

    mean: np.ndarray
    std: np.ndarray
    samples: np.ndarray
    ood_score: np.ndarray
    adapted: np.ndarray


class Model:
    """Get one from `load`."""

    def __init__(self, method: Method, trained: Trained, schema: Schema) -> None:
        self._method, self._trained, self._schema = method, jax.device_put(trained), schema
        self._compiled = jax.jit(self._predict_tasks, static_argnames="adapt")

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the columns of x, in order."""
        return tuple(column.name for column in self._schema.inputs)

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the columns of y, in order."""
        return tuple(column.name for column in self._schema.targets)

    def predict(
        self,
        x_support: ArrayLike,
        y_support: ArrayLike,
        x_query: ArrayLike,
        *,
        adapt: str = "never",
        seed: int = 0,
    ) -> Prediction:
        """Predicts the queries of a task from its support set, and says how strange the task is.

        Args:
            x_support: (points, inputs), or (tasks, points, inputs).
            y_support: (points, targets), or (tasks, points, targets).
            x_query: (queries, inputs), or (tasks, queries, inputs).
            adapt: "never", or "always" to adapt to the support set by Eq. 11 first.
            seed: Decides a stochastic learner's solutions.
        """
        require_choice("adapt", adapt, ("never", "always"))
        arrays = _as_arrays(x_support=x_support, y_support=y_support, x_query=x_query)
        x, y = (
            self._schema.encode_inputs(arrays[0], "x_support"),
            self._schema.encode_targets(arrays[1], "y_support"),
        )
        queries = self._schema.encode_inputs(arrays[2], "x_query")
        if not self._method.learner.likelihood.continuous and ((y < 0) | (y > 1)).any():
            raise UserError("y_support must lie in [0, 1] for this model; divide 8-bit pixels by 255.")
        single = x.ndim == 2
        x, y, queries = (array[None] if single else array for array in (x, y, queries))
        means, std, score = self._in_chunks(x, y, queries, adapt == "always", seed)
        samples = self._schema.decode_targets(means[:, :, : queries.shape[1]])
        fields = {
            "mean": samples.mean(1),
            "std": std[:, : queries.shape[1]] * self._schema.target_scale,
            "samples": samples,
            "ood_score": score.astype(float),
            "adapted": np.full(len(x), adapt == "always"),
        }
        return Prediction(**{name: value[0] if single else value for name, value in fields.items()})

    def _in_chunks(self, x: np.ndarray, y: np.ndarray, queries: np.ndarray, adapt: bool, seed: int) -> Any:
        """Pads points and tasks to powers of two, so that calls of similar size share a compilation."""
        support = Points._make(map(_pad_points, (x, y, np.ones(x.shape[:2], bool))))
        queries, count = _pad_points(queries), len(x)
        fitting = max(POINTS_AT_ONCE // (support.x.shape[1] + queries.shape[1]), 1)
        chunk = _power_of_two(min(count, fitting))

        def run(start: int) -> Any:
            rows = np.minimum(np.arange(start, start + chunk), count - 1)
            return self._compiled(self._trained, new_key(seed), support.take(rows), queries[rows], adapt)

        parts = [jax.device_get(run(start)) for start in range(0, count, chunk)]
        return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)

    def _predict_tasks(self, trained: Trained, key: Array, support: Points, x: Array, adapt: bool) -> Any:
        # All tasks share the key, so a task's answer does not depend on its place in the batch.
        return jax.vmap(functools.partial(self._predict_task, trained, key, adapt=adapt))(support, x)

    def _predict_task(self, trained: Trained, key: Array, support: Points, x: Array, adapt: bool) -> Any:
        method = self._method
        solution = (
            method.adapt(trained, key, support) if adapt else method.solve(trained.params, key, support)
        )
        predicted = solution.predict(method.learner, trained.params, x)
        return predicted.mean, mixture_std(predicted), method.scores(trained, key, support)[method.main_score]


def load(workdir: str | os.PathLike[str]) -> Model:
    """Opens the last checkpoint of a work directory. It needs no training data, and runs no code from it."""
    folder = Workdir(workdir)
    stored = folder.read()
    trained, _, _ = Checkpoints(folder.path / "checkpoints").restore_model()
    return Model(build_method(stored.config, len(stored.schema.targets)), trained, stored.schema)


def _as_arrays(**given: ArrayLike) -> list[np.ndarray]:
    """The three arguments of `predict`, with shapes that fit each other."""
    arrays = []
    for name, values in given.items():
        try:
            array = np.asarray(values, float)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} must be a rectangular array of numbers ({error}).") from error
        if array.ndim not in (2, 3):
            raise UserError(
                f"{name} has shape {array.shape}; it must be (points, columns) or (tasks, points, columns). "
                "Write one column as values[:, None]."
            )
        if array.shape[-2] > MOST_POINTS:
            raise UserError(
                f"{name} has {array.shape[-2]:,} points, above the limit of {MOST_POINTS:,} per task."
            )
        arrays.append(array)
    x, y, queries = arrays
    if x.shape[:-1] != y.shape[:-1] or x.shape[:-2] != queries.shape[:-2]:
        raise UserError(
            f"The shapes {x.shape}, {y.shape} and {queries.shape} do not fit: x_support and y_support need "
            "the same number of points, and all three the same number of tasks."
        )
    if 0 in x.shape[:-1]:
        raise UserError("The support set is empty; a task needs at least one labelled point.")
    return arrays


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _pad_points(array: np.ndarray) -> np.ndarray:
    extra = _power_of_two(max(array.shape[1], SMALLEST_BUCKET)) - array.shape[1]
    return np.pad(array, [(0, extra if axis == 1 else 0) for axis in range(array.ndim)])
