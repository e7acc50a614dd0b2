"""`fit` with its defaults on the weather files or the assays, judged on tasks that it was never given.

python -m benchmarks.held_out --data=data/ weather_table assays

They are the test tasks of the fixed split, so the figures pair with those of `benchmarks.reproduce`.
"""

import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from absl import app, flags

import ebml_jax
from benchmarks.runs import DATA_SETS, QUICK
from ebml_jax.data import Source
from ebml_jax.data.rows import RowTasks
from ebml_jax.data.table import Table
from ebml_jax.distributions.latent import likelihood_for
from ebml_jax.evaluation.evaluator import STREAMS, draw_task
from ebml_jax.evaluation.metrics import mean_metric
from ebml_jax.settings import names_in
from ebml_jax.tables.reading.labelled_rows import task_names
from ebml_jax.tables.reading.sources import read_table
from ebml_jax.task import Task

NAMES = ("weather_table", "assays")
TASKS = 1_000
QUERIES = 20


def draw(source: Source, count: int = TASKS) -> Task:
    sample = jax.jit(jax.vmap(draw_task, (None, None, None, 0)))
    return jax.device_get(sample(source, 0, STREAMS.index("test"), np.arange(count)))


class HeldOut:
    """A table, split into the tasks that every model may learn from and those that judge it."""

    def __init__(self, table: Table) -> None:
        sheet = read_table(table.path, [table.task, table.target])
        rows, (numbers, names) = table.labelled_rows(sheet), task_names(sheet, table.task)
        parts, _ = table.hold_out(rows.sets(numbers, table.min_rows, names), names)
        parts["train"] = [*parts["train"], *parts["validation"], *parts["calibration"]]
        self.table, self.splits = table, table.assemble(rows, parts, names=tuple(names))
        self.frame = sheet.cells.select([table.task, *names_in(table.inputs), table.target]).to_pandas()
        self.training = self.frame.iloc[np.sort(np.concatenate([members for _, members in parts["train"]]))]
        (groups, members), places = zip(*parts["test"], strict=True), np.arange(len(sheet))[:, None]
        self.places = RowTasks.gather(places, places, members, groups, table.sizes([2])["test"])

    def answers(self, model: ebml_jax.Model, tasks: Task, adapt: str = "never") -> pd.DataFrame:
        """One row for each query of `tasks`, whose inputs are places in the table."""
        target, (support, query) = self.table.target, tasks[:2]
        parts = [
            self.frame.iloc[points.x[points.mask, 0]].assign(episode=points.mask.nonzero()[0])
            for points in (support, query)
        ]
        rows = pd.concat([parts[0], parts[1].assign(**{target: None})], ignore_index=True)
        result = model.predict_table(rows, task="episode", adapt=adapt)[len(parts[0]) :]
        truth = parts[1][target].to_numpy(float)
        return result.assign(covered=(result.lower <= truth) & (truth <= result.upper))

    def errors(self, model: ebml_jax.Model) -> pd.DataFrame:
        tasks, places, schema = draw(self.splits.test), draw(self.places), self.splits.schema

        def ours(adapt: str) -> np.ndarray:
            guess, answers = np.zeros(tasks.query.y.shape), self.answers(model, places, adapt)
            guess[tasks.query.mask] = schema.encode_targets(answers[["prediction"]].to_numpy())
            return guess

        guesses = {f"ebml_deep_mixed, adapt={adapt}": ours(adapt) for adapt in ("auto", "never")}
        guesses |= {name: np.asarray(each(tasks).mean) for name, each in self.splits.references.items()}
        measure = jax.vmap(
            lambda guess, query: likelihood_for(schema).metrics(guess, query, schema.target_scale)
        )
        errors = {name: measure(guess, tasks.query) for name, guess in guesses.items()}
        return pd.DataFrame(
            {
                title: {name: with_interval(each[key], tasks.group, 3) for name, each in errors.items()}
                for key, title in (("mse", "MSE"), ("r2", "Mean R²"))
            }
        )

    def calibration(self, model: ebml_jax.Model, size: int) -> dict[str, str]:
        sizes = dataclasses.replace(
            self.places.sizes, shots=max(size, 1), min_shots=max(size, 1), queries=QUERIES
        )
        tasks = draw(self.places.replace(sizes=sizes), TASKS // 2)
        tasks = tasks._replace(support=tasks.support._replace(mask=tasks.support.mask & (size > 0)))
        each = 100 * self.answers(model, tasks).groupby("episode")[["is_ood", "covered"]].mean()
        titles = {"is_ood": "False alarms %", "covered": "Covered %"}
        return {title: with_interval(each[name], tasks.group, 1) for name, title in titles.items()}


def with_interval(values: Any, groups: Any, digits: int) -> str:
    return " ± ".join(f"{part:.{digits}f}" for part in mean_metric("", np.asarray(values), groups).values())


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    logging.getLogger("ebml_jax").setLevel(logging.ERROR)
    for name in arguments[1:] or NAMES:
        if name not in NAMES or not (path := DATA_SETS[QUICK[name].data].find(Path(options.data))):
            raise app.UsageError(f"Choose from {', '.join(NAMES)}, whose files must be under --data.", 2)
        settings = QUICK[name].settings
        table = Table(path=str(path), **{key.removeprefix("data."): value for key, value in settings.items()})
        held_out, began = HeldOut(table), time.perf_counter()
        workdir = Path(options.output, name)
        model = ebml_jax.fit(held_out.training, target=table.target, workdir=workdir, settings=settings)
        print(
            f"\n{name}: trained in {time.perf_counter() - began:.0f} s\n{held_out.errors(model)}\n",
            flush=True,
        )
        print(
            pd.DataFrame({size: held_out.calibration(model, int(size)) for size in options.sizes}).T,
            flush=True,
        )


if __name__ == "__main__":
    flags.DEFINE_string("data", "data", "The folder of the data sets.")
    flags.DEFINE_string("output", "runs/held_out", "The folder for the work directories.")
    flags.DEFINE_list("sizes", ["0", "1", "2", "5", "10", "20", "64", "100"], "Support sizes to check.")
    app.run(main)
