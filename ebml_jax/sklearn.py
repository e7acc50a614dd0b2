"""scikit-learn estimators around `fit`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ebml_jax.errors import UserError
from ebml_jax.inference.replies import LEVEL
from ebml_jax.runs.fitting import fit
from ebml_jax.tables.reading.recipe import FEWEST_TASKS

__all__ = ["FewShotClassifier", "FewShotRegressor"]

PART_ROWS = 32
"""Without a task column, the rows are dealt into tasks of about this size."""
TWO_SIGMA = 0.9545
"""The share of a normal distribution that lies within two standard deviations of its mean."""
Column = str | int | None
Columns = Column | Sequence[str | int]


class _FewShot(BaseEstimator):
    task: Columns
    time: Column
    learner: str
    adapt: str
    settings: Mapping[str, Any] | None
    random_state: int | np.random.RandomState | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fit(self, rows: pd.DataFrame, labels: pd.DataFrame, target_kind: str, weights: Any = None) -> Self:
        if len(rows) < FEWEST_TASKS:
            raise UserError(f"X has {len(rows)} sample(s), and at least {FEWEST_TASKS} are needed.")
        given = (
            [self.task] if self.task is None or isinstance(self.task, str | int | np.integer) else self.task
        )
        time, task = (
            _name(rows, "time", self.time),
            [_name(rows, "task", each) for each in given if each is not None],
        )
        if rows.shape[1] == len(task):
            raise UserError(
                f"X has {len(task)} feature(s), only to name the task; add those to predict from."
            )
        labels = labels.rename(columns=lambda name: _unused(str(name), rows))
        self._task, self._targets = task or [_unused("task", rows.join(labels))], list(labels)
        self._dealt = not task
        table = rows.join(labels)
        weight_column = "" if weights is None else _unused("sample_weight", table)
        if weight_column:
            table[weight_column] = weights
        if self._dealt:
            table = table[table[weight_column] != 0].reset_index(drop=True) if weight_column else table
            # A task needs two rows.
            table = table if len(table) >= 2 * FEWEST_TASKS else pd.concat([table, table], ignore_index=True)
            turns = np.random.default_rng(0).permutation(len(table))
            table[self._task[0]] = turns % max(len(table) // PART_ROWS, FEWEST_TASKS)
        seed = self.random_state
        settings = {"seed": int(seed.randint(2**31 - 1) if hasattr(seed, "randint") else seed or 0)}  # type: ignore[union-attr]
        self.model_ = fit(
            table,
            task=self._task,
            target=self._targets,
            time=time,
            target_kind=target_kind,
            weights=weight_column,
            learner=self.learner,
            settings=settings | {**(self.settings or {})},
        )
        return self

    def _rows(self, X: Any, reset: bool) -> pd.DataFrame:
        """A data frame keeps the types of its columns, and an array's are named x0, x1 and so on."""
        if hasattr(X, "__arrow_c_stream__") and not hasattr(X, "iloc"):
            X = X.to_pandas()
        if not isinstance(X, pd.DataFrame):
            kept = np.asarray(X, object) if isinstance(X, list | tuple) else X
            X = check_array(
                kept, dtype=None, ensure_all_finite=False, ensure_min_samples=int(reset), estimator=self
            )
        validate_data(self, X, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{place}" for place in range(X.shape[1])])
        return pd.DataFrame(X).set_axis(names, axis=1).reset_index(drop=True).infer_objects()

    def _require_labels(self, rows: pd.DataFrame, y: Any) -> None:
        if y is None:
            raise UserError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        check_consistent_length(rows, y)

    def _labels(self, y: Any) -> np.ndarray:
        """As the model reads them: (rows, targets)."""
        raise NotImplementedError

    def _predicted(self, X: Any, support: tuple[Any, Any] | None, level: float = LEVEL) -> pd.DataFrame:
        """The columns that `predict_table` adds."""
        check_is_fitted(self)
        queries = self._rows(X, reset=False)
        table = queries.assign(**dict.fromkeys(self._targets, np.nan))
        if support is not None:
            if not isinstance(support, tuple | list) or len(support) != 2:
                raise UserError("support must be a pair of labelled rows: support=(X_known, y_known).")
            known = self._rows(support[0], reset=False)
            self._require_labels(known, support[1])
            if len(known):
                known[self._targets] = self._labels(support[1])
                table = pd.concat([table, known], ignore_index=True)
        if self._dealt:
            table[self._task[0]] = "new"
        # The user's other columns might bear the names of results.
        table = table[[*self._task, *self.model_.inputs, *self.model_.targets]]
        results = self.model_.predict_table(table, adapt=self.adapt, level=level)
        results = results.iloc[: len(queries), table.shape[1] :]
        # So might an input, and the result's name then has a prefix.
        return results.set_axis(results.columns.str.replace(r"^(ebml_)+", "", regex=True), axis=1)


class FewShotRegressor(RegressorMixin, _FewShot):
    """Learns from many tasks to predict a new one from a few labelled rows, or none.

    Args:
        task: The name or position of the column of X that names each row's task. Nested tasks have a list,
            with the outermost first. With None, all rows of a call are one task.
        time: That of a column that orders each task's rows, to forecast its later rows from its earliest.
        target_kind: "number", "positive", "count" or "proportion"; by default the labels tell.
        learner: A network to train in place of the default, such as "ebml_st_maml".
        adapt: Whether to adapt to the support set: "never", "always", or "auto" where it helps.
        settings: Other config keys, such as {"data.folds": 3}.
        random_state: The seed of training.

    Attributes:
        model_: The `ebml_jax.Model`, which gives intervals and alarms too.
    """

    def __init__(
        self,
        task: Columns = None,
        *,
        time: Column = None,
        target_kind: str = "",
        learner: str = "",
        adapt: str = "auto",
        settings: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.task, self.time, self.target_kind, self.learner = task, time, target_kind, learner
        self.adapt, self.settings, self.random_state = adapt, settings, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits and calibrates on at least 8 tasks. A row of weight w has 1/w of the noise variance."""
        if self.target_kind == "class":
            raise UserError("A regressor's target cannot be a class; use FewShotClassifier.")
        rows = self._rows(X, reset=True)
        self._require_labels(rows, y)
        labels, self._flat = self._labels(y), np.asarray(y).ndim == 1
        names = ["y"] if self._flat else [f"y{place}" for place in range(labels.shape[1])]
        names = getattr(y, "columns", [y.name] if isinstance(getattr(y, "name", None), str) else names)
        if sample_weight is not None:
            sample_weight = check_array(
                sample_weight, dtype=float, ensure_2d=False, input_name="sample_weight"
            )
            if sample_weight.shape != (len(rows),) or not sample_weight.any():
                raise UserError(
                    f"sample_weight needs a weight for each of the {len(rows):,} rows, not all zero."
                )
        return self._fit(rows, pd.DataFrame(labels, columns=names), self.target_kind, sample_weight)

    def predict(self, X: Any, support: tuple[Any, Any] | None = None, return_std: bool = False) -> Any:
        """Each task is predicted from its training rows, if it has any, and from its rows in `support`.

        Args:
            X: The rows to predict.
            support: (X_known, y_known), more labelled rows of X's tasks.
            return_std: Also return the calibrated standard deviation of each label, noise included.
        """
        results = self._predicted(X, support, TWO_SIGMA)

        def of(name: str) -> np.ndarray:
            values = results.loc[:, results.columns.str.match(name)].to_numpy(float, copy=True)
            return values[:, 0] if self._flat else values

        return (of("prediction"), (of("upper") - of("lower")) / 4) if return_std else of("prediction")

    def _labels(self, y: Any) -> np.ndarray:
        labels = check_array(y, dtype=float, ensure_2d=False, input_name="y", estimator=self)
        return labels.reshape(len(labels), -1)


class FewShotClassifier(ClassifierMixin, _FewShot):
    """`FewShotRegressor` for up to 32 classes that all tasks share. It has the same arguments, less one.

    Attributes:
        classes_: In the order of `predict_proba`'s columns.
        model_: The `ebml_jax.Model`, whose classes are places in `classes_`.
    """

    def __init__(
        self,
        task: Columns = None,
        *,
        time: Column = None,
        learner: str = "",
        adapt: str = "auto",
        settings: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.task, self.time, self.learner = task, time, learner
        self.adapt, self.settings, self.random_state = adapt, settings, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Trains and calibrates on the rows of at least 8 tasks."""
        rows = self._rows(X, reset=True)
        self._require_labels(rows, y)
        y = column_or_1d(
            check_array(y, dtype=None, ensure_2d=False, input_name="y", estimator=self), warn=True
        )
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise UserError(f"y has only one class, {self.classes_[0]}; it needs at least two.")
        return self._fit(rows, pd.DataFrame(self._labels(y), columns=["y"]), "class")

    def predict_proba(self, X: Any, support: tuple[Any, Any] | None = None) -> np.ndarray:
        """`support` is (X_known, y_known), labelled rows of X's tasks besides those of training."""
        results = self._predicted(X, support)
        # Training may have left out all rows of a rare class.
        names = [f"probability_{place}" for place in range(len(self.classes_))]
        chances = results.reindex(columns=names, fill_value=0.0).to_numpy(float)
        return chances / chances.sum(1, keepdims=True)

    def predict(self, X: Any, support: tuple[Any, Any] | None = None) -> np.ndarray:
        """The likeliest class of each row."""
        places = self.predict_proba(X, support).argmax(1)
        return self.classes_[places]

    def _labels(self, y: Any) -> np.ndarray:
        labels = column_or_1d(y)
        places = pd.Index(self.classes_).get_indexer(labels)
        if (places < 0).any():
            raise UserError(f"The label {labels[places.argmin()]} is none of the classes in training.")
        return places[:, None].astype(str)


def _name(rows: pd.DataFrame, role: str, column: Column) -> str:
    if column is None:
        return ""
    if isinstance(column, int | np.integer) and -rows.shape[1] <= column < rows.shape[1]:
        return rows.columns[column]
    if column not in rows:
        cure = "give its position, or have earlier steps keep names with set_output(transform='pandas')"
        raise UserError(f"{role} is {column!r}, and X has no such column; {cure}.")
    return str(column)


def _unused(name: str, rows: pd.DataFrame) -> str:
    while name.casefold() in map(str.casefold, rows):
        name += "_"
    return name
