"""Training and evaluating any config from Python."""

from ebml_jax.runs.experiment import Experiment, evaluate, train

__all__ = ["Experiment", "evaluate", "train"]
