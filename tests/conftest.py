import os
import tarfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# The tests' programs are tiny, so compiling them takes far longer than running them.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One for this run and its subprocesses, so that the user's own stays untouched."""
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("EBML_DATA_DIR"):
        pytest.skip("EBML_DATA_DIR does not name a folder of real data")
    return Path(os.environ["EBML_DATA_DIR"])


@pytest.fixture(scope="session")
def gsod_dir(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weather")
    with tarfile.open(data_dir / "weather" / "gsod.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder
