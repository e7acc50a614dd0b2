"""Sinusoids with OOD tasks: Tables 1 and 4 of the EBML paper."""

from ml_collections import ConfigDict

from ebml_jax.config import new_config, update


def get_config(learner: str = "ebml_cnp") -> ConfigDict:
    config = new_config("sinusoids", learner)
    return update(config, {})
