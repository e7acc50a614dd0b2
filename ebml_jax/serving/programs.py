"""Compiled programs that outlive the process.

JAX's own cache finds a program only after tracing it again, which takes seconds. This one finds it by all
that the trace depends on. Any doubt about a file counts as a miss.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import math
import os
import pickle
import platform
import re
import sys
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

import ebml_jax
from ebml_jax.files import replacing
from ebml_jax.numerics.compiling import hasty

KEPT = 256
"""Files on disk. The one that has gone unused the longest makes room."""
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex", "numpy")
DIGEST_BYTES = 32

Parts = tuple[bytes, Any, Any]
"""An executable, and the trees of its arguments and its result."""
_CHANGING_OPTIONS = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Programs:
    """`identity` spells out all that the functions close over. With None, nothing is kept on disk."""

    identity: str | None = None

    def of(self, variant: str) -> "Programs":
        return Programs(self.identity and f"{self.identity} {variant}")

    def jit(self, function: Callable, name: str, in_haste: bool = False) -> Callable:
        """Like `jax.jit`, for a function of arrays that `name` tells from the others."""
        ready: dict[Any, Callable] = {}

        def call(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            arrays = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
            signature = structure, arrays, jax.config.values["jax_enable_x64"]
            if signature in ready:
                return ready[signature](*arguments)
            known = self.identity and _source_digest()
            file = _file(self.identity, known, name, in_haste, signature) if known else None
            ready[signature], result = _first_call(function, arguments, in_haste, file)
            return result

        return call


def _first_call(
    function: Callable, arguments: tuple, in_haste: bool, file: Path | None
) -> tuple[Callable, Any]:
    """The program and its result: from `file`, from that of an equal program, or compiled anew."""
    if file and (found := _tried(_read(file), arguments)):
        return found
    options = hasty() if in_haste else None
    if file is None:
        program = jax.jit(function, compiler_options=options)
        return program, program(*arguments)

    def renamed(*arguments: Any) -> Any:
        return function(*arguments)

    # A program that came from JAX's cache is serialised without its kernels. This name is never found there.
    renamed.__name__ = f"once_{uuid.uuid4().hex}"
    lowered = jax.jit(renamed, keep_unused=True, compiler_options=options).lower(*arguments)
    # Models that differ only in their data, as those of a cross-validation do, share their programs.
    shared = _file(
        lowered.as_text().replace(renamed.__name__, ""), in_haste, lowered.in_tree, lowered.out_tree
    )
    if found := _tried(parts := _read(shared), arguments):
        _write(parts, file)
        return found
    with _unseen_by_jax_cache():
        compiled = lowered.compile()
    with contextlib.suppress(Exception):
        _write(serialize_executable.serialize(compiled), file, shared)
    return compiled, compiled(*arguments)


def _file(*description: Any) -> Path | None:
    options = jax.config.values
    folder = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"]
    if not folder or "://" in folder:
        return None
    # Importing a part of JAX adds its options, most of which are off.
    chosen = sorted((name, str(value)) for name, value in options.items() if value and "_cache_" not in name)
    everything = repr((description, chosen, _platform()))
    return Path(folder, "programs", hashlib.sha256(everything.encode()).hexdigest())


def _read(file: Any) -> Parts | None:
    with contextlib.suppress(Exception):
        content = file.read_bytes()
        if content[:DIGEST_BYTES] == _digest(file, packed := content[DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(file)
            return pickle.loads(zlib.decompress(packed))
    return None


def _tried(parts: Parts | None, arguments: tuple) -> tuple[Callable, Any] | None:
    """Some faults show only when a program runs."""
    placed = (leaf.device for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    if parts:
        with contextlib.suppress(Exception):
            devices = [next(placed, jax.local_devices()[0])]
            program = serialize_executable.deserialize_and_load(*parts, execution_devices=devices)
            return program, jax.block_until_ready(program(*arguments))
    return None


def _write(parts: Any, *files: Any) -> None:
    # JAX loads LAPACK when it lowers a call to it, so such a program would crash in another process.
    if b"lapack_" in parts[0]:
        return
    with contextlib.suppress(Exception):
        packed = zlib.compress(pickle.dumps(parts), 1)
        for file in files:
            with replacing(file) as partial:
                partial.write_bytes(_digest(file, packed) + packed)
        for unused in sorted(file.parent.glob("?" * len(file.name)), key=os.path.getmtime)[:-KEPT]:
            unused.unlink()


@contextlib.contextmanager
def _unseen_by_jax_cache() -> Iterator[None]:
    """It would keep a copy that nobody can find."""
    name = "jax_persistent_cache_min_compile_time_secs"
    with _CHANGING_OPTIONS:
        before = jax.config.values[name]
        jax.config.update(name, math.inf)
        try:
            yield
        finally:
            jax.config.update(name, before)


def _digest(file: Path, content: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + content).digest()


@functools.cache
def _source_digest() -> str:
    """Empty if the files may no longer be the code that is running, as after an upgrade."""
    with contextlib.suppress(OSError):
        files = sorted(Path(ebml_jax.__file__).parent.rglob("*.py"))
        digest = hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
        if files and max(file.stat().st_ctime for file in files) < ebml_jax._IMPORTED_AT:
            return digest
    return ""


@functools.cache
def _platform() -> tuple:
    """Machines with different processors may share a home folder."""
    processor = platform.node()
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        processor = next(line for line in lines if re.match(r"flags|Features", line))
    device = jax.local_devices()[0]
    versions = sys.version, *(importlib.import_module(name).__version__ for name in LIBRARIES)
    flags = os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")
    return processor, device.device_kind, device.client.platform_version, versions, flags
