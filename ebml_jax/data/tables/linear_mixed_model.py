"""The linear mixed model that a user would fit, as a yardstick: a random intercept and one random slope."""

from typing import NamedTuple

import numpy as np

from ebml_jax.task import Points

ITERATIONS = 60
RIDGE = 1e-3
"""A category's features sum to the intercept's."""


class LinearMixedModel(NamedTuple):
    """y = [1, x]·β + effects of levels + [1, x[slope]]·b + noise, with a Gaussian b for each task."""

    fixed: np.ndarray
    effects: list[np.ndarray]
    """For each category with many levels. Each ends in a zero, for the level -1."""
    slope: int
    covariance: np.ndarray
    noise: float

    @staticmethod
    def fit(
        x: np.ndarray, levels: np.ndarray, y: np.ndarray, starts: np.ndarray, slopes: list[int]
    ) -> "LinearMixedModel":
        """By maximum likelihood, with EM. A task's rows begin at each of `starts`.

        Of the inputs `slopes`, the one whose slope differs most between tasks gets a random one.
        """
        design, lengths = _with_intercept(x), np.diff(starts, append=len(y))

        def by_task(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values, starts)

        def centred(values: np.ndarray) -> np.ndarray:
            return values - np.repeat(by_task(values) / lengths[:, None], lengths, 0)

        gram = design.T @ design + RIDGE * np.eye(design.shape[1])
        candidates, rest = (
            centred(x[:, slopes]),
            centred((y - design @ np.linalg.solve(gram, design.T @ y))[:, None]),
        )
        explained = (by_task(candidates * rest) ** 2 / (by_task(candidates**2) + 1e-6)).sum(0)
        slope = slopes[int(explained.argmax())]
        random = design[:, [0, 1 + slope]]
        own_gram = by_task(random[:, :, None] * random[:, None])
        cross = np.stack([by_task(column[:, None] * design) for column in random.T], axis=1)
        covariance, noise = np.eye(2) * y.var() / 4, y.var() / 2
        effects = [np.zeros(column.max() + 2) for column in levels.T]
        effect_variances, of_levels = np.full(len(effects), noise / 4), np.zeros(len(y))
        for _ in range(ITERATIONS):
            shrink = np.linalg.inv(own_gram + noise * np.linalg.inv(covariance))
            own_sums = by_task(random * (y - of_levels)[:, None])
            weighted = np.einsum("tij,tjf->tif", shrink, cross).reshape(-1, design.shape[1])
            normal = gram - weighted.T @ cross.reshape(weighted.shape)
            fixed = np.linalg.solve(normal, design.T @ (y - of_levels) - weighted.T @ own_sums.ravel())
            own = np.einsum("tij,tj->ti", shrink, own_sums - cross @ fixed)
            residuals = y - of_levels - design @ fixed - (random * np.repeat(own, lengths, 0)).sum(-1)
            for index, (effect, column) in enumerate(zip(effects, levels.T, strict=True)):
                partial, known = residuals + effect[column], column >= 0
                weights = (
                    np.bincount(column[known], minlength=len(effect) - 1) + noise / effect_variances[index]
                )
                effect[:-1] = np.bincount(column[known], partial[known], len(effect) - 1) / weights
                effect_variances[index] = np.mean(effect[:-1] ** 2 + noise / weights)
                of_levels, residuals = (
                    of_levels + residuals - (partial - effect[column]),
                    partial - effect[column],
                )
            covariance = own.T @ own / len(own) + noise * shrink.mean(0) + 1e-9 * y.var() * np.eye(2)
            noise = max((residuals @ residuals + noise * (shrink * own_gram).sum()) / len(y), 1e-9 * y.var())
        return LinearMixedModel(fixed, effects, slope, covariance, noise)

    def population_mean(self, x: np.ndarray, levels: np.ndarray) -> np.ndarray:
        columns = zip(self.effects, np.moveaxis(levels, -1, 0), strict=True)
        return _with_intercept(x) @ self.fixed + sum(
            effect[column.clip(max=len(effect) - 1)] for effect, column in columns
        )

    def predict(
        self, support: Points, levels: np.ndarray, x: np.ndarray, query_levels: np.ndarray
    ) -> np.ndarray:
        """For a batch of tasks, whose y has no axis of targets."""
        random = _with_intercept(np.asarray(support.x)[..., [self.slope]]) * support.mask[..., None]
        residuals = support.y - self.population_mean(np.asarray(support.x), levels)
        normal = random.mT @ random + self.noise * np.linalg.inv(self.covariance)
        own = np.linalg.solve(normal, random.mT @ residuals[..., None])
        return self.population_mean(x, query_levels) + (_with_intercept(x[..., [self.slope]]) @ own)[..., 0]


def _with_intercept(x: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*x.shape[:-1], 1)), x], axis=-1)
