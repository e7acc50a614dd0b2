"""The parent of a salt, a solvate or an ion, by RDKit's standardisation."""

import re
from collections.abc import Sequence

from ebml_jax.columns.molecules.descriptors import LONGEST_SMILES
from ebml_jax.errors import require_extra

FRAGMENTS_OR_CHARGES = re.compile(r"\.|[+-]\d*(:\d+)?\]")


def parents(strings: Sequence[str]) -> list[str]:
    """A string stays as it was written if it is its own parent, or cannot be parsed."""
    require_extra("rdkit", "molecules", "Reading SMILES")
    from rdkit import Chem, rdBase
    from rdkit.Chem.MolStandardize import rdMolStandardize
    from rdkit.Chem.SaltRemover import SaltRemover

    # Known counter-ions go first, since one may be larger than the molecule itself.
    remover = SaltRemover()

    def parent(smiles: str) -> str:
        if len(smiles) > LONGEST_SMILES or not FRAGMENTS_OR_CHARGES.search(smiles):
            return smiles
        if (molecule := Chem.MolFromSmiles(smiles)) is None:
            return smiles
        try:
            stripped = remover.StripMol(molecule, dontRemoveEverything=True)
            standard = Chem.MolToSmiles(rdMolStandardize.ChargeParent(stripped))
        except Chem.MolSanitizeException:
            return smiles
        return smiles if standard == Chem.MolToSmiles(molecule) else standard

    with rdBase.BlockLogs():
        return list(map(parent, strings))
