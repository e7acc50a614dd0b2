"""Meta-learners, one per file, behind the protocol in `base`."""

from ebml_jax.learners.base import Learner, Offsets, TaskState
from ebml_jax.learners.bmaml import BMAML
from ebml_jax.learners.cnp import CNP
from ebml_jax.learners.hsml import HSML
from ebml_jax.learners.maml import MAML
from ebml_jax.learners.meta_sgd import MetaSGD
from ebml_jax.learners.mmaml import MMAML
from ebml_jax.learners.neural_process import NP
from ebml_jax.learners.st_maml import STMAML

__all__ = ["LEARNERS", "Learner", "Offsets", "TaskState", "register_learner"]

LEARNERS: dict[str, type[Learner]] = {
    "cnp": CNP,
    "np": NP,
    "maml": MAML,
    "meta_sgd": MetaSGD,
    "mmaml": MMAML,
    "hsml": HSML,
    "bmaml": BMAML,
    "st_maml": STMAML,
}


def register_learner(name: str, learner: type[Learner]) -> None:
    """Lets configs name a learner of your own, as `name` or, with the energies, as `ebml_<name>`."""
    LEARNERS[name] = learner
