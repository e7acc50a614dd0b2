"""Independent pieces of NumPy's work, on all cores."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import joblib
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """BLAS gains nothing from threads on small matrices, so each thread gets an item of its own."""
    threads = concurrent.futures.ThreadPoolExecutor(joblib.cpu_count())
    try:
        with _blas().limit(limits=1, user_api="blas"):
            return list(threads.map(function, items))
    finally:
        threads.shutdown(cancel_futures=True)


@functools.cache
def _blas() -> ThreadpoolController:
    """Finding the libraries takes longer than most of the work that they are limited for."""
    return ThreadpoolController()
