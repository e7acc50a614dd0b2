"""A station's temperatures on 100 days from 10: Table 4 of the ST-MAML paper. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "data.queries": 30,
    # There are only a few hundred training stations, and without jitter a learner recalls them.
    "data.input_jitter": 0.2,
    "data.target_jitter": 0.2,
    "likelihood.beta": 0.5,
    "train.steps": 4_000,
    "train.validate_every": 500,
    "train.learner.weight_decay": 0.1,
    "learner.latent_size": 16,
    "learner.inner.steps": 1,
    "learner.inner.rate": 0.02,
    "learner.head_rate": 0.1,
    "energy.data.joint": False,
}
BY_LEARNER: dict[str, dict[str, object]] = {
    "maml": {"paper": (("id/mse", 141.43),)},
    "meta_sgd": {"paper": (("id/mse", 291.42),)},
    # With Adam the chaser loss diverges.
    "bmaml": {"learner.particles": 4, "train.learner.kind": "muon"},
    "st_maml": {"paper": (("id/mse", 86.56),)},
}


def get_config(learner: str = "ebml_cnp") -> ConfigDict:
    return tuned_config("weather", learner, SETTINGS, BY_LEARNER)
