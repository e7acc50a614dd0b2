"""Folders of images, on a frozen ResNet-18 or on Conv4. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "train.steps": 400,
    "train.batch_size": 16,
    "train.validate_every": 200,
    "train.learner.rate": 0.01,
    "train.data_energy.rate": 0.01,
    "train.prior_energy.rate": 0.001,
    "energy.data.points": 5,
    "energy.data.sgld.steps": 2,
    "energy.data.input_weight": 0.01,
    "energy.prior.penalty": 0.1,
    "energy.prior.sgld.steps": 3,
    "adapt.optimizer": "sgd",
    "adapt.steps": 40,
    "adapt.rate": 0.015,
    "adapt.keep": "last",
    "adapt.decay": 0.0,
    "adapt.weight_scale": 0.1,
    "adapt.input_scale": 0.0,
    "adapt.prior_weight": 0.1,
    "auto.folds": 0,
    "eval.tasks": 3_600,
    "eval.samples": 4,
}
ON_CONV4 = {
    "data.backbone": "conv4",
    "data.augment": True,
    "train.keep": "best",
    "data.strided": True,
    "data.size": 32,
    "data.shots": 5,
    "train.steps": 2_000,
    "train.batch_size": 4,
    "train.validate_every": 250,
    "train.validation_tasks": 128,
    "train.learner.kind": "muon",
    "train.learner.rate": 0.005,
    "eval.tasks": 600,
    "eval.calibration_tasks": 100,
    "eval.adapt": False,
    "runtime.micro_batch": 2,
}
MAML_FAMILY = {
    "learner.hidden": (64,),
    "learner.adapt_backbone": False,
    "learner.inner.steps": 1,
    "learner.inner.rate": 0.05,
    "learner.head_rate": 1.0,
}
BY_LEARNER: dict[str, dict[str, object]] = {
    **dict.fromkeys(("maml", "meta_sgd", "mmaml", "hsml", "abml"), ON_CONV4 | MAML_FAMILY),
    "st_maml": ON_CONV4 | MAML_FAMILY | {"learner.gate_features": True},
    "bmaml": ON_CONV4 | MAML_FAMILY | {"learner.particles": 4},
    # α learns at half the rate of β, as in TSA's paper.
    "tsa": {"adapt.weight_scale": 0.7},
    "simple_cnaps": ON_CONV4
    | {
        "data.shots": 1,
        "data.augment": False,
        "train.keep": "last",
        "train.validate_every": 500,
        "train.batch_size": 8,
        "train.steps": 1_500,
        "runtime.micro_batch": 4,
    },
}


def get_config(learner: str = "ebml_tsa") -> ConfigDict:
    return tuned_config("images", learner, SETTINGS, BY_LEARNER)
