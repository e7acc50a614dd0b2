"""Your own table. It needs `data.path` and `data.target`, and `data.task` unless each file is one task."""

from ml_collections import ConfigDict

from ebml_jax.config import WITH_A_PROCESS, tuned_config

SETTINGS = {
    # With a few hundred tasks or fewer, a learner would otherwise recall each one.
    "data.input_jitter": 0.05,
    "data.target_jitter": 0.15,
    "data.far_labels": "leave_out",
    "data.standardise_molecules": True,
    "train.learner.rate": 0.002,
    "train.steps": 4_000,
    "train.validate_every": 200,
    "train.checkpoint_every": 1_000,
    "train.validation_tasks": 512,
    "train.keep": "best",
    "train.criterion": "nll",
    "train.patience": 8,
    "train.learner.weight_decay": 0.1,
    "learner.point_hidden": (32, 32),
    "learner.set_hidden": (32,),
    "learner.inner.steps": 1,
    "learner.inner.rate": 0.02,
    "learner.head_rate": 0.1,
    **WITH_A_PROCESS,
    "auto.fallback": True,
    "eval.task_energy": True,
    "eval.samples": 8,
    "eval.fewer_shots": (2, 5),
}
BY_LEARNER = {
    "deep_mixed": {
        **dict.fromkeys(("data.validation_share", "data.calibration_share", "data.test_share"), -1.0),
        "data.target_kind": "auto",
        "data.rich_inputs": True,
        "data.molecules_by_rows": True,
        "data.min_shots": 0,
        # Its network has a jitter of its own, and its mixed model needs none.
        "data.input_jitter": 0.0,
        "data.target_jitter": 0.0,
        "train.steps": 0,
        "train.batch_size": 16,
        "train.warmup": 20,
        "eval.tasks": 500,
        "eval.fewer_shots": (0, 1, 2, 5),
    }
}


def get_config(learner: str = "ebml_deep_mixed") -> ConfigDict:
    return tuned_config("table", learner, SETTINGS, BY_LEARNER)
