"""What training measures on a fixed sample of its own tasks: the margin, and a set prior's statistics."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ebml_jax.data import Source
from ebml_jax.energy.domain_statistics import Sample
from ebml_jax.energy.method import Method
from ebml_jax.energy.params import Params
from ebml_jax.numerics.keys import new_key
from ebml_jax.training.mesh import TaskMap

MARGIN_TASKS = 512
IMAGES_PER_DOMAIN = 6_000
MOST_IMAGES = 100_000


class TrainingSample:
    """Every process must make the same calls."""

    def __init__(self, method: Method, mesh: Mesh, at_once: int) -> None:
        self.method = method

        def energy(shared: tuple[Params, Source], number: Array) -> Array:
            params, source = shared
            task_key, latent_key = jax.random.split(new_key(number))
            return method.sampled_prior_energy(params, latent_key, source.sample(task_key).support)

        def features(shared: tuple[Params, Source], number: Array) -> Sample:
            params, source = shared
            task, learner = source.sample(new_key(number)), method.learner
            x, y, mask = task.points
            viewed = learner.view(params.learner, learner.infer(params.learner, new_key(0), task.support), x)
            in_support = np.arange(len(x)) < len(task.support.x)
            return Sample(viewed, y * mask[:, None], task.family, task.classes, in_support)  # type: ignore[arg-type]

        self._energies = TaskMap(mesh, energy, at_once, brief=True)
        self._features = TaskMap(mesh, features, at_once)

    def with_margin(self, params: Params, source: Source) -> Params:
        margin = self._energies((params, source), np.arange(MARGIN_TASKS)).mean()
        return jax.device_get(params).with_margin(np.asarray(margin))

    def features(self, params: Params, source: Source, domains: int) -> Sample:
        points = len(jax.eval_shape(lambda: source.sample(new_key(0)).points).x)
        count = -(-min(IMAGES_PER_DOMAIN * domains, MOST_IMAGES) // points)
        return self._features((params, source), np.arange(count))

    def refitted(self, params: Params, source: Source) -> Params:
        """With a set prior's statistics brought up to date with the learner's features."""
        return self.method.refitted(jax.device_get(params), functools.partial(self.features, params, source))
