"""The arguments of `Model.predict`, checked and turned into the numbers that a schema encodes."""

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ebml_jax.columns.inputs import Categorical, Cyclic, Numeric
from ebml_jax.columns.schema import Column, Schema, require_usable
from ebml_jax.errors import UserError, as_user_error
from ebml_jax.tables.held_rows import Labelled
from ebml_jax.tables.reading.limits import require_size

if TYPE_CHECKING:  # It imports pandas and Arrow, which arrays of numbers can do without.
    from ebml_jax.tables.reading.sheet import Sheet

MOST_VALUES = 2_048


class Arrays(NamedTuple):
    """One task in the data's own units, or several along a leading axis."""

    support: Labelled
    queries: np.ndarray
    query_weights: np.ndarray
    """NaN where none was given."""


def as_arrays(schema: Schema, x_support: Any, y_support: Any, x_query: Any) -> Arrays:
    x_support, y_support, x_query = map(_pandas_if_frame, (x_support, y_support, x_query))
    queries = _values(schema, x_query, "x_query")
    # A task without labels may give them as [], which has no columns to count.
    x = queries[..., :0, :] if _is_empty(x_support) else _values(schema, x_support, "x_support")
    require_size("x_support", labelled=x.shape[-2])
    no_labels = np.zeros((*x.shape[:-2], 0, len(schema.targets)))
    y, relations = (no_labels, no_labels) if _is_empty(y_support) else _labels(schema, y_support)
    if x.shape[:-1] != y.shape[:-1] or x.shape[:-2] != queries.shape[:-2]:
        raise UserError(
            f"The shapes {x.shape}, {y.shape} and {queries.shape} do not fit: x_support and y_support need "
            "the same number of points, and all three the same number of tasks."
        )
    if 0 in x.shape[:-2]:
        raise UserError("There are no tasks to predict.")
    require_usable(schema.targets, y, "y_support")
    support = Labelled(x, y, relations, _weights(schema, x_support, x, "x_support"))
    return with_carried_values(
        schema, Arrays(support, queries, _weights(schema, x_query, queries, "x_query"))
    )


def with_carried_values(schema: Schema, task: Arrays, held: np.ndarray | None = None) -> Arrays:
    """Where an input stood on rows of its own in training, a row that lacks it takes its task's.

    `held` has the inputs of the task's training rows.
    """
    carried = [(place, c) for place, c in enumerate(schema.inputs) if c.spelling and c.spelling.carried]
    parts = [task.queries[..., :0, :] if held is None else held, task.support.x, task.queries]
    if not carried or not (x := np.concatenate(parts, axis=-2)).size:
        return task
    for place, column in carried:
        given = ~_lacking(column, x[..., place])
        above = np.maximum.accumulate(np.where(given, np.arange(given.shape[-1]), -1), axis=-1)
        sources = np.where(above < 0, given.argmax(-1, keepdims=True), above)
        x[..., place] = np.take_along_axis(x[..., place], sources, axis=-1)
    _, support, queries = np.split(x, np.cumsum([part.shape[-2] for part in parts[:2]]), axis=-2)
    return task._replace(support=task.support._replace(x=support), queries=queries)


def _lacking(column: Column, values: np.ndarray) -> np.ndarray:
    also_zeros = bool(column.spelling and column.spelling.carried == "zeros")
    if not isinstance(column, Categorical):
        return np.isnan(values) | (values == 0) & also_zeros
    blanks = ("", "0") if also_zeros else ("",)
    return np.isin(values, [-1, *(place for place, level in enumerate(column.levels) if level in blanks)])


def _is_empty(given: Any) -> bool:
    """Whether it has no rows, and says nothing of tasks."""
    return hasattr(given, "__len__") and getattr(given, "ndim", 1) in (1, 2) and not len(given)


def _sheet(schema: Schema, frame: Any, name: str) -> "Sheet":
    from ebml_jax.tables.reading.frames import frame_sheet
    from ebml_jax.tables.reading.new_rows import reading_for

    return frame_sheet(frame, name, keep_empty=True, reading=reading_for(schema))


def _weights(schema: Schema, given: Any, values: np.ndarray, name: str) -> np.ndarray:
    """Only a data frame can have them, in the column that had them in training."""
    if not schema.weights or schema.weights not in getattr(given, "columns", ()):
        return np.full(values.shape[:-1], np.nan)
    from ebml_jax.tables.reading.weights import read_weights

    sheet, labelled = _sheet(schema, given, name), np.full(len(given), name == "x_support")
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
        frame, shape = (
            given if given.ndim == 2 else given.to_frame(targets[0].name),
            (len(given), len(targets)),
        )
    else:
        array = _shaped(targets, given, name, object)
        is_spelled = any(each.spelling and (each.spelling.codes or _has_text(array)) for each in targets)
        if not (is_spelled or any(getattr(target, "declared", False) for target in targets)):
            with contextlib.suppress(TypeError, ValueError):
                return array.astype(float), np.zeros(array.shape)
        frame, shape = _as_frame(targets, array), array.shape
    from ebml_jax.tables.reading.labels import read_labels

    y, relations = read_labels(
        _sheet(schema, frame, name),
        targets,
        schema.relation if len(frame.columns) > len(targets) else "",
    )
    return y.reshape(shape), relations.reshape(shape)


def _values(schema: Schema, given: Any, name: str) -> np.ndarray:
    columns = schema.inputs
    if hasattr(given, "iloc"):
        return _from_frame(schema, given if given.ndim == 2 else given.to_frame(columns[0].name), name)
    numeric = all(isinstance(c, Numeric) or (isinstance(c, Cyclic) and not c.clock) for c in columns)
    # Text such as 250.000 is no number until it is read by the spelling of training.
    if numeric and not (columns[0].spelling and _has_text(given)):
        array = _shaped(columns, given, name, float)
        require_usable(columns, array, name)
        return array
    array = _shaped(columns, given, name, object)
    values = _from_frame(schema, _as_frame(columns, array), name, points=array.shape[-2])
    return values.reshape(*array.shape[:-1], values.shape[-1])


def _has_text(given: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(given)
        return (
            array.dtype.kind == "U" or array.dtype == object and any(isinstance(v, str) for v in array.flat)
        )
    return False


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
    require_size(name, cells=array.size)
    require_usable(columns, np.zeros((0, array.shape[-1])), name)
    return array


def _as_frame(columns: tuple[Column, ...], array: np.ndarray) -> Any:
    import pandas as pd

    return pd.DataFrame(array.reshape(-1, len(columns)), columns=[column.name for column in columns])


def _from_frame(schema: Schema, frame: Any, name: str, points: int = 0) -> np.ndarray:
    """With `points`, each so many rows are a task."""
    from ebml_jax.tables.reading.carrying import with_carried
    from ebml_jax.tables.reading.columns import read_inputs

    if not len(frame):
        return np.zeros((0, schema.raw_width))
    tasks = np.arange(len(frame)) // (points or len(frame))
    return read_inputs(with_carried(_sheet(schema, frame, name), schema.inputs, tasks), schema.inputs)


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
