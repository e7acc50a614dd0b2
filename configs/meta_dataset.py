"""Meta-Dataset, 5-way 1-shot: Tables 2 and 5 of the EBML paper, for accelerators. It needs `data.path`."""

from ml_collections import ConfigDict

from ebml_jax.config import base_learner, paper_detection, read_config, update

SETTINGS = {
    "data.domains": "aircraft,dtd,cu_birds,vgg_flower,fungi,quickdraw,omniglot",
    "data.ood_domains": "traffic_sign,mscoco,cifar10,cifar100,mnist",
    "data.backbone": "pretrained",
    "data.size": 84,
    "data.augment": False,
    "data.shots": 1,
    "data.memory_gb": 4.0,
    "train.steps": 5_000,
    "train.validate_every": 2_500,
    "train.batch_size": 16,
    "eval.tasks": 4_200,
    "eval.calibration_tasks": 1_000,
    "eval.adapt": True,
    "runtime.micro_batch": 8,
}
BY_LEARNER: dict[str, dict[str, object]] = {
    "tsa": {"data.pixels": "held_out"},
    "simple_cnaps": {
        "data.pixels": "all",
        "train.steps": 20_000,
        "train.learner.kind": "adam",
        "train.learner.rate": 5e-4,
    },
}
PAPER = {
    "ebml_tsa": (
        *(
            ("id/accuracy", 0.764),
            ("id/accuracy_adapted", 0.7684),
            ("ood/accuracy", 0.5916),
            ("ood/accuracy_adapted", 0.6015),
        ),
        *paper_detection("energy_sum", 99.1, 98.48, 3.64),
        *paper_detection("max_softmax", 89.25, 87.14, 46.02),
        *paper_detection("max_logit", 50.14, 44.64, 95.28),
        *paper_detection("odin", 92.02, 90.18, 37.36),
        *paper_detection("mahalanobis", 94.54, 93.95, 23.83),
    ),
    "ebml_simple_cnaps": (
        *paper_detection("energy_sum", 97.01, 94.92, 6.74),
        *paper_detection("max_softmax", 85.5, 85.54, 65.43),
        *paper_detection("max_logit", 50.0, 70.83, 95.0),
        *paper_detection("odin", 90.49, 89.42, 43.57),
        *paper_detection("mahalanobis", 71.18, 69.76, 90.52),
        *paper_detection("domain_classifier", 83.1, 73.18, 53.17),
    ),
}


def get_config(learner: str = "ebml_tsa") -> ConfigDict:
    own = BY_LEARNER.get(base_learner(learner), {})
    return update(read_config(f"images:{learner}"), SETTINGS | own | {"paper": PAPER.get(learner, ())})
