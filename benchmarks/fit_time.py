"""Times `fit` on a made-up table, from an empty compilation cache to the report.

python -m benchmarks.fit_time --tasks=100 --rows=12
"""

import resource
import tempfile
import time
from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd
from absl import app, flags

import ebml_jax


def made_up(tasks: int, rows: int) -> pd.DataFrame:
    generator, task = np.random.default_rng(0), np.arange(tasks).repeat(rows)
    (a, b, noise), (height, slope) = generator.normal(size=(3, len(task))), generator.normal(size=(2, tasks))
    y = height[task] + (1 + slope[task] / 2) * a + np.sin(2 * b) + 0.3 * noise
    return pd.DataFrame({"task": task, "a": a, "b": b, "c": generator.choice(list("uvw"), len(task)), "y": y})


def main(_: Sequence[str]) -> None:
    table = made_up(flags.FLAGS.tasks, flags.FLAGS.rows)
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        began = time.perf_counter()
        ebml_jax.fit(table, task="task", target="y")
        seconds = time.perf_counter() - began
    print(f"{seconds:.0f} s, and {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    flags.DEFINE_integer("tasks", 100, "Tasks in the table.", lower_bound=8)
    flags.DEFINE_integer("rows", 12, "Rows in each.", lower_bound=2)
    app.run(main)
