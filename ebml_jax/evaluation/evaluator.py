"""Runs the measures over many held-out tasks, on all devices."""

import dataclasses
import functools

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
from ebml_jax.inference.answer import ALPHA, LEVEL, Assessment, Calibrated, Inference
from ebml_jax.inference.calibration import Calibration, at_most
from ebml_jax.inference.method import Trained
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Task
from ebml_jax.training.mesh import KeyedMap, TaskMap
from ebml_jax.training.sampling import TrainingSample

STREAMS = ("validation", "ood_validation", "test", "ood", "calibration")
"""Each split draws from its own stream of keys, so generated validation and test tasks differ."""


@dataclasses.dataclass(frozen=True)
class Results:
    """One set of tasks and all that was measured on them, as NumPy arrays with a leading task axis."""

    tasks: Task
    measured: Measured
    assessment: Assessment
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
        self._assess = KeyedMap(mesh, inference.assess, at_once)
        self._unadapted = KeyedMap(mesh, self.measures.unadapted, at_once)
        self._adapted = KeyedMap(mesh, self.measures.adapted, at_once)
        self._by_energy = KeyedMap(mesh, self.measures.by_energy, at_once)
        # Each task adapts a dozen times over.
        self._selected = KeyedMap(mesh, self.measures.selected, max(at_once // 8, 1), fixed=True)
        self._training = TrainingSample(self.method, mesh, at_once)
        self.draw = functools.cache(self._draw)

    def _draw(self, split: str, count: int) -> Task:
        source = getattr(self.splits, split) or self.splits.validation
        return self._sample((source, np.int32(STREAMS.index(split))), np.arange(count))

    def validate(self, trained: Trained, count: int) -> dict[str, float]:
        """The figures of the training curves, with one that should be low first."""
        familiar = self._unadapted(trained, self.draw("validation", count))
        names = [name for name in (self.measures.error_name, "nll") if name in familiar.fit.errors]
        names = names[::-1] if self.method.learner.likelihood.categorical else names
        figures = {name: float(familiar.fit.errors[name].mean()) for name in names}
        if self.splits.ood_validation is not None:
            score = self.method.main_score
            strange = self._unadapted(trained, self.draw("ood_validation", count))
            figures["auroc"] = metrics.detection(familiar.scores[score], strange.scores[score]).auroc
        return figures

    def calibrate(self, trained: Trained, step: int) -> Calibration:
        return calibrate(
            self._survey, trained, self._draw("calibration", self.settings.calibration_tasks), step
        )

    def evaluate(self, model: Calibrated) -> dict[str, Results]:
        """Results for "id", for "ood" if there are such tasks, and for "id_<n>_shot" and "ood_<n>_shot"."""
        names = ("test", "ood") if self.settings.split == "test" else ("validation", "ood_validation")
        drawn = {
            split: self.draw(name, self.settings.tasks)
            for split, name in zip(("id", "ood"), names, strict=True)
            if getattr(self.splits, name) is not None
        }
        results = {split: self._in_full(model, tasks, ood=split == "ood") for split, tasks in drawn.items()}
        if "ood" in results and self.splits.schema.picture:
            domains = self.splits.schema.picture.domains
            detectors = FeatureDetectors(
                self._training.features(model.trained.params, self.splits.train, domains)
            )
            for each in results.values():
                each.scores.update(
                    detectors(np.asarray(each.measured.features), np.asarray(each.tasks.support.mask))
                )
        for shots in (n for n in self.settings.fewer_shots if n < drawn["id"].support.mask.sum(-1).max()):
            for split, tasks in drawn.items():
                cut = tasks._replace(support=first_points(tasks.support, shots))
                results[f"{split}_{shots}_shot"] = self._unadapted_results(model, cut)
        return results

    def _unadapted_results(self, model: Calibrated, tasks: Task) -> Results:
        measured, assessment = self._unadapted(model.trained, tasks), self._assess(model, tasks.support)
        errors = dict(measured.fit.errors) | {
            "flagged": np.asarray(at_most(assessment.p_value, ALPHA), float)
        }
        if self.method.learner.likelihood.continuous:
            errors["coverage"] = coverage(model.calibration, tasks, measured.fit)
        return Results(tasks, measured, assessment, errors, dict(measured.scores))  # type: ignore[arg-type]

    def _in_full(self, model: Calibrated, tasks: Task, ood: bool) -> Results:
        results = self._unadapted_results(model, tasks)
        errors = results.errors
        if self.method.has_energy_density:
            errors["nll_head"] = errors.pop("nll")
            errors |= {} if ood else self._by_energy(model.trained, tasks)
        for name, reference in self.splits.references.items():
            mean, score = reference(tasks)
            if mean is not None:
                errors |= _suffixed(
                    jax.device_get(jax.vmap(self.measures.errors)(jax.numpy.asarray(mean), tasks.query)), name
                )
            if score is not None:
                results.scores[name] = score
        if not self.settings.adapt:
            return results
        adapted = self._adapted(model.trained, tasks)
        errors |= _suffixed(adapted.errors, "adapted") | self._automatic(model, results, adapted)
        if "accuracy" in errors:
            errors["accuracy_gain"] = errors["accuracy_adapted"] - errors["accuracy"]
        if ood and self.method.ebml is not None and not self.method.learner.fine_tunes:
            # No energy exceeds an infinite margin, so this drops the prior without a new compilation.
            unbounded = model.trained._replace(margin=np.full((), np.inf, np.float32))
            errors |= _suffixed(self._adapted(unbounded, tasks).errors, "adapted_without_prior")
        return dataclasses.replace(results, adapted=adapted)

    def _automatic(self, model: Calibrated, results: Results, always: Fit) -> dict[str, np.ndarray]:
        """The error with adapt="auto", and whether it adapted."""
        name, doubtful = self.measures.error_name, np.flatnonzero(results.assessment.may_adapt)
        error, adapted = results.errors[name].copy(), np.zeros(len(results.groups))
        if not self.measures.inference.selection.folds:
            adapted[doubtful], error[doubtful] = 1, np.asarray(always.errors[name])[doubtful]
        elif len(doubtful):
            items = jax.tree.map(lambda part: part[doubtful], results.tasks)
            choices, errors = self._selected(model, items, doubtful)
            adapted[doubtful] = choices > 0
            error[doubtful] = np.where(choices > 0, errors, error[doubtful])
        return {f"{name}_auto": error, "auto_adapts": adapted}


def coverage(calibration: Calibration, tasks: Task, fit: Fit, level: float = LEVEL) -> np.ndarray:
    """The share of each task's query targets that its intervals cover."""
    widths = calibration.widths_at(tasks.support.mask.sum(-1), level)
    inside = np.abs(tasks.query.y - fit.mean) <= np.asarray(widths)[:, None] * fit.std
    return np.mean(inside, axis=(1, 2), where=np.asarray(tasks.query.mask)[..., None])


def _suffixed(errors: dict, suffix: str) -> dict[str, np.ndarray]:
    return {f"{name}_{suffix}": values for name, values in errors.items()}
