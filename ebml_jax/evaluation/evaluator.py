"""Runs the measures over many held-out tasks, on all devices."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ebml_jax.data import Source, Splits
from ebml_jax.evaluation import metrics
from ebml_jax.evaluation.calibrating import calibrate, first_points, survey_task
from ebml_jax.evaluation.detectors import FeatureDetectors
from ebml_jax.evaluation.measures import Fit, Measured, Measures
from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.inference.answer import ALPHA, LEVEL, Calibrated, Inference
from ebml_jax.inference.calibration import Calibration, at_most
from ebml_jax.inference.method import Trained, has_energy_density
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Task
from ebml_jax.training.mesh import KeyedMap, TaskMap
from ebml_jax.training.sampling import TrainingSample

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
        self.measures = Measures(inference, splits.schema)

        def sample(shared: tuple[Source, Array], number: Array) -> Task:
            source, stream = shared
            seed = jax.random.fold_in(new_key(settings.seed), stream)
            return source.sample(jax.random.fold_in(seed, number))

        self._sample = TaskMap(mesh, sample, at_once)
        self._survey = KeyedMap(mesh, functools.partial(survey_task, self.method), at_once)
        self._validated = KeyedMap(mesh, self.measures.validation, at_once)
        self._unadapted = KeyedMap(mesh, self.measures.unadapted, at_once)
        self._always = KeyedMap(mesh, functools.partial(self.measures.answered, "always"), at_once)
        # Each task adapts a dozen times over.
        auto = functools.partial(self.measures.answered, "auto")
        self._auto = KeyedMap(mesh, auto, max(at_once // 8, 1), fixed=True)
        self._by_energy = KeyedMap(mesh, self.measures.by_energy, at_once)
        self._training = TrainingSample(self.method, mesh, at_once)
        self.draw = functools.cache(self._draw)

    def _draw(self, split: str, count: int) -> Task:
        source = getattr(self.splits, split) or self.splits.validation
        return self._sample((source, np.int32(STREAMS.index(split))), np.arange(count))

    def validate(self, trained: Trained, count: int) -> dict[str, float]:
        """The figures of the training curves, with one that should be low first."""
        errors, scores = self._validated(trained, self.draw("validation", count))
        figures = {name: float(errors[name].mean()) for name in self.method.learner.likelihood.criteria}
        if self.splits.ood_validation is not None:
            _, ood_scores = self._validated(trained, self.draw("ood_validation", count))
            figures["auroc"] = metrics.detection(scores, ood_scores).auroc
        return figures

    def calibrate(self, trained: Trained, step: int) -> Calibration:
        tasks = self._draw("calibration", self.settings.calibration_tasks)
        return calibrate(self._survey, trained, tasks, step, bool(self.splits.schema.picture))

    def evaluate(self, model: Calibrated) -> dict[str, Results]:
        """Results for "id", for "ood" if there are such tasks, and for "id_<n>_shot" and "ood_<n>_shot"."""
        testing = self.settings.split == "test"
        names = {"id": self.settings.split, "ood": "ood" if testing else "ood_validation"}
        present = {split: name for split, name in names.items() if getattr(self.splits, name) is not None}
        drawn = {split: self.draw(name, self.settings.tasks) for split, name in present.items()}
        results = {split: self._in_full(model, tasks, ood=split == "ood") for split, tasks in drawn.items()}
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
        return results

    def _unadapted_results(self, model: Calibrated, tasks: Task) -> Results:
        measured = self._unadapted(model, tasks)
        errors = measured.fit.errors | {"flagged": at_most(measured.verdict.p_value, ALPHA).astype(float)}
        if self.method.learner.likelihood.continuous:
            errors["coverage"] = coverage(model.calibration, tasks, measured.fit)
        return Results(tasks, measured, errors, dict(measured.scores))

    def _in_full(self, model: Calibrated, tasks: Task, ood: bool) -> Results:
        results = self._unadapted_results(model, tasks)
        errors = results.errors
        if has_energy_density(self.method):
            errors["nll_head"] = errors.pop("nll")
            errors |= {} if ood else self._by_energy(model.trained, tasks)
        for name, reference in self.splits.references.items():
            mean, score = reference(tasks)
            if mean is not None:
                theirs = jax.device_get(jax.vmap(self.measures.errors)(jax.numpy.asarray(mean), tasks.query))
                errors |= {f"{metric}_{name}": values for metric, values in theirs.items()}
            if score is not None:
                results.scores[name] = score
        return self._with_adaptation(model, results, ood) if self.settings.adapt else results

    def _with_adaptation(self, model: Calibrated, results: Results, ood: bool) -> Results:
        name, errors, always = self.measures.error_name, results.errors, self._always(model, results.tasks)
        errors[f"{name}_adapted"] = always.errors[name]
        if name == "accuracy":
            errors["accuracy_gain"] = always.errors[name] - errors[name]
        if ood and len(self.method.margins(model.trained)) > 1 and not self.method.learner.traits.fine_tunes:
            # An infinite margin drops the prior without a new compilation.
            unbounded = model._replace(trained=model.trained._replace(margin=np.float32(np.inf)))
            errors[f"{name}_adapted_without_prior"] = self._always(unbounded, results.tasks).errors[name]
        errors[f"{name}_auto"], errors["auto_adapts"] = errors[name].copy(), np.zeros(len(results.groups))
        if len(doubtful := np.flatnonzero(results.measured.doubtful)):
            tasks, auto = jax.tree.map(lambda part: part[doubtful], (results.tasks, always))
            if self.measures.inference.selection.mode == "auto":
                auto = self._auto(model, tasks, doubtful)
            errors[f"{name}_auto"][doubtful] = auto.errors[name]
            errors["auto_adapts"][doubtful] = auto.adapted
        return results._replace(adapted=always)


def coverage(calibration: Calibration, tasks: Task, fit: Fit, level: float = LEVEL) -> np.ndarray:
    """The share of each task's query targets that its intervals cover."""
    widths = calibration.widths_at(tasks.support.mask.sum(-1), level)
    inside = np.abs(tasks.query.y - fit.mean) <= np.asarray(widths)[:, None] * fit.std
    return np.mean(inside, axis=(1, 2), where=np.asarray(tasks.query.mask)[..., None])
