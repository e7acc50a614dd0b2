"""ST-MAML's ambiguous CelebA tasks, 2-way 5-shot, for accelerators. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "data.memory_gb": 4.0,
    "learner.hidden": (64,),
    "learner.inner.steps": 5,
    "train.steps": 30_000,
    "train.batch_size": 8,
    "train.validate_every": 2_000,
    "train.keep": "best",
    "train.learner.rate": 0.001,
    "adapt.input_scale": 0.0,
    "auto.folds": 0,
    "eval.calibration_tasks": 200,
    "eval.samples": 4,
    "eval.adapt": False,
    "runtime.micro_batch": 8,
}
BY_LEARNER = {"maml": {"paper": (("id/accuracy", 0.779),)}, "st_maml": {"paper": (("id/accuracy", 0.797),)}}


def get_config(learner: str = "st_maml") -> ConfigDict:
    return tuned_config("celeba", learner, SETTINGS, BY_LEARNER)
