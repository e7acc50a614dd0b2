"""The arguments of `Model.predict`, checked and turned into the numbers that a schema encodes."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ebml_jax.columns.inputs import Cyclic, Numeric
from ebml_jax.columns.schema import Column, Schema, require_usable
from ebml_jax.errors import UserError, as_user_error
from ebml_jax.settings import MOST_POINTS
from ebml_jax.tables.held_rows import Labelled

MOST_VALUES = 2_048


class Arrays(NamedTuple):
    """One task in the data's own units, or several along a leading axis."""

    support: Labelled
    queries: np.ndarray
    query_weights: np.ndarray
    """NaN where none was given."""


def as_arrays(schema: Schema, x_support: Any, y_support: Any, x_query: Any) -> Arrays:
    x_support, y_support, x_query = map(_pandas_if_frame, (x_support, y_support, x_query))
    x, (y, relations) = _values(schema.inputs, x_support, "x_support"), _labels(schema, y_support)
    queries = _values(schema.inputs, x_query, "x_query")
    if x.shape[:-1] != y.shape[:-1] or x.shape[:-2] != queries.shape[:-2]:
        raise UserError(
            f"The shapes {x.shape}, {y.shape} and {queries.shape} do not fit: x_support and y_support need "
            "the same number of points, and all three the same number of tasks."
        )
    if 0 in x.shape[:-2]:
        raise UserError("There are no tasks to predict.")
    require_usable(schema.targets, y, "y_support")
    support = Labelled(x, y, relations, _weights(schema, x_support, x, "x_support"))
    return Arrays(support, queries, _weights(schema, x_query, queries, "x_query"))


def _weights(schema: Schema, given: Any, values: np.ndarray, name: str) -> np.ndarray:
    """Only a data frame can have them, in the column that had them in training."""
    if not schema.weights or schema.weights not in getattr(given, "columns", ()):
        return np.full(values.shape[:-1], np.nan)
    from ebml_jax.tables.reading.frames import frame_sheet
    from ebml_jax.tables.reading.weights import read_weights

    sheet, labelled = frame_sheet(given, name, keep_empty=True), np.full(len(given), name == "x_support")
    weights = read_weights(sheet, schema.weights, labelled)
    sheet.refuse(schema.weights, labelled & (weights == 0), "leave out a row that has no weight")
    return weights


def _pandas_if_frame(given: Any) -> Any:
    """Columns of Polars and Arrow are found by their names too."""
    if hasattr(given, "iloc") or not hasattr(given, "__arrow_c_stream__"):
        return given
    from ebml_jax.tables.reading.frames import as_pandas

    return as_pandas(given) if hasattr(given, "columns") else given.to_pandas()


def _labels(schema: Schema, given: Any) -> tuple[np.ndarray, np.ndarray]:
    """Text, and labels of a declared kind, are read as a table's are."""
    name, targets = "y_support", schema.targets
    if hasattr(given, "iloc"):
        _require_points(len(given), name)
        frame, shape = (
            given if given.ndim == 2 else given.to_frame(targets[0].name),
            (len(given), len(targets)),
        )
    else:
        array = _shaped(targets, given, name, object)
        if not any(getattr(target, "declared", False) for target in targets):
            with contextlib.suppress(TypeError, ValueError):
                return array.astype(float), np.zeros(array.shape)
        frame, shape = _as_frame(targets, array), array.shape
    from ebml_jax.tables.reading.frames import frame_sheet
    from ebml_jax.tables.reading.labels import read_labels

    y, relations = read_labels(
        frame_sheet(frame, name, keep_empty=True),
        targets,
        schema.relation if len(frame.columns) > len(targets) else "",
    )
    return y.reshape(shape), relations.reshape(shape)


def _values(columns: tuple[Column, ...], given: Any, name: str) -> np.ndarray:
    if hasattr(given, "iloc"):
        return _from_frame(columns, given if given.ndim == 2 else given.to_frame(columns[0].name), name)
    numeric = all(isinstance(c, Numeric) or (isinstance(c, Cyclic) and not c.clock) for c in columns)
    array = _shaped(columns, given, name, float if numeric else object)
    if numeric:
        require_usable(columns, array, name)
        return array
    values = _from_frame(columns, _as_frame(columns, array), name, limited=False)
    return values.reshape(*array.shape[:-1], values.shape[-1])


def _shaped(columns: tuple[Column, ...], given: Any, name: str, dtype: type) -> np.ndarray:
    try:
        array: np.ndarray = np.asarray(given, dtype)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be a rectangular array of numbers ({error}).") from error
    if array.ndim not in (2, 3):
        raise UserError(
            f"{name} has shape {array.shape}; it must be (points, columns) or (tasks, points, columns). "
            "Write one column as values[:, None]."
        )
    _require_points(array.shape[-2], name)
    require_usable(columns, np.zeros((0, array.shape[-1])), name)
    return array


def _as_frame(columns: tuple[Column, ...], array: np.ndarray) -> Any:
    import pandas as pd

    return pd.DataFrame(array.reshape(-1, len(columns)), columns=[column.name for column in columns])


def _from_frame(columns: tuple[Column, ...], frame: Any, name: str, limited: bool = True) -> np.ndarray:
    from ebml_jax.tables.reading.columns import read_inputs
    from ebml_jax.tables.reading.frames import frame_sheet

    if limited:
        _require_points(len(frame), name)
    return read_inputs(frame_sheet(frame, name, keep_empty=True), columns)


def _require_points(count: int, name: str) -> None:
    if count > MOST_POINTS:
        raise UserError(f"{name} has {count:,} points, above the limit of {MOST_POINTS:,} per task.")


def as_target_values(schema: Schema, values: Any) -> np.ndarray:
    """(values, targets), from that or, for one target, a flat list."""
    width = len(schema.targets)
    rule = f"density_at must be at most {MOST_VALUES:,} finite numbers, of the shape (values, {width})."
    with as_user_error(rule, TypeError, ValueError):
        array = np.asarray(values, float)
        array = array.reshape(-1, width) if array.ndim < 2 and (width == 1 or not array.size) else array
    if array.shape[1:] != (width,) or len(array) > MOST_VALUES or not np.isfinite(array).all():
        raise UserError(rule)
    return array
