"""Python runs this first in each process that `tests.small.start` starts."""

import atexit
import gc
import os
import sys

# As in conftest.py. What is frozen at the exit is not searched for garbage once more.
gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)


class WithoutTorch:
    """As where only the package is installed. tensorboardX would spend two seconds on importing it."""

    @staticmethod
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name)


if "ebml_jax.main" in sys.orig_argv:
    sys.meta_path.insert(0, WithoutTorch)

if os.environ.get("EBML_TESTS_PLOTS") == "False":
    from ebml_jax.report import canvas

    canvas.drawn = lambda makers, subject: []
