"""Few-shot learning that detects, and adapts to, out-of-distribution tasks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ebml_jax.data import register_data
    from ebml_jax.errors import UserError
    from ebml_jax.learners import register_learner
    from ebml_jax.runs.fitting import fit
    from ebml_jax.runs.loading import load
    from ebml_jax.serving.classifier import Classification, Classifier
    from ebml_jax.serving.model import Model, Prediction

__version__ = "0.1.0"
__all__ = [
    "Classification",
    "Classifier",
    "Model",
    "Prediction",
    "UserError",
    "fit",
    "load",
    "register_data",
    "register_learner",
]

_HOMES = {
    "Classification": "serving.classifier",
    "Classifier": "serving.classifier",
    "Model": "serving.model",
    "Prediction": "serving.model",
    "fit": "runs.fitting",
    "load": "runs.loading",
    "UserError": "errors",
    "register_data": "data",
    "register_learner": "learners",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for JAX.
    if name not in _HOMES:
        raise AttributeError(f"module 'ebml_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ebml_jax.{_HOMES[name]}"), name)
