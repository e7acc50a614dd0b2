"""A classifier's baseline OOD scores. Each is a mean over the support set, and higher is less familiar."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ebml_jax.energy.domain_statistics import Sample
from ebml_jax.learners import Learner, TaskState
from ebml_jax.networks.resnet import PIXEL_STD
from ebml_jax.task import Points, PyTree, Scalar, are_pixels

ODIN_TEMPERATURE = 1000.0
ODIN_STEP = 0.0014
"""In the units of normalised pixels, or of the features if the learner is given those."""
MOST_CLASSIFIER_IMAGES = 8_000


def confidence_scores(
    learner: Learner, params: PyTree, state: TaskState, support: Points
) -> dict[str, Scalar]:
    """Max softmax, max logit, and ODIN (Liang et al., 2018)."""

    def logits(x: Array) -> Array:
        return learner.predict_left_out(params, state, x, jnp.arange(len(x))).logits  # type: ignore[union-attr]

    def log_confidence(x: Array) -> Array:
        return jax.nn.log_softmax(logits(x) / ODIN_TEMPERATURE).max(-1)

    x = support.x.astype(jnp.float32)
    step = ODIN_STEP * (255 * PIXEL_STD if are_pixels(x) else 1)
    nudged = x + step * jnp.sign(jax.grad(lambda x: support.sum(log_confidence(x)))(x))
    return {
        "max_softmax": -support.mean(jax.nn.softmax(logits(x)).max(-1)),
        "max_logit": -support.mean(logits(x).max(-1)),
        "odin": -support.mean(jnp.exp(log_confidence(nudged))),
    }


class FeatureDetectors:
    """Scores that are fitted to the features of training images."""

    def __init__(self, sample: Sample) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        real = sample.labels.any(-1)
        features = sample.features[real]
        domains = np.broadcast_to(sample.domains[:, None], real.shape)[real]
        _, classes = np.unique(sample.point_classes()[real], return_inverse=True)
        means = np.zeros((classes.max() + 1, features.shape[1]), np.float32)
        np.add.at(means, classes, features)
        means /= np.bincount(classes)[:, None]
        self.tied = _whitener(features - means[classes])
        self.white_means = means @ self.tied
        by_domain = (features[domains == domain] for domain in np.unique(domains))
        self.gaussians = [(rows.mean(0), _whitener(rows)) for rows in by_domain]
        self.scaler, self.classifier = StandardScaler().fit(features), None
        if len(self.gaussians) > 1:
            some = slice(None, None, -(-len(features) // MOST_CLASSIFIER_IMAGES))
            standard = self.scaler.transform(features[some])
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self.classifier = LogisticRegression(C=0.1).fit(standard, domains[some])

    def __call__(
        self, features: Float[np.ndarray, "tasks points features"], mask: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The distance to the nearest class under one covariance (Lee et al., 2018), the NLL under the
        likeliest domain's Gaussian, and the doubt of a classifier of domains.
        """

        def per_task(values: np.ndarray) -> np.ndarray:
            return np.mean(values.reshape(*mask.shape, -1), axis=1, where=mask[..., None])

        rows = features.reshape(-1, features.shape[-1])
        white = rows @ self.tied
        nearest = [
            (part**2).sum(-1) + ((self.white_means**2).sum(-1) - 2 * part @ self.white_means.T).min(-1)
            for part in np.array_split(white, -(-len(white) // 4096))
        ]
        nll = []
        for mean, whitener in self.gaussians:
            nll.append(0.5 * (((rows - mean) @ whitener) ** 2).sum(-1) - np.log(whitener.diagonal()).sum())
        scores = {"mahalanobis": per_task(np.concatenate(nearest))[:, 0]}
        scores["domain_gaussian"] = per_task(np.stack(nll, -1)).min(-1)
        if self.classifier is not None:
            probabilities = self.classifier.predict_proba(self.scaler.transform(rows).astype(float))
            scores["domain_classifier"] = -per_task(probabilities).max(-1)
        return scores


def _whitener(rows: np.ndarray) -> np.ndarray:
    """Triangular, for the Ledoit-Wolf covariance."""
    from sklearn.covariance import ledoit_wolf

    covariance = ledoit_wolf(rows)[0].astype(float)
    covariance += (1e-4 * covariance.diagonal().mean() + 1e-12) * np.eye(len(covariance))
    return np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
