"""Picks the compounds to measure in new assays. It needs the extra `molecules`, and FS-Mol as a table.

python examples/assays.py [TABLE]
"""

import os
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ebml_jax

path = sys.argv[1] if sys.argv[1:] else os.path.expandvars("$EBML_DATA_DIR/fsmol/train.csv.gz")
rows = pd.read_csv(path).query("activity > 0 and relation in ['=', '<', '>']")
rows = rows.assign(log_nM=np.log10(rows.activity))[["task", "smiles", "relation", "log_nM"]]
bounds = (rows.relation != "=").groupby(rows.task).agg(["size", "mean"])
names = bounds.query("50 <= size <= 70 and 0.05 <= mean <= 0.3").index[:80]
old, new = rows[rows.task.isin(names.drop(names[::4]))], rows[rows.task.isin(names[::4])]
settings = {"data.folds": 2, "data.max_shots": 16, "train.steps": 400, "eval.tasks": 120, "eval.adapt": False}
model = ebml_jax.fit(old, task="task", target="log_nM", settings=settings | {"data.relation": "relation"})
chosen = model.suggest(new.assign(log_nM=np.nan, relation=None), n=12)


def error_after(measured, count):
    given = new.index.to_series().isin(measured.groupby("task").head(count).index)
    table = new.assign(log_nM=new.log_nM.where(given), relation=new.relation.where(given))
    miss = model.predict_table(table, adapt="never").prediction - new.log_nM
    miss[miss * new.relation.map({">": 1, "<": -1}) > 0] = 0  # Beyond a bound is right.
    return (miss[~given] ** 2).mean()


counts, shuffled = [2, 4, 8, 12], [new.sample(frac=1, random_state=seed) for seed in range(3)]
errors = pd.DataFrame({"suggested": [error_after(chosen, count) for count in counts]}, counts)
errors["random"] = [np.mean([error_after(order, count) for order in shuffled]) for count in counts]
print(errors.round(2))
errors.plot(style="o-", xlabel="compounds measured", ylabel="MSE of the others, log₁₀ nM", figsize=(5, 3))
plt.savefig("assays.png", dpi=90, bbox_inches="tight")
