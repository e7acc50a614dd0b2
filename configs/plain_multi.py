"""Four domains, 5-way 5-shot: Table 3 of the ST-MAML paper, for accelerators. It needs
`data.path`.
"""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "data.domains": "CUB_Bird,DTD_Texture,FGVC_Aircraft,FGVCx_Fungi",
    "data.backbone": "conv4",
    "data.shots": 5,
    "data.queries": 15,
    "data.test_queries": 15,
    "data.memory_gb": 4.0,
    "likelihood.kind": "categorical",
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
    "maml": (0.6852, 0.4456, 0.6618, 0.5185),
    "meta_sgd": (0.6787, 0.4549, 0.6684, 0.5251),
    "bmaml": (0.6901, 0.4606, 0.6574, 0.5243),
    "mmaml": (0.7049, 0.4589, 0.6731, 0.5396),
    "hsml": (0.7168, 0.4808, 0.7349, 0.5632),
    "st_maml": (0.7249, 0.4651, 0.7264, 0.5529),
}
BY_LEARNER = {
    name: {"paper": (("id/accuracy", round(sum(each) / 4, 4)),)} for name, each in PAPER_ACCURACY.items()
}


def get_config(learner: str = "st_maml") -> ConfigDict:
    return tuned_config("images", learner, SETTINGS, BY_LEARNER)
