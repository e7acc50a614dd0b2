"""A column of SMILES strings."""

import numpy as np

from ebml_jax.columns import molecules
from ebml_jax.tables.reading.sheet import Sheet, matches
from ebml_jax.tables.reading.values import distinct

MOLECULES_AT_ONCE = 10_000
"""Fewer would not repay starting a process."""


def read_molecules(sheet: Sheet, name: str, standardised: bool, counting: bool) -> np.ndarray:
    """A row of NaN where RDKit cannot parse the string."""
    cells = sheet.text(name)
    written, which = distinct(cells)
    smiles, described = _on_all_cores(written, standardised, counting)
    values = described[which]
    parsed = ~np.isnan(values[:, 0])
    # A bar after the space begins the extensions of CXSMILES.
    sheet.warn(parsed & matches(cells, r"^\S+\s+[^|\s]"), f"{name} has a space, and is read only up to there")
    changed = (smiles != written)[which]
    if changed.any():
        first = which[changed.argmax()]
        example = f"{written[first][:60]} becomes {smiles[first][:60]}"
        sheet.warn(changed, f"{name} is standardised, without counter-ions, solvents or charges: {example}")
    return values


def _described(written: np.ndarray, standardised: bool, counting: bool) -> tuple[np.ndarray, np.ndarray]:
    smiles = molecules.parents(written.tolist()) if standardised else written.tolist()
    return np.array(smiles, object), molecules.describe(smiles, counting)


def _on_all_cores(written: np.ndarray, standardised: bool, counting: bool) -> tuple[np.ndarray, np.ndarray]:
    parts = np.array_split(written, len(written) // MOLECULES_AT_ONCE + 1)
    if len(parts) == 1:
        return _described(written, standardised, counting)
    import joblib

    # Processes, since RDKit holds the interpreter's lock.
    pool = joblib.Parallel(min(len(parts), joblib.cpu_count()), idle_worker_timeout=5)
    results = pool(joblib.delayed(_described)(part, standardised, counting) for part in parts)
    smiles, values = map(np.concatenate, zip(*results, strict=True))
    return smiles, values
