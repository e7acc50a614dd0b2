"""Several work directories as one table and one plot, with the seeds of a run taken together."""

import io
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from scipy import stats

from ebml_jax.config_keys import PLACE_KEYS
from ebml_jax.errors import UserError, as_user_error
from ebml_jax.report.canvas import ID_COLOUR, STYLE, panels
from ebml_jax.report.measurements import hashed
from ebml_jax.report.tables import figure
from ebml_jax.runs.workdir import Workdir
from ebml_jax.serving.outputs import holding, require_replaceable, write_figure
from ebml_jax.serving.run_files import METRICS, TASKS
from ebml_jax.tables.writing import write_table

UNIMPORTANT = tuple({*PLACE_KEYS, "seed", "train.checkpoint_every", "paper"} - {"data.weights"})
"""No fingerprint is compared here, and other weights may be another backbone."""
SPLITTING = ("data.test_share", "data.target_kind")
"""A table's learners differ in these by default, which must not keep them from being compared."""
SAME_HASHES = 0.9
"""Two machines may round a few tasks differently."""
HEADLINES = (
    *("id/mse", "id/bce", "id/accuracy", "id/nll", "id/r2"),
    *("ood/mse", "ood/mse_adapted", "ood/accuracy", "ood/accuracy_adapted"),
    *("detect/energy_sum/auroc", "detect/snll/auroc"),
)

_log = logging.getLogger(__name__)


class Run(NamedTuple):
    path: str
    settings: dict[str, Any]
    metrics: dict[str, float]
    tasks: pd.DataFrame

    @staticmethod
    def read(workdir: str | os.PathLike[str]) -> "Run":
        folder = Workdir(workdir)
        settings = folder.read_settings()
        message = f"{workdir} has no results that can be read; finish its run, or run `ebml-jax eval`."
        with as_user_error(message, OSError, ValueError):
            tasks = pd.read_csv(io.BytesIO(folder.read_file(TASKS)), usecols=["split", "shots", "signature"])
            if tasks.signature.dtype.kind in "if":  # As earlier releases wrote it.
                tasks["signature"] = tasks.groupby("split").signature.transform(hashed)
            return Run(str(workdir), settings, json.loads(folder.read_file(METRICS)), tasks)

    @property
    def recipe(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if not key.startswith(UNIMPORTANT)}

    def met_the_tasks_of(self, other: "Run") -> bool:
        mine, theirs = self.tasks, other.tasks
        same_rows = mine[["split", "shots"]].equals(theirs[["split", "shots"]])
        return same_rows and (mine.signature == theirs.signature).mean() >= SAME_HASHES


def over_seeds(runs: Sequence[Run]) -> dict[str, float]:
    """Each metric's mean, with a 95% Student interval over seeds. One run keeps its interval over tasks."""
    if len(runs) == 1:
        return runs[0].metrics
    values = pd.DataFrame([run.metrics for run in runs], dtype=float).dropna(axis=1)
    values = values.loc[:, ~values.columns.str.endswith("_ci95")]
    intervals = stats.t.ppf(0.975, len(runs) - 1) * values.sem()
    return values.mean().to_dict() | intervals.add_suffix("_ci95").to_dict()


def compare(workdirs: Sequence[str], output: Path) -> str:
    """Writes every metric to comparison.csv, plots the main ones, and returns those as text."""
    groups = _grouped([Run.read(each) for workdir in workdirs for each in _runs_in(workdir)])
    found = {label: over_seeds(runs) for label, runs in groups.items()}
    seeds = pd.DataFrame({"run": list(groups), "seeds": [len(runs) for runs in groups.values()]})
    table, picture = output / "comparison.csv", output / "comparison.png"
    # Earlier releases did not mark the picture, so it is known by the table beside it.
    is_own = holding(b"PNG" if table.exists() else b"ebml-jax compare")
    require_replaceable(picture, is_own)
    write_table(pd.concat([seeds, pd.DataFrame(found.values())], axis=1), table)
    keys = [key for key in HEADLINES if any(each.get(key) is not None for each in found.values())]
    with matplotlib.rc_context(STYLE):
        columns, rows = min(len(keys), 3), range(len(found))
        plot, grid = panels(-(-len(keys) // columns), columns, height=1 + 0.3 * len(found), sharey=True)
        for axes, key in zip(grid.flat, keys, strict=False):
            means = np.array([each.get(key) for each in found.values()], float)
            intervals = np.array([each.get(f"{key}_ci95") for each in found.values()], float)
            axes.errorbar(means, rows, xerr=intervals, fmt="o", color=ID_COLOUR, capsize=3)
            axes.set(title=key, yticks=rows, yticklabels=list(found), ylim=(len(found) - 0.5, -0.5))
        for axes in grid.flat[len(keys) :]:
            axes.remove()
        write_figure(plot, picture, "compare", 110, is_own)
    shown = seeds.assign(**{key: [figure(each, key) for each in found.values()] for key in keys})
    note = "± gives 95% intervals: over seeds, or one seed's tasks. AUROC is in percent."
    return f"{shown.to_string(index=False)}\n\n{note}\nAll metrics, and a plot: {output}"


def _runs_in(workdir: str) -> list[str]:
    """The members of a folder that `--seeds` or `--sweep` wrote, or else the folder itself."""
    root = Workdir(workdir).path
    if (root / "config.json").exists():
        return [workdir]
    members = sorted(path for pattern in ("seed_*", "rate_*/seed_*") for path in root.glob(pattern))
    finished = [str(path) for path in members if (path / "metrics.json").exists()]
    if finished and (
        lacking := [str(path.relative_to(root)) for path in members if str(path) not in finished]
    ):
        _log.warning("Warning: %s has no results for %s, which are left out.", workdir, ", ".join(lacking))
    return finished or [*map(str, members)] or [workdir]


def _grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By learner, and by the settings in which runs of one learner differ."""
    if outlier := next((run for run in runs if not run.met_the_tasks_of(runs[0])), None):
        cure = "they need the same data, data.shots, eval.tasks, eval.split and eval.seed"
        problem = f"{outlier.path} and {runs[0].path} were tested on different tasks"
        if len({tuple(map(run.settings.get, SPLITTING)) for run in runs}) == 1:
            raise UserError(f"{problem}; {cure}.")
        _log.warning("Warning: %s, or on other encodings, so small differences may be chance.", problem)
    groups: dict[str, list[Run]] = {}
    for run in runs:
        name = run.settings["learner.name"]
        peers = [other.recipe for other in runs if other.settings["learner.name"] == name]
        varied = [key for key, value in run.recipe.items() if any(peer.get(key) != value for peer in peers)]
        group = groups.setdefault(" ".join([name, *(f"{key}={run.settings[key]}" for key in varied)]), [])
        if twin := next((other for other in group if other.settings["seed"] == run.settings["seed"]), None):
            raise UserError(f"{run.path} repeats {twin.path}, seed and all; leave one out.")
        group.append(run)
    return groups
