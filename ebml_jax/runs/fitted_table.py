"""A table's predictor from its calibration to its report, whichever way it was fitted."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from ebml_jax.columns.schema import Schema
from ebml_jax.config_keys import flatten
from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.files import as_npz
from ebml_jax.runs.folder import Folder, as_json
from ebml_jax.serving.run_files import CALIBRATION, IMPORTANCE, ROWS, SUMMARY
from ebml_jax.tables.answerer import TableAnswerer
from ebml_jax.tables.calibrating import Calibrated, calibrate
from ebml_jax.tables.calibration import TableCalibration
from ebml_jax.tables.cross_fitting import CrossFit
from ebml_jax.tables.engine import Engine, Engines
from ebml_jax.tables.evaluating import TableEvaluator
from ebml_jax.tables.memory import Memory
from ebml_jax.tables.reading.recipe import TableRecipe
from ebml_jax.tables.rows import SplitTable
from ebml_jax.tables.settings import section_of

if TYPE_CHECKING:
    from ebml_jax.report.measurements import Measurements

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FittedTable:
    """Each later stage is computed when it is first asked for."""

    config: ConfigDict
    table: SplitTable
    fit: CrossFit
    engine: Callable[[TableCalibration, Schema, int], Engine]
    """From a calibration, a schema and a seed."""
    about: Sequence[str]
    """Sentences on what was fitted."""
    step: int = 0
    history: Sequence[dict[str, float]] = ()

    @functools.cached_property
    def calibrated(self) -> Calibrated:
        return calibrate(self.table, self.fit, section_of(self.config, "eval", Evaluation), self.step)

    @functools.cached_property
    def evaluator(self) -> TableEvaluator:
        recipe, settings = (
            section_of(self.config, "data", TableRecipe),
            section_of(self.config, "eval", Evaluation),
        )
        answer = self.engine(self.calibrated.calibration, self.table.schema, 0).answer
        return TableEvaluator(self.table, recipe, settings, TableAnswerer(answer), self.fit)

    def model_files(self) -> dict[str, bytes]:
        """Those that a model needs besides its parameters and config.json."""
        importances = [each._asdict() for each in self.evaluator.importances]
        return {CALIBRATION: self.calibrated.calibration.to_bytes(), IMPORTANCE: as_json(importances)}

    @functools.cached_property
    def engines(self) -> Engines:
        return Engines(functools.partial(self.engine, self.calibrated.calibration), self.table.schema)

    @functools.cached_property
    def measured(self) -> "Measurements":
        from ebml_jax.report.measurements import Measurements, summarise
        from ebml_jax.tables.yardsticks import Yardsticks

        evaluator, calibrated = self.evaluator, self.calibrated
        yardsticks = Yardsticks.of(self.table, evaluator.recipe)
        figures = evaluator.evaluate(yardsticks)
        return Measurements(
            settings=flatten(self.config),
            schema=self.table.schema,
            figures=figures,
            metrics=summarise(figures),
            error_name=evaluator.errors.name,
            main_score="alarm",
            calibration=calibrated.calibration.of_scores,
            curve=calibrated.curve,
            references=tuple(yardsticks.predictors),
            group_names=self.table.names,
            importances=evaluator.importances,
            history=self.history,
        )

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        from ebml_jax.tables.summary.measuring import summarised

        factors = self.calibrated.calibration.errors_at(0).factors
        return summarised(self.table, self.fit.predictor, factors, self.measured, self.about)

    @functools.cached_property
    def report(self) -> tuple[dict[str, float], str, dict[str, bytes]]:
        """The metrics, their summary for the terminal, and the report's files."""
        from ebml_jax.tables.report import TableReport  # Matplotlib takes a second to import.
        from ebml_jax.tables.summary.showing import Summary

        faults = self.calibrated.faults(self.evaluator.recipe.shots)
        measured = dataclasses.replace(self.measured, metrics=self.measured.metrics | faults)
        summary = Summary(self.summary, Memory(self.engines, self.table.held))
        report = TableReport(measured, self.evaluator, summary, self.about)
        files = {
            SUMMARY: as_json(self.summary),
            "metrics.json": as_json(measured.json_metrics()),
            "tasks.csv": measured.tasks_csv().encode(),
            "report.html": report.html().encode(),
        }
        return measured.metrics, report.text(), files

    def write(self, folder: Folder) -> dict[str, float]:
        """The calibration comes first, so that the model can be used even if the report is cut short."""
        _log.info("Calibrating, then evaluating on %s tasks.", self.config.eval.split)
        # The rows that are there may have gained some by `update`. Other folders get results alone.
        if self.table.held and folder.holds_run and not (folder.path / ROWS).exists():
            folder.write(ROWS, as_npz(self.table.held.to_arrays()))
        for name, content in self.model_files().items():
            folder.write(name, content)
        metrics, summary, files = self.report
        for name, content in files.items():
            folder.write(name, content)
        _log.info("\n%s\n\nReport: %s", summary, folder.path / "report.html")
        return metrics
