"""One run from its config to its report."""

import contextlib
import copy
import functools
import importlib
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ebml_jax.config import PLACE_KEYS, build, build_data, build_inference, flatten, update
from ebml_jax.data import Schema, Splits
from ebml_jax.data.base import Figure
from ebml_jax.data.images import backbone
from ebml_jax.data.tables.table import Table
from ebml_jax.errors import UserError, require_range
from ebml_jax.evaluation.calibrating import LearningCurve
from ebml_jax.evaluation.evaluator import Evaluator, Results
from ebml_jax.evaluation.importance import Importance, importances
from ebml_jax.evaluation.protocols import means_over_tasks, plain_predictor
from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.inference.answer import Calibrated
from ebml_jax.inference.method import Trained
from ebml_jax.numerics.compiling import quick_tracing
from ebml_jax.numerics.keys import new_key
from ebml_jax.report.findings import Findings, compiled_for, summarise, summarise_domains
from ebml_jax.runs.workdir import BACKBONE, CALIBRATION, EVALUATED, IMPORTANCE, PROTOCOL, Description, Workdir
from ebml_jax.training.checkpoints import Checkpoints, History
from ebml_jax.training.loop import Loop
from ebml_jax.training.mesh import is_leader, on_leader, task_mesh
from ebml_jax.training.runtime import Runtime, restoring_precision
from ebml_jax.training.settings import Training, steps_for
from ebml_jax.training.step import Trainer

TEST_TIME_KEYS = (
    *("eval.", "adapt.", "auto.", "data.pixels", "data.test_queries", "data.ood_domains"),
    *("energy.prior_weight", "energy.refine_steps", "learner.inner.test_steps"),
)

Folder = str | os.PathLike[str]
_log = logging.getLogger(__name__)


@restoring_precision()
@quick_tracing()
def train(
    config: ConfigDict,
    workdir: Folder,
    load_data: Callable[[], Splits] | None = None,
    *,
    rows: Any = None,
    passed: Collection[str] = (),
) -> dict[str, float]:
    """Trains or resumes the run in `workdir`, evaluates it and writes its report. Returns the metrics.

    `load_data` gives data that are not in files, in place of those that the config names, and `rows` a table.
    `passed` are keys that the user has set, whether or not to their defaults.
    """
    folder = Workdir(workdir)
    with claimed([(config, folder)], load_data, rows, passed) as (experiment,):
        state, model, history = experiment.loop(folder).run(new_key(experiment.config.seed))
        return experiment.report(model, history, int(state.step), folder)


@restoring_precision()
@quick_tracing()
def train_unevaluated(config: ConfigDict, workdir: Folder, rows: Any) -> None:
    """Trains on a table and calibrates, which is all that predicting needs."""
    folder = Workdir(workdir)
    with claimed([(config, folder)], rows=rows) as (experiment,):
        experiment.rehearses = False
        state, model, _ = experiment.loop(folder).run(new_key(experiment.config.seed))
        experiment.calibrate(model, int(state.step), folder)


@contextlib.contextmanager
def claimed(
    runs: Sequence[tuple[ConfigDict, Workdir]],
    load_data: Callable[[], Splits] | None = None,
    rows: Any = None,
    passed: Collection[str] = (),
) -> Iterator[list["Experiment"]]:
    """The runs, while their folders describe them and are locked. They share data and programs."""
    build(Runtime(), runs[0][0].runtime, "runtime").start()
    runs = [(_with_absolute_data_path(folder.resumed(config, passed)), folder) for config, folder in runs]
    for config, folder in runs:
        require_range("", 0, 2**31 - 1, seed=config.seed)
        on_leader(functools.partial(folder.require_same_run, config))
    _align(runs, passed)
    if rows is not None:
        load_data = functools.partial(build(Table(), runs[0][0].data, "data").split, rows)
    first = Experiment(runs[0][0], load_data)
    experiments, splits = [first.under(config) for config, _ in runs], first.splits
    fingerprint = splits.fingerprint()

    def claim() -> None:
        for config, folder in runs:
            folder.require_same_run(config)
            folder.require_same_data(fingerprint)
        for config, folder in runs:
            if splits.backbone is not None:
                folder.write(BACKBONE, backbone.to_bytes(splits.backbone))
            folder.describe(Description(config, splits.schema, fingerprint))

    with contextlib.ExitStack() as locks:
        on_leader(lambda: [locks.enter_context(folder.lock()) for _, folder in runs])
        on_leader(claim)
        yield experiments


def _align(runs: Sequence[tuple[ConfigDict, Workdir]], passed: Collection[str]) -> None:
    """A resumed run keeps its stored value of a key that was not passed, which another may not share."""
    # A new run of a table has 0 steps, for a number that suits it, and so takes that of the stored runs.
    stored_steps = max(config.train.steps for config, _ in runs)
    for config, _ in runs:
        config.train.steps = config.train.steps or stored_steps
    (first, first_folder), *others = ((flatten(config), folder) for config, folder in runs)
    for settings, folder in others:
        if differing := [key for key in first if key not in passed and settings.get(key) != first[key]]:
            cure = f"pass --config.{differing[0]}, or resume each alone"
            raise UserError(f"{folder.path} and {first_folder.path} differ in {differing[0]}; {cure}.")


@restoring_precision()
@quick_tracing()
def evaluate(
    workdir: Folder, overrides: Mapping[str, Any] | None = None, output: Folder | None = None
) -> dict[str, float]:
    """Evaluates the last checkpoint of `workdir`, and writes the results there or to `output`."""
    folder, overrides = Workdir(workdir), overrides or {}
    stored, destination = folder.read(), Workdir(workdir if output is None else output)
    in_place = destination.path == folder.path
    # How the run was spread over machines says nothing about this call.
    stored.config.runtime.update(vars(Runtime(stored.config.runtime.micro_batch)))
    before = flatten(stored.config)
    config = _with_absolute_data_path(update(stored.config, overrides))
    for key, value in ((key, value) for key, value in flatten(config).items() if value != before[key]):
        if not key.startswith(PLACE_KEYS + TEST_TIME_KEYS):
            changeable = ", ".join(TEST_TIME_KEYS)
            raise UserError(f"{key} was fixed by training; eval can change only: {changeable}.")
        if key == "data.pixels" and "all" in (value, before[key]):
            raise UserError("eval can change data.pixels only between none and held_out.")
        if in_place and not key.startswith(PLACE_KEYS):
            raise UserError(f"Changing {key} changes the results; add --output with another folder.")
    if not in_place and (destination.path / "config.json").exists():
        raise UserError(f"--output {destination.path} holds another run; choose a new folder.")
    build(Runtime(), config.runtime, "runtime").start()
    model, history, step = Checkpoints(folder.path / "checkpoints").restore_model()
    experiment = Experiment(config)
    folder.require_same_data(experiment.splits.fingerprint())
    with on_leader(destination.lock) or contextlib.nullcontext():
        metrics = experiment.report(model, history, step, destination)
        if not in_place:
            on_leader(lambda: destination.write_json(EVALUATED, config.to_dict()))
        return metrics


class Experiment:
    """The data, the trainer and the evaluator that a config describes."""

    def __init__(self, config: ConfigDict, load_data: Callable[[], Splits] | None = None) -> None:
        require_range("", 0, 2**31 - 1, seed=config.seed)
        runtime = build(Runtime(), config.runtime, "runtime")
        build(Training(), config.train, "train")
        evaluation = build(Evaluation(), config.eval, "eval")
        build_inference(config, Schema.plain(1, 1))  # A bad setting is refused before the data are read.
        self.config, self.splits = config, (load_data or build_data(config).load)()
        if is_leader():
            for note in self.splits.notes:
                _log.info("%s", note)
            for warning in self.splits.warnings:
                _log.warning("Warning: %s", warning)
        (tasks, rows), members = self.splits.size, self.splits.members
        config.train.steps = config.train.steps or steps_for(rows)
        training = build(Training(), config.train, "train")
        # Programs that span devices must not start from two threads, so a rehearsal needs a mesh of one.
        self.rehearses = self.splits.small and jax.process_count() == 1
        mesh = task_mesh(1) if self.rehearses else task_mesh()
        tasks -= tasks // members if members else 0
        inference = build_inference(config, self.splits.schema, self.splits.backbone, tasks)
        self.trainer = Trainer(inference.method, training, mesh, runtime, members, self.splits.small)
        self.evaluator = Evaluator(inference, self.splits, evaluation, mesh, runtime.tasks_at_once())
        self._compiled = compiled_for(inference.method)

    def under(self, config: ConfigDict) -> "Experiment":
        """The same data and programs, for a config that differs only in its seed and its rates."""
        other = copy.copy(self)
        other.config, config.train.steps = config, self.config.train.steps
        return other

    def loop(self, folder: Workdir) -> Loop:
        splits, count = self.splits, self.trainer.settings.validation_tasks
        validate = functools.partial(self.evaluator.validate, count=count)
        choose = functools.partial(self.evaluator.choose, count=count)
        rehearse = self.rehearse if self.rehearses else None
        return Loop(
            self.trainer,
            splits.train,
            validate,
            folder.path,
            splits.stream,
            choose,
            rehearse,
            self.evaluator.with_memory,
        )

    def rehearse(self, model: Trained) -> None:
        self.evaluator.rehearse(model)
        importlib.import_module("ebml_jax.report.outputs")

    def calibrate(
        self, model: Trained, step: int, folder: Workdir
    ) -> tuple[Calibrated, LearningCurve, dict[str, float]]:
        calibrated, curve, faults = self.evaluator.calibrate(model, step)
        on_leader(lambda: folder.write(CALIBRATION, calibrated.to_bytes()))
        return calibrated, curve, faults

    def importances(self, model: Calibrated, held_out: Results) -> list[Importance]:
        schema, name = self.splits.schema, self.evaluator.measures.error_name
        if schema.picture or name == "accuracy":
            return []

        errors_of = functools.partial(self.evaluator.plain_errors, model)
        return importances(schema, held_out.tasks, held_out.errors[name], errors_of)

    def by_protocol(self, model: Trained) -> list[Figure]:
        if (protocol := self.splits.protocols.get(self.config.eval.split)) is None:
            return []
        return list(protocol(plain_predictor(self.trainer.method, model.params, self.splits.schema.bits)))

    def report(
        self, model: Trained, history: History, step: int, folder: Workdir, briefly: bool = False
    ) -> dict[str, float]:
        from ebml_jax.report import outputs  # Matplotlib and pandas need not delay the first step.

        if is_leader() and not briefly:
            _log.info("Calibrating, then evaluating on %s tasks.", self.config.eval.split)
        calibrated, curve, faults = self.calibrate(model, step, folder)
        calibration, results = calibrated.calibration, self.evaluator.evaluate(calibrated)
        inputs = self.importances(calibrated, results["id"])
        metrics, method, splits = summarise(results) | faults, self.trainer.method, self.splits
        if method.learner.likelihood.categorical:
            metrics |= summarise_domains(results, splits.families, method.main_score)
        figures = self.by_protocol(model)
        metrics |= means_over_tasks(figures)
        settings, model = flatten(self.config), model.member(0) if splits.members else model
        findings = Findings(
            settings,
            splits,
            method,
            model,
            calibration,
            history,
            step,
            results,
            metrics,
            curve,
            self._compiled,
            inputs,
        )

        def write() -> None:
            folder.write_json("metrics.json", outputs.json_metrics(findings))
            folder.write("tasks.csv", outputs.tasks_csv(findings))
            if figures:
                folder.write(PROTOCOL, outputs.figures_csv(figures))
            if inputs:
                folder.write_json(IMPORTANCE, [each._asdict() for each in inputs])
            if not briefly:
                _log.info("\n%s\n", outputs.text_summary(findings))
            folder.write("report.html", outputs.report_html(findings))
            _log.info("Report: %s", folder.path / "report.html")

        on_leader(write)
        return metrics


def _with_absolute_data_path(config: ConfigDict) -> ConfigDict:
    """So that `eval` finds the data from any folder."""
    config = config.copy_and_resolve_references()
    for key in ("path", "cache", "weights"):
        path = Path(config.data.get(key, "")).expanduser()
        # Weights that are not a file are the name of a model.
        if config.data.get(key) and (key != "weights" or path.exists()):
            config.data[key] = str(path.absolute())
    return config
