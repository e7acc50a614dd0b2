"""Runs that differ only in their seed or in one learning rate, and so can train as one program."""

import collections
from collections.abc import Collection, Mapping, Sequence

from ml_collections import ConfigDict

from ebml_jax.config import build, flatten, update
from ebml_jax.energy.params import Params
from ebml_jax.errors import UserError, require_choice
from ebml_jax.numerics.compiling import quick_tracing
from ebml_jax.numerics.keys import new_key
from ebml_jax.runs import table_runs
from ebml_jax.runs.experiment import Experiment, claimed
from ebml_jax.runs.options import Place
from ebml_jax.runs.workdir import Workdir
from ebml_jax.serving.run_files import MEMBERS
from ebml_jax.training.loop import Member
from ebml_jax.training.mesh import on_leader
from ebml_jax.training.runtime import Runtime, restoring_precision

RATE_KEYS = Params(*(f"train.{group}.rate" for group in Params._fields))
MOST_MEMBERS = 256
"""Each keeps two files open, its lock and its events."""

Sweep = tuple[str, Sequence[float]]


class SomeDiverged(UserError):
    """`metrics` are those of the members that finished."""

    def __init__(self, message: str, metrics: dict[str, dict[str, float]]) -> None:
        super().__init__(message)
        self.metrics = metrics


@restoring_precision()
@quick_tracing()
def train_together(
    config: ConfigDict,
    workdir: Place,
    seeds: Sequence[int] = (),
    sweep: Sweep | None = None,
    *,
    passed: Collection[str] = (),
) -> dict[str, dict[str, float]]:
    """`train` for each of `seeds` and each rate of `sweep`, such as ("train.learner.rate", [0.001, 0.01]).

    Each gets an ordinary work directory in `workdir`, such as seed_0 or rate_0.01/seed_0. Returns the metrics
    by those names. If some diverge, the others are finished and reported before the error is raised.
    """
    root, changes = Workdir(workdir), _changes(config, seeds, sweep)
    build(Runtime(), config.runtime, "runtime").start()
    on_leader(lambda: _require_no_run(root))
    folders = {name: Workdir(root.path / name) for name in changes}
    runs = [(update(config.copy_and_resolve_references(), changes[name]), folders[name]) for name in changes]
    passed = [*passed, "seed", *(sweep[:1] if sweep else ())]
    if config.data.name == "table":  # A table's runs take turns, since each has members of its own.
        on_leader(lambda: root.write_json(MEMBERS, list(folders)))
        return {name: table_runs.run(*run, passed=passed) for name, run in zip(folders, runs, strict=True)}
    metrics, failures = {}, {}
    with claimed(runs, passed=passed) as experiments:
        on_leader(lambda: root.write_json(MEMBERS, list(folders)))
        members = list(map(_member, experiments, folders.values()))
        outcomes = experiments[0].loop(root.path).run_members(members)
        for name, experiment, outcome in zip(folders, experiments, outcomes, strict=True):
            if isinstance(outcome, UserError):
                failures[name] = outcome
                continue
            state, model, history = outcome
            metrics[name] = experiment.report(model, history, int(state.step), folders[name], briefly=True)
    if failures:
        others = f" The other {len(metrics)} are finished." if metrics else ""
        raise SomeDiverged(f"{', '.join(failures)}: {next(iter(failures.values()))}{others}", metrics)
    return metrics


def _changes(config: ConfigDict, seeds: Sequence[int], sweep: Sweep | None) -> Mapping[str, dict[str, float]]:
    """Each member's own settings, by the name of its folder."""
    key, rates = sweep or ("", ())
    if sweep:
        require_choice("The swept key", key, [each for each in RATE_KEYS if each in flatten(config)])
        if not rates or not all(0 < rate < float("inf") for rate in rates):
            raise UserError(f"The rates of {key} must be numbers above 0, such as 0.001,0.01.")
    seeds = seeds or [config.seed]
    if (count := len(seeds) * max(len(rates), 1)) > MOST_MEMBERS:
        raise UserError(f"{count:,} runs are too many to train together; the most is {MOST_MEMBERS}.")
    for what, values in ("Seed", seeds), ("The rate", rates):
        if repeated := [value for value, times in collections.Counter(values).items() if times > 1]:
            raise UserError(f"{what} {repeated[0]} is named twice; name each once.")
    by_rate = {f"rate_{rate}/": {key: rate} for rate in map(float, rates)} or {"": {}}
    return {f"{name}seed_{seed}": own | {"seed": seed} for name, own in by_rate.items() for seed in seeds}


def _require_no_run(root: Workdir) -> None:
    if (root.path / "config.json").exists():
        raise UserError(f"{root.path} holds a single run; give several runs a new --workdir.")


def _member(experiment: Experiment, folder: Workdir) -> Member:
    """Every optimizer's update is proportional to its rate, so one trainer serves all rates."""
    own, settings = flatten(experiment.config), experiment.trainer.settings
    shared = (getattr(settings, group).rate for group in Params._fields)
    scales = (own.get(key, rate) / rate if rate else 1.0 for key, rate in zip(RATE_KEYS, shared, strict=True))
    return Member(folder.path, new_key(experiment.config.seed), Params(*scales))
