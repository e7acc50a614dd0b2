"""What one would do without meta-learning, so that a report can say whether it helped."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ebml_jax.data.base import Guess, Reference
from ebml_jax.data.rows import RowTasks
from ebml_jax.data.schema import Schema, unpack_bits
from ebml_jax.data.tables.linear_mixed_model import LinearMixedModel
from ebml_jax.numerics.compiling import hasty
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Layout, Points, Task

RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
"""In units of the root of the number of features."""
TUNING_TASKS = 200
MOST_POOLED_CELLS = 20_000_000
MOST_POOLED_ROWS = 200_000

MOST_MIXED_CELLS = 2_000_000

Kernel = Callable[..., np.ndarray]
Predictor = Callable[[Task], np.ndarray]


def table_references(
    schema: Schema, train: RowTasks, validation: RowTasks, folds: np.ndarray | None, detects: bool = False
) -> dict[str, Reference]:
    """Each is fitted or tuned when it is first called: on the training rows, or on validation tasks.

    They predict the labels as they are, whatever their kind, and take a bound for the label.
    """
    layout, likelihood = schema.layout, schema.likelihood()

    def labels(x: Any, y: Any) -> Any:
        return np.asarray(likelihood.known(Points(x, y, np.ones(y.shape[:-1], bool))).y)  # type: ignore[arg-type]

    def labelled(tasks: Task) -> Task:
        support, query = (points._replace(y=labels(*points[:2])) for points in tasks[:2])
        return tasks._replace(support=support, query=query)

    def pooled(fit: Callable[[Layout, RowTasks], Predictor]) -> Predictor:
        """With cross-fitting, each task gets a model that was fitted without its fold."""
        whole = functools.cache(lambda: train.replace(y=labels(train.x, train.y)))
        fitted = functools.cache(lambda fold: fit(layout, _without_fold(whole(), fold)))

        def predict(tasks: Task) -> np.ndarray:
            if folds is None:
                return fitted(None)(tasks)
            guesses, own = np.zeros(tasks.query.y.shape), folds[tasks.group]
            for fold in np.unique(own):
                guesses[own == fold] = fitted(fold)(jax.tree.map(lambda part: part[own == fold], tasks))  # noqa: B023
            return guesses

        return predict

    tuning, boosting = functools.cache(lambda: labelled(_tuning_tasks(validation))), pooled(_fit_boosting)
    smooth = [functools.partial(_rbf, length=length) for length in LENGTH_SCALES]
    gp = {"tanimoto_gp": [functools.partial(tanimoto, bits=train.bits)]} if train.bits else {"gp": smooth}
    predictors = {
        "mixed_model": pooled(_fit_mixed_model),
        "task_mean": lambda tasks: _level(tasks, tasks.support.y) + 0 * tasks.query.y,
        **{name: _tuned(kernels, tuning) for name, kernels in ({"ridge": [_linear]} | gp).items()},
        "boosting": boosting,
        "boosting_shifted": lambda tasks: (
            boosting(tasks) + _level(tasks, tasks.support.y - boosting(tasks._replace(query=tasks.support)))
        ),
    }

    def guessing(predict: Predictor) -> Reference:
        return lambda tasks: Guess(predict(labelled(tasks)))

    references = {name: guessing(each) for name, each in predictors.items()}
    if detects and train.bits:
        distance = pooled(_fit_nearest_molecule)
        references["nearest_tanimoto"] = lambda tasks: Guess(score=distance(tasks)[:, 0, 0])
    return references


def _without_fold(train: RowTasks, fold: int | None) -> RowTasks:
    """The sets that are not in the fold."""
    if fold is None or train.fold_starts is None:
        return train
    others = np.delete(np.arange(len(train.starts)), slice(*train.fold_starts[fold : fold + 2]))
    return train.replace(starts=train.starts[others], lengths=train.lengths[others])


def _rows_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    )


def kernel_regression(tasks: Task, kernel: Kernel, ridges: Sequence[float]) -> list[np.ndarray]:
    """For each ridge, the mean of a GP on each task alone, whose constant term is free."""
    (x, y, mask), level = tasks.support, _level(tasks, tasks.support.y)
    gram = (kernel(x, x).astype(float) + 100) * mask[:, None] * mask[:, :, None]
    cross = (kernel(tasks.query.x, x).astype(float) + 100) * mask[:, None]
    identity = np.eye(mask.shape[-1])
    return [level + cross @ np.linalg.solve(gram + ridge * identity, y - level) for ridge in ridges]


def tanimoto(first: np.ndarray, second: np.ndarray, bits: int) -> np.ndarray:
    first, second = first[..., -bits:], second[..., -bits:]
    shared = first @ second.mT
    return shared / np.maximum(first.sum(-1)[..., None] + second.sum(-1)[..., None, :] - shared, 1)


def nearest_distances(bits: np.ndarray, known: np.ndarray) -> np.ndarray:
    """One less each fingerprint's Tanimoto similarity to the nearest of the `known`. Both are packed."""

    def distinct(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, which = np.unique(packed.astype(np.uint8), axis=0, return_inverse=True)
        return np.unpackbits(rows, axis=-1), which.ravel()

    (asked, which), others = distinct(bits), distinct(known)[0]
    nearest, asked = np.zeros(len(asked)), asked.astype(np.float32)
    for block in np.array_split(others, -(-len(others) * len(asked) // MOST_POOLED_CELLS)):
        nearest = np.maximum(
            nearest, tanimoto(asked, block.astype(np.float32), asked.shape[1]).max(-1, initial=0)
        )
    return 1 - nearest[which]


def _fit_nearest_molecule(_: Layout, train: RowTasks) -> Predictor:
    """It gives each query the support set's mean distance."""
    known = np.asarray(train.x)[
        _rows_of(np.asarray(train.starts), np.asarray(train.lengths)), -train.bits // 8 :
    ]

    def predict(tasks: Task) -> np.ndarray:
        packed = np.packbits(np.asarray(tasks.support.x[..., -train.bits :]) > 0, axis=-1)
        distances = nearest_distances(packed.reshape(-1, packed.shape[-1]), known)
        return _level(tasks, distances.reshape(*packed.shape[:2], 1)) + 0 * tasks.query.y

    return predict


def _tuning_tasks(source: RowTasks) -> Task:
    def sample(source: RowTasks) -> Task:
        return jax.vmap(source.sample)(jax.random.split(new_key(0), TUNING_TASKS))

    return jax.device_get(jax.jit(sample, compiler_options=hasty())(source))


def _linear(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first @ second.mT / first.shape[-1]


def _rbf(first: np.ndarray, second: np.ndarray, length: float) -> np.ndarray:
    squares = (first**2).sum(-1)[..., None] + (second**2).sum(-1)[..., None, :] - 2 * first @ second.mT
    return np.exp(-0.5 * squares / (length**2 * first.shape[-1]))


def _level(tasks: Task, values: np.ndarray | jax.Array) -> np.ndarray:
    """The mean over each support set."""
    return np.mean(np.asarray(values), axis=1, where=np.asarray(tasks.support.mask)[..., None], keepdims=True)


def _tuned(kernels: Sequence[Kernel], tuning: Callable[[], Task]) -> Predictor:
    @functools.cache
    def best() -> tuple[Kernel, float]:
        _, y, mask = tuning().query
        means = (mean for kernel in kernels for mean in kernel_regression(tuning(), kernel, RIDGES))
        errors = [np.mean((mean - y) ** 2, axis=1, where=mask[..., None]).mean() for mean in means]
        return list(itertools.product(kernels, RIDGES))[int(np.argmin(errors))]

    return lambda tasks: kernel_regression(tasks, best()[0], best()[1:])[0]


def _fit_boosting(_: Layout, train: RowTasks) -> Predictor:
    """One gradient-boosting model of all training rows, or of an even sample of them."""
    from sklearn.ensemble import HistGradientBoostingRegressor as Boosting
    from threadpoolctl import threadpool_limits

    most = min(MOST_POOLED_ROWS, MOST_POOLED_CELLS // (train.x.shape[-1] + train.bits))
    rows = _rows_of(np.asarray(train.starts), np.asarray(train.lengths))
    rows = rows[:: -(-len(rows) // most)]
    x = unpack_bits(np.asarray(train.x[rows]), train.bits)
    with threadpool_limits(1, "openmp"):  # On busy cores its threads spin, and take many times as long.
        models = [Boosting(max_iter=200, random_state=0).fit(x, y) for y in train.y[rows].T]

    def predict(tasks: Task) -> np.ndarray:
        flat = np.reshape(tasks.query.x, (-1, x.shape[-1]))
        return np.stack([model.predict(flat) for model in models], axis=-1).reshape(tasks.query.y.shape)

    return predict


def _fit_mixed_model(layout: Layout, train: RowTasks) -> Predictor:
    """On all training tasks, or on an even sample of them."""
    some = slice(
        None,
        None,
        min(
            -(-int(train.lengths.sum()) * len(layout.columns) // MOST_MIXED_CELLS),
            len(train.starts) // 50 + 1,
        ),
    )
    lengths = np.asarray(train.lengths[some])
    rows = _rows_of(np.asarray(train.starts[some]), lengths)
    dense, levels, _ = layout.split(np.asarray(train.x[rows], float))
    slopes = list(layout.numbers or range(len(layout.columns))) if layout.time is None else [layout.time]
    starts = np.cumsum(lengths) - lengths
    models = [
        LinearMixedModel.fit(dense, levels, y, starts, slopes) for y in np.asarray(train.y[rows], float).T
    ]

    def predict(tasks: Task) -> np.ndarray:
        (x, support_levels, _), queries = layout.split(tasks.support.x), layout.split(tasks.query.x)[:2]
        supports = (tasks.support._replace(x=x, y=y) for y in np.moveaxis(np.asarray(tasks.support.y), -1, 0))
        pairs = zip(models, supports, strict=True)
        return np.stack(
            [model.predict(support, support_levels, *queries) for model, support in pairs], axis=-1
        )

    return predict
