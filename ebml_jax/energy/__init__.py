"""EBML (Chen et al., 2023): two energies around any learner, which they see only through φ."""

from ebml_jax.energy.adaptation import Adaptation
from ebml_jax.energy.data_energy import FreeDataEnergy, ResidualDataEnergy
from ebml_jax.energy.ebml import EBML
from ebml_jax.energy.method import Method
from ebml_jax.energy.params import Params
from ebml_jax.energy.set_prior import SetPrior
from ebml_jax.energy.sgld import SGLD
from ebml_jax.energy.vector_priors import FreePrior, ResidualPrior

__all__ = [
    "EBML",
    "SGLD",
    "Adaptation",
    "FreeDataEnergy",
    "FreePrior",
    "Method",
    "Params",
    "ResidualDataEnergy",
    "ResidualPrior",
    "SetPrior",
]
