"""Neural processes (Garnelo et al., 2018): a CNP whose φ is a Gaussian variable."""

import dataclasses
from typing import Annotated

import jax

from ebml_jax.distributions import Gaussian
from ebml_jax.learners.base import Offsets, TaskState, latent_gaussian, negative_elbo, support_and_all
from ebml_jax.learners.cnp import CNP
from ebml_jax.networks.sets import SetEncoder
from ebml_jax.settings import NonNegative, Range
from ebml_jax.task import Key, Points, PyTree, Scalar, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class NP(CNP):
    """Trained on the ELBO: the fit under q(φ | all points), and KL(q(φ | all points) ‖ q(φ | support)).

    Attributes:
        kl_weight: 1 gives the ELBO.
        balanced_kl: Scale the KL's gradient as `likelihood.beta` scales the fit's.
        latent_min_std: The floor of φ's standard deviation.
    """

    kl_weight: NonNegative = 1.0
    balanced_kl: bool = True
    latent_min_std: Annotated[float, Range(0, 0.99)] = 0.01

    stochastic = True

    @property
    def encoder(self) -> SetEncoder:
        return SetEncoder(self.point_hidden, self.set_hidden, 2 * self.latent_size)

    def infer(self, params: PyTree, key: Key, support: Points, offsets: Offsets | None = None) -> TaskState:
        prior = latent_gaussian(self.encode(params, support, support.mask), self.latent_min_std)
        return self.moved(_draw(key, prior), offsets)

    def loss(self, params: PyTree, key: Key, task: Task) -> tuple[Scalar, TaskState]:
        prior_key, posterior_key = jax.random.split(key)
        statistics = self.encode(params, task.points, support_and_all(task))
        prior, posterior = (latent_gaussian(row, self.latent_min_std) for row in statistics)
        fitted, kl = _draw(posterior_key, posterior), self.kl_weight * posterior.kl(prior)
        return negative_elbo(self, params, fitted, task.points, kl, self.balanced_kl), _draw(prior_key, prior)


def _draw(key: Key, latent: Gaussian) -> TaskState:
    return TaskState(latent.sample(key), entropy=latent.entropy())
