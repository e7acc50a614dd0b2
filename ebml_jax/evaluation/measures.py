"""What is measured on one task, in the data's own units."""

import dataclasses
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array

from ebml_jax.data import Schema
from ebml_jax.distributions import mixture_nll
from ebml_jax.evaluation.detectors import confidence_scores
from ebml_jax.inference.alarm import Verdict
from ebml_jax.inference.answer import Answer, Calibrated, Inference
from ebml_jax.inference.method import EnergyMethod, Method, Trained
from ebml_jax.learners.base import embeddings
from ebml_jax.task import Key, Points, Scalar, Task


class Fit(NamedTuple):
    """A prediction at a task's queries, in encoded units, and its errors."""

    mean: Array
    std: Array
    errors: dict[str, Scalar]
    adapted: Array


class Measured(NamedTuple):
    fit: Fit
    verdict: Verdict
    doubtful: Array
    scores: dict[str, Scalar]
    latent: Array
    embeddings: dict[str, Array]
    features: Array | None
    """Of a classifier's support set."""


@dataclasses.dataclass(frozen=True)
class Measures:
    """Pure functions of (model, key, task)."""

    inference: Inference
    schema: Schema

    @property
    def method(self) -> Method:
        return self.inference.method

    @property
    def error_name(self) -> str:
        return self.method.learner.likelihood.error_name

    def errors(self, mean: Array, points: Points) -> dict[str, Scalar]:
        """Those that need only a mean prediction."""
        return self.method.learner.likelihood.metrics(mean, points, self.schema.target_scale)

    def error(self, mean: Array, points: Points) -> Scalar:
        return self.errors(mean, points)[self.error_name]

    def nll(self, encoded_nll: Array, points: Points) -> Scalar:
        return points.mean(encoded_nll) + np.log(self.schema.target_scale).sum()

    def validation(self, trained: Trained, key: Key, task: Task) -> tuple[dict[str, Scalar], Scalar]:
        """The learner's own errors and the main score, which need no calibration."""
        solution, query = self.method.solve(trained.params, key, task.support), task.query
        predicted = solution.predict(self.method.learner, trained.params, query.x)
        errors = self.errors(predicted.mean.mean(0), query)
        errors["nll"] = self.nll(mixture_nll(predicted, query.y), query)
        return errors, self.method.energies(trained, key, task.support).total

    def answered(self, adapt: str, model: Calibrated, key: Key, task: Task) -> Fit:
        return self.fit(model, self.inference.answer(adapt, model, key, task.support), task.query)

    def fit(self, model: Calibrated, answer: Answer, query: Points) -> Fit:
        samples, std, _ = self.inference.forecast(model, answer, query.x)
        return Fit(samples.mean(0), std, self.errors(samples.mean(0), query), answer.adaptation > 0)

    def unadapted(self, model: Calibrated, key: Key, task: Task) -> Measured:
        """The answer with adapt="never", and all that the report says of the learner's solutions."""
        learner, params, (support, query) = self.method.learner, model.trained.params, task[:2]
        answer = self.inference.answer("never", model, key, support)
        predicted = answer.solution.predict(learner, params, self.inference.queries(model, answer, query.x))
        fit = self.fit(model, answer, query)
        if "nll" in learner.likelihood.criteria:
            fit.errors["nll"] = self.nll(mixture_nll(predicted, query.y), query)
        if learner.stochastic:
            each = jax.vmap(self.error, (0, None))
            at_support = answer.solution.predict(learner, params, support.x)
            fit.errors[f"{self.error_name}_one_sample"] = each(predicted.mean, query).mean()
            fit.errors[f"{self.error_name}_support"] = each(at_support.mean, support).mean()
            fit.errors["spread"] = query.mean((predicted.mean.std(0) * self.schema.target_scale).mean(-1))
        scores, features = self.method.scores(model.trained, key, support), None
        first = jax.tree.map(lambda leaf: leaf[0], self.method.infer(params, key, support).states)
        if learner.likelihood.categorical:
            scores |= confidence_scores(learner, params.learner, first, support)
            features = learner.view(params.learner, first, support.x)
        latent = first.latent.mean(0) if learner.traits.latent_is_set else first.latent
        vectors = embeddings(learner, params.learner, first)
        return Measured(fit, answer.verdict, answer.doubtful, scores, latent, vectors, features)

    def by_energy(self, trained: Trained, key: Key, task: Task) -> dict[str, Scalar]:
        """The NLL under the energy's own density, and the error of its minimum (Eq. 10)."""
        solution = self.method.solve(trained.params, key, task.support)
        predictor = cast(EnergyMethod, self.method).energy_predictor(trained.params, solution, task.query.x)
        nll = self.nll(predictor.nll(task.query.y), task.query)
        return {"nll": nll, "mse_energy_minimum": self.error(predictor.minimum(), task.query)}
