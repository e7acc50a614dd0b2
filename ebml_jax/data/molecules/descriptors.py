"""SMILES strings as numbers, through RDKit: a few descriptors and a Morgan fingerprint."""

import numpy as np
import pyarrow.compute as pc

from ebml_jax.data.tables.sheet import Sheet
from ebml_jax.errors import require_extra

BITS = 1024
RADIUS = 2
DESCRIPTORS = (
    "CalcNumHeavyAtoms",
    "CalcNumHeteroatoms",
    "CalcNumRings",
    "CalcNumAromaticRings",
    "CalcNumRotatableBonds",
    "CalcNumLipinskiHBD",
    "CalcTPSA",
    "CalcFractionCSP3",
)
"""Functions of `rdMolDescriptors`. Each is stored as log(1 + value), and Crippen's logP follows them."""
WIDTH = len(DESCRIPTORS) + 1
LONGEST_SMILES = 5_000


def describe_column(sheet: Sheet, column: str) -> np.ndarray:
    """For each row, the descriptors and then the fingerprint's bytes; all NaN if RDKit cannot parse it."""
    require_extra("rdkit", "molecules", "Reading SMILES")
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdFingerprintGenerator, rdMolDescriptors

    distinct = pc.dictionary_encode(sheet.text(column).combine_chunks())
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=RADIUS, fpSize=BITS)
    functions = [getattr(rdMolDescriptors, name) for name in DESCRIPTORS]
    values = np.full((len(distinct.dictionary), WIDTH + BITS // 8), np.nan, np.float32)
    with rdBase.BlockLogs():
        for row, smiles in zip(values, distinct.dictionary.to_pylist(), strict=True):
            molecule = Chem.MolFromSmiles(smiles) if 0 < len(smiles) <= LONGEST_SMILES else None
            if molecule is not None:
                row[: WIDTH - 1] = np.log1p([function(molecule) for function in functions])
                row[WIDTH - 1] = rdMolDescriptors.CalcCrippenDescriptors(molecule)[0]
                row[WIDTH:] = np.packbits(morgan.GetFingerprintAsNumPy(molecule))
    return values[distinct.indices.to_numpy()]


def atom_counts(values: np.ndarray) -> np.ndarray:
    """Of molecules as `describe_column` gives them."""
    return np.expm1(values[:, 0]).round()
