"""Drug activity under a shift in size, as in DrugOOD (Ji et al., 2022): a task is one atom count."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from ebml_jax.data.base import Splits
from ebml_jax.data.molecules import atom_counts
from ebml_jax.data.rows import RowTasks
from ebml_jax.data.tables.table import Table
from ebml_jax.errors import UserError, as_user_error

if TYPE_CHECKING:
    from ebml_jax.data.tables.sheet import Sheet

FAMILIAR_PARTS = {"train": "train", "iid_val": "validation", "iid_test": "test"}
PARTS = FAMILIAR_PARTS | {"ood_val": "ood_validation", "ood_test": "ood"}
"""DrugOOD's names of the splits, and ours."""
CUTS = (0.6, 0.8)
USUAL_TARGETS = ("reg_label", "pchembl_value", "y [pEC50/pKi]", "LogRegressionProperty")


def split_by_size(atoms: np.ndarray, seed: int) -> np.ndarray:
    """Each row's split. From the largest molecules down, whole sizes are cut 60/20/20 by rows into
    familiar, OOD validation and OOD test. The rows of each familiar size are then cut 60/20/20 too.
    """
    names, generator = np.array(list(PARTS.values())), np.random.default_rng(seed)
    splits, before = np.empty(len(atoms), names.dtype), 0
    for size in np.unique(atoms)[::-1]:
        rows = generator.permutation(np.flatnonzero(atoms == size))
        band = np.searchsorted(CUTS, before / len(atoms), "right")
        familiar_parts = np.searchsorted(CUTS, np.arange(len(rows)) / len(rows), "right")
        splits[rows] = names[2 + band if band else familiar_parts]
        before += len(rows)
    return splits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drug(Table):
    """Reads DrugOOD's JSON file with its own split, or makes the same split of activity tables.

    Only the molecule is an input. `smiles` and `target` are found by their usual names if they are empty.
    A held-out size needs twice `shots` rows, so that all test tasks have equally large support sets.
    The validation tasks also calibrate.
    """

    shots: int = 30
    min_shots: int = 10
    max_shots: int = 50
    min_rows: int = 20

    unread_keys = (
        *("data.task", "data.inputs", "data.ignore", "data.categorical", "data.ood_tasks"),
        *("data.validation_share", "data.calibration_share", "data.test_share", "data.folds"),
        *("data.target_kind", "data.relation", "data.time", "data.rich_inputs"),
        *("data.date_order", "data.far_labels"),
    )

    def load(self) -> Splits:
        from ebml_jax.data.tables.labelled_rows import rows_by_task

        if not self.path:
            wanted = "DrugOOD's JSON file, or tables of SMILES and activities"
            raise UserError(f"Pass --config.data.path: {wanted}.")
        path = Path(self.path).expanduser()
        has_split = path.suffix.lower() == ".json"
        sheet, smiles, target = self.read_json(path) if has_split else self.read_tables(path)
        table = Table(
            target=f'"{target}"',
            inputs=f'"{smiles}"',
            smiles=smiles,
            standardise_molecules=self.standardise_molecules,
        )
        rows = table.labelled_rows(sheet)
        atoms, usable = np.nan_to_num(atom_counts(rows.molecules)).astype(int), np.flatnonzero(rows.usable)
        if has_split:
            splits = sheet.text("split").to_numpy()[usable]
        else:
            splits = split_by_size(atoms[usable], self.split_seed)
        sets = {}
        for split in PARTS.values():
            fewest = self.min_rows if split == "train" else 2 * self.shots
            sets[split] = rows_by_task(atoms, usable[splits == split], fewest)
            if not sets[split]:
                cure = "add data, or lower data.shots and data.min_shots"
                raise UserError(f"No size has {fewest} molecules in the {split} split; {cure}.")
        ranges = ", ".join(f"{split} {part[0][0]} to {part[-1][0]}" for split, part in sets.items())
        rows.notes.append(f"Atoms: {ranges.replace('_', ' ')}.")
        names = tuple(f"{size} atoms" for size in range(atoms.max() + 1))
        splits = self.assemble(rows, sets | {"calibration": sets["validation"]}, names=names)
        # New ID tasks come from these very sizes, so draws of one size are not repeats of one task.
        calibration = cast(RowTasks, splits.calibration)
        calibration = calibration.replace(groups=np.full_like(calibration.groups, -1))
        families = ("large molecules", "small molecules")
        return dataclasses.replace(splits, calibration=calibration, families=families)

    def read_json(self, path: Path) -> tuple["Sheet", str, str]:
        import pandas as pd

        from ebml_jax.data.tables.frames import frame_sheet
        from ebml_jax.data.tables.reading import list_files

        message = f"{path} is not a DrugOOD file: it needs `split`, with lists under {', '.join(PARTS)}."
        with as_user_error(message, OSError, ValueError, KeyError, TypeError):
            stored = json.loads(list_files(path)[0].read_bytes())["split"]
            parts = [pd.DataFrame(stored[theirs]).assign(split=ours) for theirs, ours in PARTS.items()]
        sheet = frame_sheet(pd.concat(parts), str(path), reading=self.reading())
        return sheet, self.smiles or "smiles", self.target or "reg_label"

    def read_tables(self, path: Path) -> tuple["Sheet", str, str]:
        from ebml_jax.data.tables.reading import header_of, list_files, read_table

        first = list_files(path)[0]
        header = header_of(first, (*USUAL_TARGETS, self.target, self.smiles))
        names = (header or read_table(first, [], self.reading())).names
        known = {name.casefold() for name in names}
        smiles = self.smiles or next((name for name in names if "smiles" in name.casefold()), "smiles")
        target = self.target or next((name for name in USUAL_TARGETS if name.casefold() in known), "")
        if not target:
            flag = "--config.data.target=COLUMN"
            raise UserError(f"Name the column of {path} that holds the activity, with {flag}.")
        return read_table(path, [smiles, target], self.reading()), smiles, target
