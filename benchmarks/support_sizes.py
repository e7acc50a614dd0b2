"""False alarms and coverage at each support size, through `predict_table`, on a table's test tasks.

python -m benchmarks.support_sizes --workdir=runs/mine
"""

import logging
from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd
from absl import app, flags

from ebml_jax import Model, load
from ebml_jax.data.base import names_in
from ebml_jax.data.tables.labelled_rows import task_names
from ebml_jax.data.tables.reading import read_table
from ebml_jax.data.tables.values import read_numbers
from ebml_jax.evaluation.metrics import mean_metric
from ebml_jax.runs.workdir import Workdir

WORKDIR = flags.DEFINE_string(
    "workdir", None, "A finished run of the config `table`, on files.", required=True
)
SIZES = flags.DEFINE_list("sizes", ["1", "2", "5", "10", "20", "40", "64", "100"], "The support sizes.")
DRAWS = flags.DEFINE_integer("draws", 4, "Random support sets from each task.", lower_bound=1)
QUERIES = 20


def main(_: Sequence[str]) -> None:
    logging.getLogger("ebml_jax").setLevel(logging.WARNING)
    folder, model = Workdir(WORKDIR.value), cast(Model, load(WORKDIR.value))
    data, tested = folder.read().config.data, pd.read_csv(folder.path / "tasks.csv", dtype={"group": str})
    sheet = read_table(data.path, names_in(data.target))
    (numbers, names), target = task_names(sheet, data.task), model.targets[0]
    rows = (
        sheet.cells.select([*model.inputs])
        .to_pandas()
        .assign(**{name: read_numbers(sheet, name) for name in model.targets})
    )
    rows = rows.assign(_task=numbers)[np.isin(names, tested.group[tested.split == "id"])[numbers]].dropna(
        subset=model.targets
    )
    print("| Support size | Tasks | False alarms % | Covered % |\n| --- | --- | --- | --- |")
    for size in map(int, SIZES.value):
        large = rows[rows.groupby("_task")[target].transform("size") > size]
        drawn = pd.concat(
            [large.sample(frac=1, random_state=draw).assign(_draw=draw) for draw in range(DRAWS.value)],
            ignore_index=True,
        )
        drawn = (
            drawn.assign(_set=drawn._task * DRAWS.value + drawn._draw).groupby("_set").head(size + QUERIES)
        )
        query, truth = drawn.groupby("_set").cumcount() >= size, drawn[target]
        result = model.predict_table(
            drawn.assign(**{n: drawn[n].mask(query) for n in model.targets}), task="_set", adapt="never"
        )
        lower, upper = (result.filter(regex=f"^{end}").iloc[:, 0] for end in ("lower", "upper"))
        each = (
            result.assign(covered=truth.between(lower, upper))[query]
            .groupby("_task")[["is_ood", "covered"]]
            .mean()
        )
        figures = (
            mean_metric(name, 100 * each[name].to_numpy(), each.index.to_numpy()).values() for name in each
        )
        print(
            f"| {size} | {len(each)} | {' | '.join('{:.1f} ± {:.1f}'.format(*pair) for pair in figures)} |",
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
