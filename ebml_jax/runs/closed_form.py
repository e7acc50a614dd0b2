"""The closed-form model of a table: its config, its files and its engine. Only fitting imports JAX."""

import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from ebml_jax.columns.schema import Schema
from ebml_jax.config_keys import CLOSED_FORM, flatten, require_key, update
from ebml_jax.errors import as_user_error
from ebml_jax.inference.far_off import NARROWEST_LIMIT, Limits
from ebml_jax.runs.folder import Folder
from ebml_jax.serving.run_files import CALIBRATION, PROCESS
from ebml_jax.tables.adapting import Auto
from ebml_jax.tables.alarm.judging import Judge
from ebml_jax.tables.alarm.statistics import Statistics
from ebml_jax.tables.answer import TableAnswer
from ebml_jax.tables.answerer import TableAnswerer
from ebml_jax.tables.calibration import TableCalibration
from ebml_jax.tables.engine import Engine, Engines
from ebml_jax.tables.model import Model, TableOrigin
from ebml_jax.tables.process.model import Process
from ebml_jax.tables.settings import closed_form_config, section_of

ABOUT = "The model is a hierarchical Gaussian process, fitted by its marginal likelihood."
UNFINISHED = "if its fit did not finish, run the same command again, and otherwise copy it again"

_log = logging.getLogger(__name__)


def own_keys(settings: Mapping[str, Any], passed: Collection[str]) -> dict[str, Any]:
    """Without the keys that only a trained learner reads. A warning names those that were `passed`."""
    own = flatten(closed_form_config())
    if unread := [key for key in passed if key not in own and not key.startswith("runtime.")]:
        from ebml_jax.config import read_config

        for key in unread:
            require_key(key, flatten(read_config("table")))
        message = (
            "Warning: the default model trains no network, so it does not read %s. A named learner would."
        )
        _log.warning(message, ", ".join(unread))
    return {key: value for key, value in settings.items() if key in own}


def narrowed(config: ConfigDict, passed: Collection[str]) -> ConfigDict:
    return update(closed_form_config(), own_keys(flatten(config), passed) | {"learner.name": CLOSED_FORM})


def stored_config(folder: Folder) -> ConfigDict:
    return update(closed_form_config(), folder.stored_settings())


def engine(
    config: ConfigDict, process: Process, calibration: TableCalibration, schema: Schema, seed: int
) -> Engine:
    """Nothing in it is random, so the seed goes unused."""
    judge = Judge(Statistics(schema), process.under(schema), calibration)
    answer = TableAnswer(judge, section_of(config, "auto", Auto))
    return Engine(TableAnswerer(answer), answer, has_density=schema.labels.plain)


def stored_schema(folder: Folder) -> Schema:
    with as_user_error(f"{folder.path / 'config.json'} is damaged; restore it.", KeyError, TypeError):
        return Schema.from_json(folder.read_stored()["schema"])


def stored_process(folder: Folder) -> Process:
    with folder.arrays(PROCESS, UNFINISHED) as arrays:
        return Process.from_arrays(stored_schema(folder), arrays)


def open_model(folder: Folder, origin: TableOrigin) -> Model:
    config, process = stored_config(folder), stored_process(folder)
    with folder.arrays(CALIBRATION, UNFINISHED) as arrays:
        calibration = TableCalibration.from_arrays(arrays, Limits(NARROWEST_LIMIT, NARROWEST_LIMIT))
    engines = functools.partial(engine, config, process, calibration)
    return Model(Engines(engines, stored_schema(folder)), config.data.task, origin)
