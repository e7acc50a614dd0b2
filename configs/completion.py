"""An image from 40 of its pixels: Table 5 and Figure 5 of the ST-MAML paper. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "data.queries": 64,
    "train.steps": 40_000,
    "train.batch_size": 64,
    "train.validate_every": 5_000,
    "train.validation_tasks": 1_024,
    "train.checkpoint_every": 3_000,
    "train.learner.weight_decay": 0.02,
    "train.learner.kind": "muon",
    "train.learner.rate": 0.01,
    "learner.octaves": 5,
    "learner.hidden": (128, 128),
    "learner.point_hidden": (64, 128),
    "learner.set_hidden": (256, 256),
    "learner.latent_size": 48,
    "learner.context_size": 48,
    "learner.gate_features": True,
    # A step sees 64 of the image's 784 pixels, and at full weight the KL term would starve z.
    "learner.kl_weight": 0.3,
    "learner.inner.steps": 1,
    "learner.inner.rate": 0.1,
    "learner.head_rate": 0.1,
    "eval.adapt": False,
    "eval.tasks": 3_000,
    "eval.calibration_tasks": 200,
    "eval.samples": 32,
    "runtime.micro_batch": 8,
}
PAPER_BCE = {"np": 0.302, "cnp": 0.358, "st_maml": 0.268}
BY_LEARNER = {name: {"paper": (("id/bce", bce),)} for name, bce in PAPER_BCE.items()}


def get_config(learner: str = "st_maml") -> ConfigDict:
    return tuned_config("completion", learner, SETTINGS, BY_LEARNER)
