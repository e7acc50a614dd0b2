"""A work directory of each format version opens, and predicts what it did when it was written.

Never rewrite one of these directories: add another when the format version rises.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import ebml_jax
from ebml_jax.runs.workdir import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "workdirs"
ADDED = ["prediction", "lower", "upper", "ood_score", "ood_p_value", "is_ood", "adapted"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_opens_and_predicts_the_same(version, tmp_path):
    workdir = shutil.copytree(FIXTURES / f"format_{version}", tmp_path / "run")
    expected = pd.read_csv(workdir / "expected.csv", dtype={"farm": str})
    result = ebml_jax.load(workdir).predict_table(expected.drop(columns=ADDED), adapt="never")
    pd.testing.assert_frame_equal(result, expected, rtol=2e-3, atol=2e-3)
