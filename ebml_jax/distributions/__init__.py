"""Kinds of target, one per file: a predictive distribution, and the likelihood that makes and judges it."""

from ebml_jax.distributions.base import LIKELIHOODS, Likelihood, mixture_nll, mixture_std, scale_gradient
from ebml_jax.distributions.bernoulli import Bernoulli
from ebml_jax.distributions.categorical import Categorical
from ebml_jax.distributions.gaussian import HALF_LOG_TWO_PI, Gaussian
from ebml_jax.distributions.latent import Latent

Distribution = Gaussian | Bernoulli | Categorical | Latent

__all__ = ["Bernoulli", "Categorical", "Distribution", "Gaussian", "Latent", "Likelihood"]
__all__ += ["HALF_LOG_TWO_PI", "LIKELIHOODS", "mixture_nll", "mixture_std", "scale_gradient"]
