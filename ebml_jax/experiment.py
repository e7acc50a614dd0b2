"""Training and evaluating any config from Python."""

from ebml_jax.runs.experiment import Experiment
from ebml_jax.runs.members import train_together
from ebml_jax.runs.starting import evaluate, train

__all__ = ["Experiment", "evaluate", "train", "train_together"]
