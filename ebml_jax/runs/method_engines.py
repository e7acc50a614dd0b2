"""A trained method as the engine of a `Model`."""

import dataclasses
from collections.abc import Callable

from ebml_jax.columns.schema import Schema
from ebml_jax.energy.ebml import EBML, has_energy_density
from ebml_jax.errors import UserError
from ebml_jax.inference.answer import Calibrated, Inference
from ebml_jax.serving.batching import MethodAnswerer
from ebml_jax.tables.adapting import Auto
from ebml_jax.tables.alarm.judging import Judge
from ebml_jax.tables.alarm.statistics import Statistics
from ebml_jax.tables.answer import TableAnswer
from ebml_jax.tables.answerer import TableAnswerer
from ebml_jax.tables.calibration import TableCalibration
from ebml_jax.tables.engine import Engine
from ebml_jax.tables.trained import Programs, TrainedPredictor


def table_engine(
    predictor: TrainedPredictor, calibration: TableCalibration, schema: Schema, auto: Auto
) -> Engine:
    """By the answer for tables."""
    method = predictor.programs.method
    judge = Judge(Statistics(schema), predictor, calibration, predictor.ranks)
    answer = TableAnswer(judge, auto, isinstance(method, EBML))
    return Engine(
        TableAnswerer(answer, predictor),
        answer,
        has_energy_density(method),
        method.learner.traits.most_support,
        method.learner.likelihood.require_targets,
    )


def method_engine(inference: Inference, model: Calibrated) -> Callable[[Schema, int], Engine]:
    """By the method's own answer, which its evaluation has measured."""
    answerer = MethodAnswerer(inference, model)
    predictor = TrainedPredictor(Programs(inference.method, inference.schema.bits), (model.params,))

    def engine(schema: Schema, seed: int) -> Engine:
        if schema.bounded != inference.schema.bounded:
            raise UserError("This model's learner cannot use bounds such as >5 among the labels.")
        seeded, calibration = dataclasses.replace(predictor, seed=seed), TableCalibration(model.calibration)
        return table_engine(seeded, calibration, schema, Auto())._replace(answerer=answerer.seeded(seed))

    return engine
