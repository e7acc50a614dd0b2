"""`fit` with its defaults beside a mixed model, GPBoost and pooled boosting, on eight real grouped data sets.

pip install -e '.[grouped]' && python -m benchmarks.grouped [NAME...]
"""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags

import ebml_jax
from benchmarks.grouped_data import PROBLEMS, Problem, episodes, load, splits
from benchmarks.grouped_peers import PEERS, Design

SEED = flags.DEFINE_integer("seed", 0, "Decides which tasks are held out.")
DRAWS = flags.DEFINE_integer("draws", 5, "Random support sets from each held-out task.", lower_bound=1)
OUTPUT = flags.DEFINE_string("output", "runs/grouped", "The folder for grouped.csv.")
OURS = "ebml-jax"


def measure(
    problem: Problem, training: pd.DataFrame, held_out: pd.DataFrame, forecast: bool, draws: int
) -> dict[str, float]:
    """Each model's MSE on the same rows of the same tasks, and its seconds to train."""
    new = episodes(held_out, problem, forecast, draws)
    truth, began = new[problem.target], time.perf_counter()
    model = ebml_jax.fit(
        training,
        task=problem.task,
        target=problem.target,
        time=problem.slope if forecast else "",
        settings={"data.categorical": ",".join(problem.inputs[len(problem.numbers) :])},
    )
    seconds = {OURS: time.perf_counter() - began}
    ours, unlabelled = (
        model.predict_table(new.assign(**{problem.target: truth.where(given)}), task="episode")
        for given in (new.given, np.zeros(len(new), bool))
    )
    guesses, design = {OURS: ours.prediction}, Design(training, problem)
    for title, fit in PEERS.items():
        began = time.perf_counter()
        peer = fit(design, training)
        seconds[title], guesses[title] = time.perf_counter() - began, design.predict(peer, new)

    def mean_over_tasks(values: pd.Series) -> float:
        return float(values[~new.given].groupby(new.episode).mean().mean())

    return {
        **{f"MSE of {title}": mean_over_tasks((truth - guess) ** 2) for title, guess in guesses.items()},
        "coverage": mean_over_tasks(truth.between(ours.lower, ours.upper)),
        "coverage without labels": mean_over_tasks(truth.between(unlabelled.lower, unlabelled.upper)),
        "false alarms": mean_over_tasks(ours.is_ood),
        **{f"seconds of {title}": value for title, value in seconds.items()},
    }


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """With each MSE as a multiple of the mixed model's, and the means: geometric ones for those ratios."""
    table = (
        table.groupby(["support", "data"], sort=False)
        .mean()
        .sort_index(level=0, sort_remaining=False, ascending=False)
    )
    errors = table.filter(like="MSE of ")
    ratios = errors.div(errors["MSE of mixed model"], axis=0).drop(columns="MSE of mixed model")
    others = table.drop(columns=errors.columns)
    means = np.exp(np.log(ratios).groupby("support").mean()).join(others.groupby("support").mean())
    return pd.concat([ratios.join(others), means.assign(data="mean").set_index("data", append=True)])


def main(arguments: Sequence[str]) -> None:
    names = arguments[1:] or list(PROBLEMS)
    if unknown := [name for name in names if name not in PROBLEMS]:
        raise app.UsageError(f"There is no data set {unknown[0]}; choose from {', '.join(PROBLEMS)}.", 2)
    logging.getLogger("ebml_jax").setLevel(logging.ERROR)
    (folder := Path(OUTPUT.value)).mkdir(parents=True, exist_ok=True)
    records = []
    for name in names:
        for forecast in (False, True) if PROBLEMS[name].ordered else (False,):
            for parts in splits(load(name), PROBLEMS[name], SEED.value):
                figures = measure(PROBLEMS[name], *parts, forecast, DRAWS.value)
                records.append({"data": name, "support": "earliest" if forecast else "random", **figures})
                pd.DataFrame(records).to_csv(folder / "grouped.csv", index=False)
    print(summary(pd.DataFrame(records)).to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    app.run(main)
