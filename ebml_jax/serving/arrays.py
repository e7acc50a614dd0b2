"""The arguments of `Model.predict`, checked and turned into the numbers that a schema encodes."""

import dataclasses
from typing import Any

import numpy as np

from ebml_jax.data.schema import Column, Cyclic, Numeric, Schema, require_usable
from ebml_jax.errors import UserError
from ebml_jax.task import MOST_POINTS


def as_arrays(schema: Schema, x_support: Any, y_support: Any, x_query: Any) -> tuple[np.ndarray, ...]:
    x = _values(schema.inputs, x_support, "x_support")
    # Targets may not be missing, so they do not go the way of inputs, which stands in for what is.
    y = _values(
        tuple(dataclasses.replace(column, optional=True) for column in schema.targets), y_support, "y_support"
    )
    queries = _values(schema.inputs, x_query, "x_query")
    if x.shape[:-1] != y.shape[:-1] or x.shape[:-2] != queries.shape[:-2]:
        raise UserError(
            f"The shapes {x.shape}, {y.shape} and {queries.shape} do not fit: x_support and y_support need "
            "the same number of points, and all three the same number of tasks."
        )
    if 0 in x.shape[:-1]:
        raise UserError("The support set is empty; a task needs at least one labelled point.")
    require_usable(schema.targets, y, "y_support")
    return x, y, queries


def _values(columns: tuple[Column, ...], given: Any, name: str) -> np.ndarray:
    if hasattr(given, "iloc"):
        return _from_frame(columns, given if given.ndim == 2 else given.to_frame(columns[0].name), name)
    numeric = all(isinstance(column, Numeric | Cyclic) for column in columns)
    try:
        array = np.asarray(given, float if numeric else object)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be a rectangular array of numbers ({error}).") from error
    if array.ndim not in (2, 3):
        raise UserError(
            f"{name} has shape {array.shape}; it must be (points, columns) or (tasks, points, columns). "
            "Write one column as values[:, None]."
        )
    _require_points(array.shape[-2], name)
    require_usable(columns, array if numeric else np.zeros(array.shape), name)
    if numeric:
        return array
    import pandas as pd

    frame = pd.DataFrame(array.reshape(-1, len(columns)), columns=[column.name for column in columns])
    values = _from_frame(columns, frame, name, limited=False)
    return values.reshape(*array.shape[:-1], values.shape[-1])


def _from_frame(columns: tuple[Column, ...], frame: Any, name: str, limited: bool = True) -> np.ndarray:
    from ebml_jax.data.tables.columns import read_inputs
    from ebml_jax.data.tables.reading import frame_sheet

    if limited:
        _require_points(len(frame), name)
    return read_inputs(frame_sheet(frame, name, keep_empty=True), columns)


def _require_points(count: int, name: str) -> None:
    if count > MOST_POINTS:
        raise UserError(f"{name} has {count:,} points, above the limit of {MOST_POINTS:,} per task.")
