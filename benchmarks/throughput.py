"""Times training, scoring and adaptation, beside PyTorch if it is installed. Use a quiet machine.

python -m benchmarks.throughput --models=st_maml --sweeps=batch --batches=32,256
"""

import dataclasses
import importlib.util
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app, flags
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks.cases import MODELS, SWEEPS, TORCH_FORMS, plan
from benchmarks.processes import in_new_process

MODEL_NAMES = flags.DEFINE_list("models", list(MODELS), "Which models to time.")
SWEEP_NAMES = flags.DEFINE_list("sweeps", list(SWEEPS), "Which sweeps to run.")
BATCHES = flags.DEFINE_list("batches", ["1", "32", "256", "4096"], "Tasks per step in the batch sweep.")
FORMS = flags.DEFINE_list("torch", list(TORCH_FORMS), "Which PyTorch forms to time; empty for none.")
SECONDS = flags.DEFINE_float("seconds", 2.0, "How long each case is timed.", lower_bound=0)
OUTPUT = flags.DEFINE_string(
    "output", "runs/throughput", "The folder for throughput.json and throughput.png."
)
for holder, choices in ((MODEL_NAMES, MODELS), (SWEEP_NAMES, SWEEPS), (FORMS, TORCH_FORMS)):
    flags.register_validator(holder, set(choices).issuperset, f"choose from {', '.join(choices)}")
flags.register_validator(
    BATCHES, lambda sizes: all(size.isdigit() and int(size) for size in sizes), "give counts"
)

LABELS = {"jax": "ebml-jax", "loop": "PyTorch loop", "vmap": "PyTorch vmap", "compile": "PyTorch compiled"}


def tabulate(records: list[dict[str, Any]], matrix_rate: float) -> pd.DataFrame:
    """Adds the share of the matrix-product rate, and how many times faster ebml-jax is than a PyTorch row."""
    table = pd.DataFrame(records)
    table["matrix_share"] = table.pop("flops_per_task").astype(float) * table.tasks_per_second / matrix_rate
    ours = (
        table[(table.sweep == "batch") & (table.form == "jax")].set_index(["model", "batch"]).tasks_per_second
    )
    table["jax_speedup"] = [
        None if row.form == "jax" else ours[row.model, row.batch] / row.tasks_per_second
        for row in table.itertuples()
    ]
    return table.astype({"jax_speedup": float})


def draw(table: pd.DataFrame, path: Path) -> None:
    models = table.model.unique()
    figure = Figure(figsize=(11, 3 * len(models)), layout="constrained")
    for row, model in zip(figure.subplots(len(models), 3, squeeze=False), models, strict=True):
        own = table[table.model == model]
        batches = own[own.sweep == "batch"]
        for colour, (form, label) in enumerate(LABELS.items()):
            if len(line := batches[batches.form == form]):
                row[0].loglog(line.batch, line.tasks_per_second, "o-", color=f"C{colour}", label=label)
                row[1].semilogx(line.batch, line.peak_megabytes, "o-", color=f"C{colour}")
        steps = own[own.sweep == "steps"]
        row[2].plot(steps.steps, 1e3 * steps.batch / steps.tasks_per_second, "o-")
        row[0].set(title=model, xlabel="tasks per step", ylabel="tasks per second")
        row[1].set(xlabel="tasks per step", ylabel="peak memory, MB", ylim=(0, None))
        row[2].set(xlabel="SGLD or inner steps", ylabel="ms per step", xlim=(0, None), ylim=(0, None))
        if len(batches):
            row[0].legend(fontsize=8)
            for axes in row[:2]:
                axes.set_xticks(sizes := batches.batch.unique(), map(str, sizes))
                axes.set_xticks([], minor=True)
    figure.savefig(path, dpi=110)


def main(_: Sequence[str]) -> None:
    from benchmarks.measure import describe_machine, measure

    forms = FORMS.value if importlib.util.find_spec("torch") else []
    if FORMS.value and not forms:
        print("To compare with PyTorch, run `pip install '.[benchmark]'`.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    machine = in_new_process(describe_machine, SECONDS.value)
    batches = sorted({*map(int, BATCHES.value)})
    cases = plan(MODEL_NAMES.value, SWEEP_NAMES.value, batches, forms, machine["devices"])
    if not cases:
        raise app.UsageError("These flags leave nothing to time.", 2)
    folder, records = Path(OUTPUT.value), []
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for case in tqdm(cases):
            records.append(dataclasses.asdict(case) | in_new_process(measure, case, SECONDS.value))
            # Written after each case, so that a late failure loses nothing.
            table = tabulate(records, machine["matrix_flops_per_second"])
            results = {"machine": machine, "cases": json.loads(table.to_json(orient="records"))}
            (folder / "throughput.json").write_text(json.dumps(results, indent=2) + "\n")
    draw(table, folder / "throughput.png")
    shown = table.replace({"steps": {0: "config"}, "devices": {0: machine["devices"]}})
    print(shown.to_string(index=False, na_rep="", float_format=lambda x: f"{x:,.{0 if x >= 100 else 2}f}"))
    print(
        f"Large matrix products: {machine['matrix_flops_per_second'] / 1e9:,.0f} GFLOP/s. Results: {folder}"
    )


if __name__ == "__main__":
    app.run(main)
