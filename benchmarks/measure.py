"""Times one case. Each runs in a process of its own, so that its compile time and peak memory are its own."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from benchmarks.cases import MODELS, Case
from ebml_jax.config import build, build_data, build_method, read_config, update
from ebml_jax.data import Source
from ebml_jax.inference.method import Trained
from ebml_jax.numerics.keys import new_key
from ebml_jax.training.mesh import TaskMap, place, task_mesh
from ebml_jax.training.runtime import Runtime
from ebml_jax.training.settings import Training
from ebml_jax.training.step import Trainer

Work = Callable[[int], Any]
"""Does that many batches, and returns when they are done."""

ROUNDS = 5
MATRIX_SIZE = 2048


def measure(case: Case, seconds: float) -> dict[str, float | None]:
    Runtime(compilation_cache=False).start()
    config = case_config(case)
    splits = build_data(config).load()
    source = splits.train
    trainer = Trainer(
        build_method(config, splits.schema), build(Training(), config.train), task_mesh(case.devices or None)
    )
    make = torch_steps if case.form != "jax" else jax_steps if case.work == "train" else test_time
    first, usual = time_work(make(case, trainer, source), seconds)
    memory = peak_memory(case)
    return {
        "tasks_per_second": case.batch / usual,
        "compile_seconds": max(first - usual, 0),
        "peak_megabytes": memory / 1e6,
        "flops_per_task": flops_per_task(trainer, source)
        if (case.work, case.form) == ("train", "jax")
        else None,
    }


def case_config(case: Case) -> ConfigDict:
    config = update(read_config(MODELS[case.model]), {"train.batch_size": case.batch})
    if not case.steps:
        return config
    if "energy" in config:
        return update(config, {"energy.data.sgld.steps": case.steps, "energy.prior.sgld.steps": case.steps})
    # The same distance in smaller steps. At the config's rate a long loop can diverge.
    rate = config.learner.inner.rate / case.steps
    return update(
        config, {"learner.inner.steps": case.steps, "learner.inner.rate": rate, "learner.inner.remat": True}
    )


def time_work(work: Work, seconds: float) -> tuple[float, float]:
    """The seconds of the first batch, and the median seconds of later ones."""

    def timed(count: int) -> float:
        began = time.perf_counter()
        work(count)
        return (time.perf_counter() - began) / count

    first, count = timed(1), 1
    for _ in range(2):
        count = max(1, round(seconds / ROUNDS / timed(count)))
    return first, statistics.median(timed(count) for _ in range(ROUNDS))


def jax_steps(case: Case, trainer: Trainer, source: Source) -> Work:
    state, source = place(trainer.mesh, (trainer.start(new_key(0), source), source))

    def work(count: int) -> None:
        limits = place(trainer.mesh, (np.int32(count), np.int32(trainer.settings.steps)))
        reached = trainer.advance(state, source, *limits)
        if reached.step < count or reached.skipped:
            raise RuntimeError("Training diverged, so some of the timed updates did not happen.")

    return work


def test_time(case: Case, trainer: Trainer, source: Source) -> Work:
    """Scoring or adaptation as evaluation does it, with the transfers to and from the host."""
    method, trained = trainer.method, Trained(trainer.start(new_key(0), source).params, np.float32(0))
    support = jax.device_get(
        jax.jit(jax.vmap(source.sample))(jax.random.split(new_key(0), case.batch)).support
    )
    function = method.scores if case.work == "score" else method.adapt
    mapped = TaskMap(
        trainer.mesh, lambda shared, item: function(shared, new_key(0), item), trainer.runtime.tasks_at_once()
    )
    return lambda count: [mapped(trained, support) for _ in range(count)]


def torch_steps(case: Case, trainer: Trainer, source: Source) -> Work:
    import torch

    from benchmarks.pytorch.training import TorchTrainer

    if torch.cuda.is_available():
        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("highest")  # As ebml-jax asks for.
    # Random weights of the right shapes, so that no XLA compilation counts towards this process's memory.
    shapes, generator = jax.eval_shape(trainer.init, new_key(0), source).params, np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: 0.1 * generator.standard_normal(leaf.shape, np.float32), shapes)
    twin = TorchTrainer(trainer.method, source, trainer.settings, params, case.form)

    def work(count: int) -> None:
        for _ in range(count):
            twin.step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return work


def flops_per_task(trainer: Trainer, source: Source) -> float:
    """XLA's count for one task's loss and gradient."""

    def loss(*arguments: Any) -> Any:
        return sum(trainer.method.losses(*arguments)[0].values())

    key = new_key(0)
    params, task = jax.eval_shape(trainer.init, key, source).params, jax.eval_shape(source.sample, key)
    with jax.disable_jit():  # XLA would count the body of a loop once.
        costs: Any = jax.jit(jax.grad(loss)).lower(params, key, task).cost_analysis()
    return costs["flops"]


def peak_memory(case: Case) -> int:
    """In bytes: of the accelerator if there is one, or else of the whole process."""
    if case.form != "jax" and sys.modules["torch"].cuda.is_available():
        return sys.modules["torch"].cuda.max_memory_allocated()
    if device := jax.local_devices()[0].memory_stats():
        return device["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_machine(seconds: float) -> dict[str, Any]:
    """The devices, and their rate on large float32 matrix products."""
    Runtime(compilation_cache=False).start()
    mesh = task_mesh()
    ones = np.ones((mesh.size, MATRIX_SIZE, MATRIX_SIZE), np.float32)
    matrices, square = place(mesh, ones, *mesh.axis_names), jax.jit(lambda each: each @ each)
    _, usual = time_work(lambda count: [square(matrices).block_until_ready() for _ in range(count)], seconds)
    return {
        "device": jax.devices()[0].device_kind,
        "devices": mesh.size,
        "jax": jax.__version__,
        "matrix_flops_per_second": 2 * mesh.size * MATRIX_SIZE**3 / usual,
    }
