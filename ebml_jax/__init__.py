"""Few-shot learning that detects, and adapts to, out-of-distribution tasks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ebml_jax.data import register_data as register_data
    from ebml_jax.errors import UserError as UserError
    from ebml_jax.learners import register_learner as register_learner
    from ebml_jax.runs.fitting import fit as fit
    from ebml_jax.runs.loading import load as load
    from ebml_jax.serving.classifier import Classification as Classification
    from ebml_jax.serving.classifier import Classifier as Classifier
    from ebml_jax.serving.results import Prediction as Prediction
    from ebml_jax.tables.model import Model as Model

_HOMES = {
    **dict.fromkeys(("Classification", "Classifier"), "serving.classifier"),
    "Model": "tables.model",
    "Prediction": "serving.results",
    "UserError": "errors",
    "fit": "runs.fitting",
    "load": "runs.loading",
    "register_data": "data",
    "register_learner": "learners",
}
__all__ = list(_HOMES)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for JAX.
    if name not in _HOMES:
        raise AttributeError(f"module 'ebml_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ebml_jax.{_HOMES[name]}"), name)
