"""A column of SMILES strings."""

import numpy as np

from ebml_jax.data import molecules
from ebml_jax.data.tables.sheet import Sheet, matches
from ebml_jax.data.tables.values import distinct


def read_molecules(sheet: Sheet, name: str, standardised: bool, counting: bool) -> np.ndarray:
    """A row of NaN where RDKit cannot parse the string."""
    cells = sheet.text(name)
    written, which = distinct(cells)
    smiles = molecules.parents(written.tolist()) if standardised else written.tolist()
    values = molecules.describe(smiles, counting)[which]
    parsed = ~np.isnan(values[:, 0])
    # A bar after the space begins the extensions of CXSMILES.
    sheet.warn(parsed & matches(cells, r"^\S+\s+[^|\s]"), f"{name} has a space, and is read only up to there")
    changed = (np.array(smiles, object) != written)[which]
    if changed.any():
        first = which[changed.argmax()]
        example = f"{written[first][:60]} becomes {smiles[first][:60]}"
        sheet.warn(changed, f"{name} is standardised, without counter-ions, solvents or charges: {example}")
    return values
