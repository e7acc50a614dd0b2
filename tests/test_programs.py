"""Programs on disk spare the tracing, and never change an answer."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebml_jax
from ebml_jax.config import read_config
from ebml_jax.data import DATA
from ebml_jax.learners import LEARNERS
from ebml_jax.runs import loading
from ebml_jax.serving import programs
from ebml_jax.serving.programs import Programs
from tests.test_released_formats import FIXTURES

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def folder(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "programs"
    jax.config.update("jax_compilation_cache_dir", before)


def times(factor, identity="same", x=X):
    """A function that breaks its promise, so that the result tells whether it was traced or read."""
    return float(Programs(identity).jit(lambda x: {"y": factor * x}, "times")(x)["y"][1])


def test_a_program_is_read_unless_something_behind_it_has_changed(folder, monkeypatch):
    assert (times(2), times(3)) == (2, 2)
    assert (times(4, "other"), times(5, x=X[:2]), times(6, x=X.astype(np.int32))) == (4, 5, 6)
    with jax.default_matmul_precision("bfloat16"):
        assert times(7) == 7
    monkeypatch.setattr(programs, "_platform", lambda: "another machine")
    assert times(8) == 8
    monkeypatch.setattr(programs, "_source_digest", lambda: "another version")
    assert (times(9), times(10)) == (9, 9)


@pytest.mark.parametrize("damage", ["empty", "cut", "one bit", "another's", "a folder"])
def test_a_damaged_file_counts_as_none(folder, damage):
    times(2, "other")
    others = set(folder.iterdir())
    times(2)
    (file,), other = set(folder.iterdir()) - others, min(others)
    whole = file.read_bytes()
    flipped = whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]
    file.unlink()
    if damage == "a folder":
        file.mkdir()
    else:
        kinds = {"empty": b"", "cut": whole[:-9], "one bit": flipped, "another's": other.read_bytes()}
        file.write_bytes(kinds[damage])
    assert times(3) == 3


def test_equal_programs_are_compiled_once_and_work_though_jax_has_them_too(folder, monkeypatch):
    def ordered(x):
        return jnp.sort(-x)[jnp.argsort(x)]

    jax.jit(functools.wraps(ordered)(lambda x: ordered(x)))(X)
    assert Programs("first").jit(ordered, "sort")(X).tolist() == [-2, -1, 0]
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    for function in ordered, None:
        assert Programs("second").jit(function, "sort")(X).tolist() == [-2, -1, 0]


def test_nothing_is_kept_without_an_identity_of_lapack_or_after_the_source_has_changed(folder, monkeypatch):
    assert (times(2, None), times(3, None)) == (2, 3)
    assert Programs("same").jit(jnp.linalg.cholesky, "root")(np.float32([[4]])) == 2
    monkeypatch.setattr(ebml_jax, "_IMPORTED_AT", 0.0)
    monkeypatch.setattr(programs, "_source_digest", programs._source_digest.__wrapped__)
    assert times(4) == 4 and not folder.exists()


def test_the_folder_stays_bounded(folder, monkeypatch):
    monkeypatch.setattr(programs, "KEPT", 2)
    for identity in "abc":
        times(2, identity)
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("section", ["learner", "data"])
def test_a_users_own_code_has_no_identity(monkeypatch, section):
    config = read_config("sine:cnp")
    assert loading._identity(config, {})
    known, name = LEARNERS if section == "learner" else DATA, config[section].name
    own = type("Own", (known[name],), {"__module__": "__main__"})
    monkeypatch.setitem(known, name, own)
    getattr(ebml_jax, f"register_{section}")(name, own)
    assert loading._identity(config, {}) is None


def test_a_loaded_model_reuses_programs_for_other_sizes_but_not_for_other_settings(tmp_path, monkeypatch):
    workdir = shutil.copytree(FIXTURES / "format_1_inner_loop", tmp_path / "run")
    x, y, queries = map(np.array, json.loads((workdir / "expected.json").read_text())["arguments"])
    first = ebml_jax.load(workdir).predict(x, y, queries, adapt="never")

    def traced(*_):
        raise LookupError

    monkeypatch.setattr("ebml_jax.inference.answer.Inference.answer", traced)
    again = ebml_jax.load(workdir)
    np.testing.assert_array_equal(again.predict(x, y, queries, adapt="never").mean, first.mean)
    assert np.isfinite(again.predict(x[:2], y[:2], queries[:1], adapt="never", level=0.5).upper).all()
    stored = json.loads((workdir / "config.json").read_text())
    stored["config"]["adapt"]["steps"] += 1
    (workdir / "config.json").write_text(json.dumps(stored))
    with pytest.raises(LookupError):
        ebml_jax.load(workdir).predict(x, y, queries, adapt="never")
