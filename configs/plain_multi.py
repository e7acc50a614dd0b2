"""Four domains, 5-way 5-shot: Table 3 of the ST-MAML paper, for accelerators. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "data.domains": "CUB_Bird,DTD_Texture,FGVC_Aircraft,FGVCx_Fungi",
    "data.backbone": "conv4",
    "data.shots": 5,
    "data.queries": 15,
    "data.test_queries": 15,
    "data.memory_gb": 4.0,
    "learner.hidden": (64,),
    "learner.inner.steps": 5,
    "train.steps": 50_000,
    "train.batch_size": 4,
    "train.validate_every": 2_000,
    "train.keep": "best",
    "train.learner.rate": 0.001,
    "adapt.input_scale": 0.0,
    "auto.folds": 0,
    "eval.tasks": 4_000,
    "eval.calibration_tasks": 200,
    "eval.samples": 4,
    "eval.adapt": False,
    "runtime.micro_batch": 4,
}
PAPER_ACCURACY = {
    "maml": 0.5778,
    "meta_sgd": 0.5818,
    "bmaml": 0.5831,
    "mmaml": 0.5941,
    "hsml": 0.6239,
    "st_maml": 0.6173,
}
BY_LEARNER = {name: {"paper": (("id/accuracy", mean),)} for name, mean in PAPER_ACCURACY.items()}


def get_config(learner: str = "st_maml") -> ConfigDict:
    return tuned_config("images", learner, SETTINGS, BY_LEARNER)
