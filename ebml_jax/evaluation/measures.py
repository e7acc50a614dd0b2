"""What is measured on one task, in the data's own units."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ebml_jax.data import Schema
from ebml_jax.distributions import mixture_nll, mixture_std
from ebml_jax.evaluation.detectors import confidence_scores
from ebml_jax.inference.answer import Calibrated, Inference
from ebml_jax.inference.method import Method, Trained
from ebml_jax.task import Points, Scalar, Task


class Fit(NamedTuple):
    """A prediction at a task's queries, in encoded units, and its errors."""

    mean: Array
    std: Array
    errors: dict[str, Scalar]


class Measured(NamedTuple):
    fit: Fit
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

    def error(self, mean: Array, points: Points) -> Scalar:
        if self.method.learner.likelihood.categorical:
            return points.mean(mean.argmax(-1) == points.y.argmax(-1))
        scale = self.schema.target_scale
        return points.mean(self.method.learner.likelihood.error_of_mean(mean * scale, points.y * scale))

    def errors(self, mean: Array, points: Points) -> dict[str, Scalar]:
        """Those that need only a mean prediction."""
        errors = {self.error_name: self.error(mean, points)}
        return errors | (
            {"r2": squared_correlation(mean, points)} if self.method.learner.likelihood.continuous else {}
        )

    def nll(self, encoded_nll: Array, points: Points) -> Scalar:
        return points.mean(encoded_nll) + np.log(self.schema.target_scale).sum()

    def unadapted(self, trained: Trained, key: PRNGKeyArray, task: Task) -> Measured:
        """The learner's own prediction, and the OOD scores."""
        learner, params, (support, query) = self.method.learner, trained.params, task[:2]
        solution = self.method.solve(params, key, support)
        predicted = solution.predict(learner, params, query.x)
        mean, error = predicted.mean.mean(0), self.error_name
        errors = self.errors(mean, query)
        if learner.likelihood.kind != "bernoulli":
            errors["nll"] = self.nll(mixture_nll(predicted, query.y), query)
        if learner.stochastic:
            at_support = solution.predict(learner, params, support.x).mean
            errors |= {
                f"{error}_one_sample": jax.vmap(self.error, (0, None))(predicted.mean, query).mean(),
                f"{error}_support": jax.vmap(self.error, (0, None))(at_support, support).mean(),
                "spread": query.mean((predicted.mean.std(0) * self.schema.target_scale).mean(-1)),
            }
        scores = self.method.scores(trained, key, support)
        states = self.method.infer(params, key, support).states
        first, features = jax.tree.map(lambda leaf: leaf[0], states), None
        if learner.likelihood.categorical:
            scores |= confidence_scores(learner, params.learner, first, support)
            features = learner.view(params.learner, first, support.x)
        latent = first.latent.mean(0) if learner.latent_is_set else first.latent
        fit = Fit(mean, mixture_std(predicted), errors)
        return Measured(fit, scores, latent, learner.embeddings(params.learner, first), features)

    def adapted(self, trained: Trained, key: PRNGKeyArray, task: Task) -> Fit:
        """The prediction after Eq. 11."""
        solution = self.method.adapt(trained, key, task.support)
        predicted = solution.predict(self.method.learner, trained.params, task.query.x)
        mean = predicted.mean.mean(0)
        return Fit(mean, mixture_std(predicted), {self.error_name: self.error(mean, task.query)})

    def selected(self, model: Calibrated, key: PRNGKeyArray, task: Task) -> tuple[Array, Scalar]:
        """What adapt="auto" chooses for a task that may adapt, and the error if that is to adapt."""
        choice, solution = self.inference.select(model, key, task.support)
        mean = self.inference.forecast(model.trained, solution, task.query.x).samples.mean(0)
        return choice.adaptation, self.error(mean, task.query)

    def by_energy(self, trained: Trained, key: PRNGKeyArray, task: Task) -> dict[str, Scalar]:
        """The NLL under the energy's own density, and the error of its minimum (Eq. 10)."""
        solution = self.method.solve(trained.params, key, task.support)
        predictor = self.method.energy_predictor(trained.params, solution, task.query.x)
        return {
            "nll": self.nll(predictor.nll(task.query.y), task.query),
            "mse_energy_minimum": self.error(predictor.minimum(), task.query),
        }


def squared_correlation(mean: Array, points: Points) -> Scalar:
    """Pearson's r² of predictions and targets, averaged over target columns; 0 if either is constant."""
    guess, truth = mean - points.mean(mean), points.y - points.mean(points.y)
    variances = points.mean(guess**2) * points.mean(truth**2)
    return (points.mean(guess * truth) ** 2 / jnp.maximum(variances, 1e-20)).mean()
