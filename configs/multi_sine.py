"""Two sinusoids at once, so that each x has two targets: Figure 5 of the EBML paper."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "data.two_curves": True,
    "train.steps": 8_000,
    "train.learner.kind": "muon",
    "train.learner.rate": 0.01,
    "learner.latent_size": 2,
    "learner.inner.rate": 0.05,
    "energy.data.joint": False,
    # The two modes are narrow and deep: chains need good starts and small steps, and f must be free to grow.
    "energy.data.candidates": 12,
    "energy.data.sgld.steps": 2,
    "energy.data.sgld.step_size": 0.1,
    "energy.data.penalty": 0.002,
}


def get_config(learner: str = "ebml_cnp") -> ConfigDict:
    return tuned_config("sinusoids", learner, SETTINGS)
