"""What one would do without meta-learning, so that a report can say whether it helped."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ebml_jax.data.base import Guess, Reference
from ebml_jax.data.rows import RowTasks
from ebml_jax.data.schema import unpack_bits
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Task

RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
"""In units of the root of the number of features."""
TUNING_TASKS = 200
MOST_POOLED_CELLS = 20_000_000
MOST_POOLED_ROWS = 200_000

Kernel = Callable[..., np.ndarray]


def table_references(train: RowTasks, validation: RowTasks) -> dict[str, Reference]:
    """Each is fitted or tuned when it is first called: on the training rows, or on validation tasks."""
    tuning = functools.cache(lambda: _tuning_tasks(validation))
    boosting = functools.cache(lambda: _fit_boosting(train))
    smooth = [functools.partial(_rbf, length=length) for length in LENGTH_SCALES]
    gp = {"tanimoto_gp": [functools.partial(tanimoto, bits=train.bits)]} if train.bits else {"gp": smooth}
    return {
        "task_mean": lambda tasks: Guess(_level(tasks, tasks.support.y) + 0 * tasks.query.y),
        **{name: _tuned(kernels, tuning) for name, kernels in ({"ridge": [_linear]} | gp).items()},
        "boosting": lambda tasks: Guess(boosting()(tasks.query.x)),
        "boosting_shifted": lambda tasks: Guess(
            boosting()(tasks.query.x) + _level(tasks, tasks.support.y - boosting()(tasks.support.x))
        ),
    }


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


def _tuning_tasks(source: RowTasks) -> Task:
    sample = jax.jit(jax.vmap(type(source).sample, (None, 0)))
    return jax.device_get(sample(source, jax.random.split(new_key(0), TUNING_TASKS)))


def _linear(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first @ second.mT / first.shape[-1]


def _rbf(first: np.ndarray, second: np.ndarray, length: float) -> np.ndarray:
    squares = (first**2).sum(-1)[..., None] + (second**2).sum(-1)[..., None, :] - 2 * first @ second.mT
    return np.exp(-0.5 * squares / (length**2 * first.shape[-1]))


def _level(tasks: Task, values: np.ndarray | jax.Array) -> np.ndarray:
    """The mean over each support set."""
    return np.mean(np.asarray(values), axis=1, where=np.asarray(tasks.support.mask)[..., None], keepdims=True)


def _tuned(kernels: Sequence[Kernel], tuning: Callable[[], Task]) -> Reference:
    @functools.cache
    def best() -> tuple[Kernel, float]:
        _, y, mask = tuning().query
        means = (mean for kernel in kernels for mean in kernel_regression(tuning(), kernel, RIDGES))
        errors = [np.mean((mean - y) ** 2, axis=1, where=mask[..., None]).mean() for mean in means]
        return list(itertools.product(kernels, RIDGES))[int(np.argmin(errors))]

    return lambda tasks: Guess(kernel_regression(tasks, best()[0], best()[1:])[0])


def _fit_boosting(train: RowTasks) -> Callable[[np.ndarray | jax.Array], np.ndarray]:
    """One gradient-boosting model of all training rows, or of an even sample of them."""
    from sklearn.ensemble import HistGradientBoostingRegressor as Boosting
    from threadpoolctl import threadpool_limits

    most = min(MOST_POOLED_ROWS, MOST_POOLED_CELLS // (train.x.shape[-1] + train.bits))
    rows = slice(None, None, -(-len(train.x) // most))
    x = unpack_bits(np.asarray(train.x[rows]), train.bits)
    with threadpool_limits(1, "openmp"):  # On busy cores its threads spin, and take many times as long.
        models = [Boosting(max_iter=200, random_state=0).fit(x, y) for y in train.y[rows].T]

    def predict(x: np.ndarray | jax.Array) -> np.ndarray:
        flat = np.reshape(x, (-1, x.shape[-1]))
        return np.stack([model.predict(flat).reshape(x.shape[:-1]) for model in models], axis=-1)

    return predict
