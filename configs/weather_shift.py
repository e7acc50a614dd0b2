"""Stations north of the tropics, with those south of them out of distribution. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import read_config, update

SETTINGS = {
    "data.shift": True,
    "data.target_jitter": 0.1,
    "auto.fallback": True,
    "paper": (),
}


def get_config(learner: str = "ebml_cnp") -> ConfigDict:
    config = read_config(f"weather:{learner}")
    if "latent_size" in config.learner:
        config.learner.latent_size = 8
    return update(config, SETTINGS)
