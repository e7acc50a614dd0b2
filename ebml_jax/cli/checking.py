"""How a config's data would be read, without training."""

from ml_collections import ConfigDict

from ebml_jax.config import build_data


def checked(config: ConfigDict) -> str:
    splits = build_data(config).load()
    return "\n".join([*splits.notes, *(f"Warning: {warning}" for warning in splits.warnings)])
