"""Runs the measures over many held-out tasks, on all devices."""

import concurrent.futures
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ebml_jax.data import Source, Splits
from ebml_jax.data.rows import RowTasks
from ebml_jax.data.tables.table import DEFAULT_MOST_SHOTS
from ebml_jax.energy.ebml import Params
from ebml_jax.errors import UserError
from ebml_jax.evaluation import metrics
from ebml_jax.evaluation.calibrating import LearningCurve, first_points, survey_every_size
from ebml_jax.evaluation.contrasting import Contrast
from ebml_jax.evaluation.detectors import FeatureDetectors
from ebml_jax.evaluation.measures import Fit, Measured, Measures, Scored
from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.evaluation.support_sets import SupportSets
from ebml_jax.evaluation.task_alarm import AlarmCalibrator
from ebml_jax.inference.answer import ALPHA, LEVEL, Calibrated, Inference
from ebml_jax.inference.calibration import Calibration, Survey, at_most
from ebml_jax.inference.method import Trained, has_energy_density
from ebml_jax.inference.task_models import input_relevance
from ebml_jax.learners.base import TrainingRows, remembered, variants
from ebml_jax.numerics.compiling import hasty
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import PyTree, Task
from ebml_jax.training.mesh import KeyedMap, TaskMap
from ebml_jax.training.sampling import TrainingSample

CONFIRMING = 1.0
"""A variant must lower the error by so many standard errors, or lower it and the NLL by twice as many."""
SCORED_AT_ONCE = 1_024
STREAMS = ("validation", "ood_validation", "test", "ood", "calibration")
"""Each split draws from its own stream of keys, so generated validation and test tasks differ."""


class Results(NamedTuple):
    """One set of tasks and all that was measured on them, as NumPy arrays with a leading task axis."""

    tasks: Task
    measured: Measured
    errors: dict[str, np.ndarray]
    scores: dict[str, np.ndarray]
    adapted: Fit | None = None

    @property
    def groups(self) -> np.ndarray:
        return np.asarray(self.tasks.group)


class Evaluator:
    """Every process must make the same calls, and each gets the whole result."""

    def __init__(
        self, inference: Inference, splits: Splits, settings: Evaluation, mesh: Mesh, at_once: int
    ) -> None:
        self.method, self.splits, self.settings = inference.method, splits, settings
        self.measures = Measures(inference, splits.schema, splits.measurable, splits.classifiers)

        def sample(shared: tuple[Source, Array], number: Array) -> Task:
            source, stream = shared
            return draw_task(source, settings.seed, stream, number)

        self._options = hasty() if splits.small else None
        self._sample = TaskMap(mesh, sample, at_once, options=self._options)
        keyed = functools.partial(self._out_of_fold, mesh)
        self._contrast = _contrast(inference, splits, settings.seed) if settings.task_energy else None
        profile = self._contrast.sets.profile if self._contrast else None
        # The task energy needs many small sets, for which dispatching would take as long as computing.
        many = self._contrast and self._contrast.sets.train.sizes.shots <= DEFAULT_MOST_SHOTS
        self._survey = keyed(
            functools.partial(self.measures.survey, profile=profile), at_once * (4 if many else 1)
        )
        self._parts = keyed(self.measures.alarm_parts, SCORED_AT_ONCE, fixed=True)
        self._inputs_alone = keyed(self.measures.inputs_alone, at_once)
        self._validated = keyed(self.measures.validation, at_once)
        self._unadapted = keyed(self.measures.unadapted, at_once)
        self._always = keyed(functools.partial(self.measures.answered, "always"), at_once)
        # Each task adapts a dozen times over.
        few = 1 if splits.small else max(at_once // 8, 1)
        self._auto = keyed(functools.partial(self.measures.answered, "auto"), few, fixed=True)
        self._by_energy = keyed(self.measures.by_energy, at_once)
        self._errors = jax.jit(jax.vmap(self.measures.errors))
        self._training = TrainingSample(self.method, mesh, at_once)
        self.draw, self._simple = functools.cache(self._draw), functools.cache(self._simple_models)

    def _out_of_fold(self, mesh: Mesh, function: Callable, at_once: int, fixed: bool = False) -> Callable:
        """A `KeyedMap` of (model, key, task), in which each task meets the member that left it out."""
        if (folds := self.splits.folds) is None:
            return KeyedMap(mesh, function, at_once, fixed)
        run = KeyedMap(mesh, function, -(-at_once // 2), fixed=True, options=self._options)

        def each_fold(model: Trained | Calibrated, tasks: Task, numbers: np.ndarray | None = None) -> PyTree:
            own = folds[tasks.group]
            numbers, parts = np.arange(len(own)) if numbers is None else numbers, []
            for fold in np.unique(own):
                chosen = operator.itemgetter(own == fold)
                parts.append(run(model.member(fold), jax.tree.map(chosen, tasks), chosen(numbers)))
            places = own.argsort(stable=True).argsort()
            return jax.tree.map(lambda *results: np.concatenate(results)[places], *parts)

        return each_fold

    def _draw(self, split: str, count: int) -> Task:
        source = getattr(self.splits, split) or self.splits.validation
        return self._sample((source, np.int32(STREAMS.index(split))), np.arange(count))

    @functools.cached_property
    def _remembered(self) -> dict[str, PyTree]:
        if not isinstance(train := self.splits.train, RowTasks):
            return {}
        tasks = np.repeat(np.arange(len(train.lengths)), train.lengths)
        rows = TrainingRows(np.asarray(train.x), np.asarray(train.y), tasks, train.drawn())
        return remembered(self.method.learner, rows)

    def with_memory(self, params: Params) -> Params:
        """With the parts of ψ that the learner reads off the training rows, if it has any."""
        return params._replace(learner=params.learner | self._remembered) if self._remembered else params

    def choose(self, trained: Trained, count: int) -> Trained:
        """Of the learner's variants, the simplest, unless validation tasks confirm that another is better."""
        forms = variants(self.method.learner, self.with_memory(trained.params).learner)
        simplest, *others = (trained._replace(params=trained.params._replace(learner=form)) for form in forms)
        if not others:
            return simplest
        tasks, name = self.draw("validation", count), self.measures.error_name
        base, confirmed = self._validated(simplest, tasks)[0], {0.0: simplest}
        for other in others:
            errors = self._validated(other, tasks)[0]
            error, nll = (
                metrics.standard_errors(base[key] - errors[key], tasks.group) for key in (name, "nll")
            )
            if error > CONFIRMING or (error > 0 and nll > 2 * CONFIRMING):
                confirmed[float((base[name] - errors[name]).mean())] = other
        return confirmed[max(confirmed)]

    def validate(self, trained: Trained, count: int) -> dict[str, float]:
        """The figures of the training curves, with one that should be low first."""
        errors, scores = self._validated(trained, self.draw("validation", count))
        figures = {name: float(errors[name].mean()) for name in self.method.learner.likelihood.criteria}
        if self.splits.ood_validation is not None:
            _, ood_scores = self._validated(trained, self.draw("ood_validation", count))
            figures["auroc"] = metrics.detection(scores, ood_scores).auroc
        return figures

    def calibrate(self, trained: Trained, step: int) -> tuple[Calibrated, LearningCurve, dict[str, float]]:
        """With the task energy, if there is to be one, and then the shares of faults that the alarm flags."""
        return self._calibrate(trained, functools.partial(self._survey, trained), step)

    def _calibrate(
        self, trained: Trained, survey: Callable[[Task], Survey], step: int
    ) -> tuple[Calibrated, LearningCurve, dict[str, float]]:
        splits, tasks = self.splits, self.draw("calibration", self.settings.calibration_tasks)
        surveyed = survey_every_size(survey, tasks, bool(splits.schema.picture))
        calibration = surveyed.calibration(step, None if splits.folds is None else splits.folds[tasks.group])
        if self.measures.inference.selection.falls_back:
            calibration = calibration._replace(relevance=input_relevance(splits.schema.layout, tasks.support))
        model, faults = Calibrated(trained, calibration), dict[str, float]()
        if self._contrast:
            calibrator = AlarmCalibrator(
                self._contrast, survey, self._parts, tasks, cast(RowTasks, splits.test)
            )
            model, faults = calibrator(model, surveyed)
        return model, surveyed.curve, faults

    def rehearse(self, trained: Trained) -> None:
        """Compiles what `calibrate` and `evaluate` will run, on one task, and fits the simple models."""
        first = functools.partial(jax.tree.map, operator.itemgetter(slice(1)))

        def survey(tasks: Task) -> Survey:
            one = self._survey(trained, first(tasks))
            return jax.tree.map(lambda part: part.repeat(len(tasks.support.x), 0), one)

        task = first(self.draw(self.settings.split, self.settings.tasks))
        # One thread compiles while the other traces, which holds the interpreter's lock.
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            other.submit(self._simple, self.settings.split)
            if has_energy_density(self.method):
                other.submit(self._by_energy, trained, task)
            model = self._calibrate(trained, survey, 0)[0]
            scored = Scored(task, self._unadapted(model, task).verdict)
            if self.settings.adapt:
                other.submit(self._auto, model, scored)
                self._always(model, scored)

    def evaluate(self, model: Calibrated) -> dict[str, Results]:
        """Results for "id", for "ood" if there are such tasks, and for "id_<n>_shot" and "ood_<n>_shot"."""
        testing = self.settings.split == "test"
        names = {"id": self.settings.split, "ood": "ood" if testing else "ood_validation"}
        present = {split: name for split, name in names.items() if getattr(self.splits, name) is not None}
        drawn = {split: self.draw(name, self.settings.tasks) for split, name in present.items()}
        results = {split: self._in_full(model, name) for split, name in present.items()}
        if "ood" in results and self.splits.schema.picture:
            domains = self.splits.schema.picture.domains
            sample = self._training.features(model.trained.params, self.splits.train, domains)
            detectors = FeatureDetectors(sample)
            for each in results.values():
                features, mask = np.asarray(each.measured.features), np.asarray(each.tasks.support.mask)
                each.scores.update(detectors(features, mask))
        for shots in (n for n in self.settings.fewer_shots if n < drawn["id"].support.mask.sum(-1).max()):
            for split, tasks in drawn.items():
                cut = tasks._replace(support=first_points(tasks.support, shots))
                results[f"{split}_{shots}_shot"] = self._unadapted_results(model, cut)
                if not shots and model.calibration.alarm is not None:
                    verdict, unlabelled = self._inputs_alone(model, tasks), results[f"{split}_0_shot"]
                    unlabelled.errors["flagged"] = at_most(verdict.p_value, ALPHA).astype(float)
                    unlabelled.scores["alarm"] = verdict.score
        return results

    def plain_errors(self, model: Calibrated, tasks: Task) -> np.ndarray:
        """Each task's headline error, without adaptation."""
        return self._unadapted(model, tasks).fit.errors[self.measures.error_name]

    def _unadapted_results(self, model: Calibrated, tasks: Task) -> Results:
        measured = self._unadapted(model, tasks)
        errors = measured.fit.errors | {"flagged": at_most(measured.verdict.p_value, ALPHA).astype(float)}
        if self.method.learner.likelihood.has_intervals:
            errors["coverage"] = coverage(model.calibration, tasks, measured.fit)
        return Results(tasks, measured, errors, dict(measured.scores))

    def _in_full(self, model: Calibrated, split: str) -> Results:
        tasks, ood = self.draw(split, self.settings.tasks), split.startswith("ood")
        results = self._unadapted_results(model, tasks)
        errors, (simple_errors, simple_scores) = results.errors, self._simple(split)
        if has_energy_density(self.method):
            errors["nll_head"] = errors.pop("nll")
            errors |= {} if ood else self._by_energy(model.trained, tasks)
        errors |= simple_errors
        results.scores.update(simple_scores)
        return self._with_adaptation(model, results, ood) if self.settings.adapt else results

    def _simple_models(self, split: str) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Their errors and their scores."""
        tasks, errors, scores = self.draw(split, self.settings.tasks), dict[str, np.ndarray](), {}
        for name, reference in self.splits.references.items():
            mean, score = reference(tasks)
            if mean is not None:
                theirs = jax.device_get(self._errors(mean, tasks.query))
                errors |= {f"{metric}_{name}": values for metric, values in theirs.items()}
            if score is not None:
                scores[name] = score
        return errors, scores

    def _with_adaptation(self, model: Calibrated, results: Results, ood: bool) -> Results:
        scored = Scored(results.tasks, results.measured.verdict)
        name, errors, always = self.measures.error_name, results.errors, self._always(model, scored)
        errors[f"{name}_adapted"] = always.errors[name]
        if name == "accuracy":
            errors["accuracy_gain"] = always.errors[name] - errors[name]
        if ood and len(self.method.margins(model.trained)) > 1 and not self.method.learner.traits.fine_tunes:
            # An infinite margin drops the prior without a new compilation.
            unbounded = model._replace(
                trained=model.trained._replace(margin=np.full_like(model.trained.margin, np.inf))
            )
            errors[f"{name}_adapted_without_prior"] = self._always(unbounded, scored).errors[name]
        errors[f"{name}_auto"], errors["auto_adapts"] = errors[name].copy(), np.zeros(len(results.groups))
        if len(doubtful := np.flatnonzero(results.measured.doubtful)):
            tasks, auto = jax.tree.map(lambda part: part[doubtful], (scored, always))
            if self.measures.inference.selection.mode == "auto":
                auto = self._auto(model, tasks, doubtful)
            errors[f"{name}_auto"][doubtful] = auto.errors[name]
            errors["auto_adapts"][doubtful] = auto.adapted
        return results._replace(adapted=always)


def _contrast(inference: Inference, splits: Splits, seed: int) -> Contrast:
    if not isinstance(splits.train, RowTasks) or not isinstance(splits.test, RowTasks):
        raise UserError("eval.task_energy needs data that are rows of a table; leave it false for these.")
    return Contrast(SupportSets(inference.statistics, splits.train), splits.folds, seed)


def draw_task(source: Source, seed: int, stream: Array | int, number: Array) -> Task:
    """`stream` is an index into `STREAMS`."""
    return source.numbered(jax.random.fold_in(jax.random.fold_in(new_key(seed), stream), number), number)


def coverage(calibration: Calibration, tasks: Task, fit: Fit, level: float = LEVEL) -> np.ndarray:
    """The share of each task's query targets that its intervals cover."""
    widths = calibration.widths_at(tasks.support.mask.sum(-1), level)
    inside, known = fit.residuals <= np.asarray(widths)[:, None], ~np.isnan(fit.residuals)
    # A task whose queries are all bounds counts as the others do on average.
    return np.where(known.any((1, 2)), inside.sum((1, 2)) / known.sum((1, 2)).clip(1), inside[known].mean())
