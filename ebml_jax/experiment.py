"""Training and evaluating any config from Python."""

from ebml_jax.runs.experiment import Experiment, evaluate, train
from ebml_jax.runs.members import train_together

__all__ = ["Experiment", "evaluate", "train", "train_together"]
