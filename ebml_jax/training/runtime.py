"""Where and how a run computes: devices, processes, precision, the compilation cache and signals."""

import contextlib
import dataclasses
import os
import platform
import re
import signal
import threading
from collections.abc import Iterator
from typing import Any, Literal

import jax
import joblib
import platformdirs

from ebml_jax.errors import UserError, as_user_error, require_range
from ebml_jax.numerics.backends import forms
from ebml_jax.settings import Count, Natural

MOST_CPU_DEVICES = 8
"""At the configs' batch sizes, more devices would spend longer waiting for each other than working."""
LARGEST_CACHE = 2**30
"""In bytes. Beyond it, the programs that have lain unused for longest go."""
LOOPBACK = r"(localhost|127\.[\d.]+|\[::1\]):\d+"
PRECISION = "jax_default_matmul_precision"


@dataclasses.dataclass(frozen=True)
class Runtime:
    """The config section `runtime`. Its settings may change when a run resumes.

    Attributes:
        micro_batch: The most tasks that a device works on at once, which bounds its memory. 0 picks
            a number that suits the device.
        precision: "float32", or "bfloat16" for the operands of matrix products during training.
            XLA may still use float32, as it does on a CPU.
        profile: Write a profiler trace of a few steps to `profile/` in the work directory.
        compilation_cache: Let the command keep compiled programs in the user's cache folder.
        cluster: Join the other processes of a Slurm job or a TPU pod, which JAX finds by itself.
        coordinator: `host:port` of process 0, to join processes by hand.
        processes: How many processes join by hand.
        process_id: This process's number among them.
    """

    micro_batch: Natural = 0
    precision: Literal["float32", "bfloat16"] = "float32"
    profile: bool = False
    compilation_cache: bool = True
    cluster: bool = False
    coordinator: str = ""
    processes: Count = 1
    process_id: int = 0

    def __post_init__(self) -> None:
        require_range("runtime", 0, self.processes - 1, process_id=self.process_id)
        if (self.processes > 1 or self.coordinator) and not re.fullmatch(r".+:\d+", self.coordinator):
            raise UserError("runtime.processes needs runtime.coordinator to be the host:port of process 0.")

    def tasks_at_once(self) -> int:
        return self.micro_batch or forms().tasks_at_once

    def products(self) -> contextlib.AbstractContextManager:
        """Sets the precision of the matrix products traced under it. Weights and sums stay in float32."""
        if self.precision == "float32":
            return float32_products()
        return jax.default_matmul_precision("BF16_BF16_F32")

    def start(self) -> None:
        """Joins the other processes, and sets the precision, which `restoring_precision` undoes."""
        # For the whole process, since a run also traces in other threads.
        jax.config.update(PRECISION, jax.config.values[PRECISION] or "highest")
        if (self.coordinator or self.cluster) and not jax.distributed.is_initialized():
            self._join()

    def _join(self) -> None:
        # The service would take over SIGTERM, which the training loop answers itself.
        jax.config.update("jax_enable_preemption_service", False)
        if address := self.coordinator:
            # A host's own name may resolve to loopback there, so JAX's default of all interfaces stands.
            bound = address if re.fullmatch(LOOPBACK, address) else None
            by_hand: Any = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bound}
            jax.distributed.initialize(address, self.processes, self.process_id, **by_hand)
        else:
            message = "runtime.cluster found no Slurm job or TPU pod; see launch/ for both."
            with as_user_error(message, ValueError):
                jax.distributed.initialize()


@contextlib.contextmanager
def float32_products() -> Iterator[None]:
    """Left alone, a TPU rounds their operands to bfloat16, and a GPU to TF32. The user's own setting wins."""
    with jax.default_matmul_precision(jax.config.values[PRECISION] or "highest"):
        yield


@contextlib.contextmanager
def restoring_precision() -> Iterator[None]:
    """Undoes that part of `Runtime.start`, for the caller's own products."""
    before = jax.config.values[PRECISION]
    try:
        yield
    finally:
        jax.config.update(PRECISION, before)


def use_all_cores() -> None:
    """Makes each core a device, as XLA barely spreads small operations over threads.

    JAX cannot undo this, so it is for a program's start and no library call. The user's own setting wins.
    """
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not chosen:
        # That fails if the program has already computed something, which keeps its devices.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(joblib.cpu_count(), MOST_CPU_DEVICES))


def use_compilation_cache() -> None:
    """In the user's cache folder, unless they have named another. It too is for a program's start."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update(
            "jax_compilation_cache_dir", str(platformdirs.user_cache_path("ebml-jax") / "compiled")
        )
        jax.config.update("jax_compilation_cache_max_size", LARGEST_CACHE)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def describe_devices() -> str:
    if (kind := jax.devices()[0].device_kind) != "cpu":
        return f"{jax.device_count()} × {kind}"
    cores = joblib.cpu_count()
    return f"{cores} {platform.machine()} core{'s' * (cores > 1)}"


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects SIGTERM and SIGINT in a list, in place of their usual effect."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    earlier = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
