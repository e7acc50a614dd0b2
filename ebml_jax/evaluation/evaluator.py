"""Runs the measures over many held-out tasks, on all devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from ebml_jax.data import Source, Splits
from ebml_jax.evaluation import metrics
from ebml_jax.evaluation.measures import Fit, Measured, Measures
from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.keys import new_key
from ebml_jax.method import Method, Trained
from ebml_jax.task import PyTree, Task
from ebml_jax.training.mesh import TaskMap

STREAMS = ("validation", "ood_validation", "test", "ood")
"""Each split draws from its own stream of keys, so generated validation and test tasks differ."""


@dataclasses.dataclass(frozen=True)
class Results:
    """One set of tasks and all that was measured on them, as NumPy arrays with a leading task axis."""

    tasks: Task
    measured: Measured
    errors: dict[str, np.ndarray]
    adapted: Fit | None = None

    @property
    def groups(self) -> np.ndarray:
        return np.asarray(self.tasks.group)


class Evaluator:
    """Every process must make the same calls, and each gets the whole result."""

    def __init__(
        self, method: Method, splits: Splits, settings: Evaluation, mesh: Mesh, at_once: int
    ) -> None:
        self.method, self.splits, self.settings = method, splits, settings
        self.measures = Measures(method, splits.schema, splits.references)

        def keyed(function: Callable[[PyTree, PRNGKeyArray, Task], PyTree]) -> Callable[[PyTree, Task], Any]:
            mapped = TaskMap(mesh, lambda shared, item: function(shared, new_key(item[0]), item[1]), at_once)
            return lambda shared, tasks: mapped(shared, (np.arange(len(tasks.support.x)), tasks))

        def sample(shared: tuple[Source, Array], number: Array) -> Task:
            source, stream = shared
            seed = jax.random.fold_in(new_key(settings.seed), stream)
            return source.sample(jax.random.fold_in(seed, number))

        self._sample = TaskMap(mesh, sample, at_once)
        self._unadapted = keyed(self.measures.unadapted)
        self._adapted = keyed(self.measures.adapted)
        self._by_energy = keyed(self.measures.by_energy)
        self.draw = functools.cache(self._draw)

    def _draw(self, split: str, count: int) -> Task:
        return self._sample((getattr(self.splits, split), np.int32(STREAMS.index(split))), np.arange(count))

    def validate(self, trained: Trained, count: int) -> dict[str, float]:
        """The figures of the training curves, with the error first."""
        familiar = self._unadapted(trained, self.draw("validation", count))
        names = [name for name in (self.measures.error_name, "nll") if name in familiar.fit.errors]
        figures = {name: float(familiar.fit.errors[name].mean()) for name in names}
        if self.splits.ood_validation is not None:
            score = self.method.main_score
            strange = self._unadapted(trained, self.draw("ood_validation", count))
            figures["auroc"] = metrics.detection(familiar.scores[score], strange.scores[score]).auroc
        return figures

    def evaluate(self, trained: Trained) -> dict[str, Results]:
        """Results for "id", for "ood" if there are such tasks, and for "id_<n>_shot"."""
        names = ("test", "ood") if self.settings.split == "test" else ("validation", "ood_validation")
        familiar = self.draw(names[0], self.settings.tasks)
        results = {"id": self._results(trained, familiar, ood=False)}
        if getattr(self.splits, names[1]) is not None:
            results["ood"] = self._results(trained, self.draw(names[1], self.settings.tasks), ood=True)
        for shots in (n for n in self.settings.fewer_shots if n < familiar.support.mask.sum(-1).max()):
            kept = familiar.support.mask & (np.cumsum(familiar.support.mask, axis=-1) <= shots)
            cut = familiar._replace(support=familiar.support._replace(mask=kept))
            measured = self._unadapted(trained, cut)
            results[f"id_{shots}_shot"] = Results(cut, measured, measured.fit.errors)
        return results

    def _results(self, trained: Trained, tasks: Task, ood: bool) -> Results:
        measured = self._unadapted(trained, tasks)
        errors, error = dict(measured.fit.errors), self.measures.error_name
        if self.method.has_energy_density:
            errors["nll_head"] = errors.pop("nll")
            errors |= {} if ood else self._by_energy(trained, tasks)
        if not self.settings.adapt:
            return Results(tasks, measured, errors)
        adapted = self._adapted(trained, tasks)
        errors[f"{error}_adapted"] = adapted.errors[error]
        if ood and self.method.ebml is not None:
            # No energy exceeds an infinite margin, so this drops the prior without a new compilation.
            unbounded = trained._replace(margin=np.full((), np.inf, np.float32))
            errors[f"{error}_adapted_without_prior"] = self._adapted(unbounded, tasks).errors[error]
        return Results(tasks, measured, errors, adapted)


def summarise(results: dict[str, Results]) -> dict[str, float]:
    """The contents of metrics.json."""
    summary: dict[str, float] = {}
    for split, result in results.items():
        for name in sorted(result.errors):
            summary |= metrics.mean_metric(f"{split}/{name}", result.errors[name], result.groups)
    if "ood" in results:
        familiar, strange = results["id"], results["ood"]
        for name, scores in familiar.measured.scores.items():
            pair = np.asarray(scores), np.asarray(strange.measured.scores[name])
            summary |= metrics.detection_metrics(name, *pair, (familiar.groups, strange.groups))
    return summary
