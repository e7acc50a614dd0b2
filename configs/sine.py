"""Sinusoids with OOD tasks: Tables 1 and 4 of the EBML paper."""

from ml_collections import ConfigDict

from ebml_jax.config import paper_detection, tuned_config

SETTINGS = {
    "train.steps": 24_000,
    "train.learner.kind": "muon",
    "train.learner.rate": 0.01,
    # A training sinusoid has two degrees of freedom. A longer φ only leaves room for OOD tasks to hide in.
    "learner.latent_size": 2,
    "learner.inner.rate": 0.05,
    "learner.inner.steps": 1,
    "learner.head_rate": 10.0,
    "energy.data.joint": False,
}
BY_LEARNER: dict[str, dict[str, object]] = {
    "ebml_cnp": {
        "paper": (
            ("id/mse", 0.009),
            *paper_detection("energy_sum", 97.74, 98.31, 14.2),
            *paper_detection("data_energy", 96.46, 97.41, 29.4),
        )
    },
    "cnp": {
        "paper": (
            ("id/mse", 0.009),
            *paper_detection("snll", 95.63, 96.46, 34.22),
            *paper_detection("std", 22.72, 35.34, 99.6),
        )
    },
    "maml": {"learner.octaves": 2, "paper": (("id/mse", 0.119),)},
    "abml": {"learner.octaves": 2, "paper": (("id/mse", 0.127),)},
    "metafun": {"learner.octaves": 2, "paper": (("id/mse", 0.009),)},
    "f_pacoh_gp": {"learner.octaves": 2, "paper": (("id/mse", 0.068),)},
}


def get_config(learner: str = "ebml_cnp") -> ConfigDict:
    return tuned_config("sinusoids", learner, SETTINGS, BY_LEARNER)
