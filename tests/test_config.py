"""Configs, and what they say about their keys."""

import re
import sys

import pytest

from ebml_jax import main
from ebml_jax.cli import keys
from ebml_jax.config import bundled_configs, flatten, read_config
from ebml_jax.errors import UserError, require_extra
from ebml_jax.learners import LEARNERS
from ebml_jax.migrations.former_settings import UNLISTED_KEYS, from_stored
from tests.small import ROOT


@pytest.mark.parametrize("name", bundled_configs())
def test_every_config_takes_every_learner_and_explains_every_key(name):
    for learner in (prefix + base for base in LEARNERS for prefix in ("", "ebml_")):
        config = read_config(f"{ROOT}/configs/{name}.py:{learner}")
        assert config.learner.name == learner and ("energy" in config) == learner.startswith("ebml_")
        meanings = keys.meanings(config)
        assert {key for key, text in meanings.items() if text} == flatten(config).keys() - UNLISTED_KEYS


def test_the_page_of_keys_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == keys.page()


def test_show_gives_values_and_meanings(capsys):
    main.main(["show", "--config=curves:maml", "--config.learner.inner.steps=7"])
    assert "learner.inner.steps = 7\n    Steps during meta-training.\n" in capsys.readouterr().out


def test_show_lists_the_main_keys_unless_all_are_asked_for(capsys):
    def shown(*flags):
        main.main(["show", "--config=table", *flags])
        return set(re.findall(r"^(\S+) = ", capsys.readouterr().out, re.MULTILINE))

    assert {"data.target", "train.steps"} < shown() <= set(keys.MAIN_KEYS)
    assert shown("--all") == flatten(read_config("table")).keys() - UNLISTED_KEYS
    assert set(keys.MAIN_KEYS) <= {key for name in bundled_configs() for key in flatten(read_config(name))}


def test_a_stored_key_without_effect_is_passed_over():
    config = read_config("sine:cnp")
    stored = config.to_dict()
    stored["train"]["data_energy"] = {"rate": 0.1}
    assert from_stored(stored) == config


def test_a_config_file_may_define_a_dataclass_with_postponed_annotations(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from __future__ import annotations\n"
        "import dataclasses\n"
        "from ebml_jax.config import new_config\n"
        "@dataclasses.dataclass\n"
        "class Choice:\n"
        "    learner: str = 'np'\n"
        "def get_config():\n"
        "    return new_config('curves', Choice().learner)\n"
    )
    assert read_config(str(tmp_path / "mine.py")).learner.name == "np"


def test_a_missing_extra_names_the_command_for_this_interpreter():
    with pytest.raises(UserError) as raised:
        require_extra("no_such_module", "molecules", "A SMILES column")
    assert f"{sys.executable} -m pip install 'ebml-jax[molecules]'" in str(raised.value)
