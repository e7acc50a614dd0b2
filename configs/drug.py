"""Small molecules out of distribution: Tables 1 and 4 of the EBML paper. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "train.steps": 1_500,
    "train.batch_size": 16,
    "train.validate_every": 250,
    "train.learner.weight_decay": 0.1,
    "train.data_energy.rate": 0.005,
    "train.prior_energy.rate": 0.01,
    # All sizes share one function of the molecule, which the network should learn.
    "learner.bit_share": 0.8,
    "train.keep": "best",
    "learner.point_hidden": (32, 32),
    "learner.set_hidden": (32,),
    "learner.inner.steps": 1,
    "learner.inner.rate": 0.002,
    "learner.head_rate": 0.1,
    "energy.data.points": 16,
    "energy.prior.hidden": (32, 32),
    "energy.prior.penalty": 0.3,
    "energy.prior.sgld.steps": 5,
    "energy.prior_weight": 50.0,
    "adapt.steps": 10,
    "auto.folds": 3,
    "adapt.input_scale": 0.0,
    "eval.tasks": 500,
    "eval.calibration_tasks": 200,
    "eval.samples": 4,
    "eval.fewer_shots": (10,),
}


def get_config(learner: str = "ebml_deep_kernel") -> ConfigDict:
    return tuned_config("drug", learner, SETTINGS)
