"""Sinusoids, lines and quadratic surfaces, with ripples, sawtooth waves and planes out of distribution."""

from ml_collections import ConfigDict

from ebml_jax.config import read_config, update

SETTINGS = {
    "data.families": ("sinusoid", "line", "quadratic_surface"),
    "data.ood_families": ("ripple", "sawtooth", "plane"),
    "paper": (),
}


def get_config(learner: str = "ebml_st_maml") -> ConfigDict:
    return update(read_config(f"curves:{learner}"), SETTINGS)
