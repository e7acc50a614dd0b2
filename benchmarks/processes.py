"""Calls in a process of their own, whose time and peak memory owe nothing to earlier ones."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable
from typing import Any


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
