"""An image from 40 of its pixels: Table 5 and Figure 5 of the ST-MAML paper. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import tuned_config

SETTINGS = {
    "data.queries": 64,
    "likelihood.kind": "bernoulli",
    "train.steps": 3_000,
    "train.learner.kind": "muon",
    "train.learner.rate": 0.01,
    "learner.octaves": 4,
    "learner.hidden": (64, 64),
    "learner.point_hidden": (64, 128),
    "learner.set_hidden": (128, 128),
    "learner.latent_size": 48,
    "learner.context_size": 48,
    "learner.inner.steps": 1,
    "learner.head_rate": 0.3,
    "eval.adapt": False,
}
PAPER_BCE = {"np": 0.302, "cnp": 0.358, "st_maml": 0.268}
BY_LEARNER = {name: {"paper": (("id/bce", bce),)} for name, bce in PAPER_BCE.items()}


def get_config(learner: str = "st_maml") -> ConfigDict:
    return tuned_config("completion", learner, SETTINGS, BY_LEARNER)
