"""The report of a table's model."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ebml_jax.report import page
from ebml_jax.report.canvas import drawn
from ebml_jax.report.measurements import Measurements
from ebml_jax.report.plots import inputs, overview, trust
from ebml_jax.report.tables import Table, tables
from ebml_jax.report.verdict import verdict
from ebml_jax.tables.alarm.evidence import PARTS
from ebml_jax.tables.evaluating import TableEvaluator
from ebml_jax.tables.naming import name_of
from ebml_jax.tables.plots import example_fits
from ebml_jax.tables.summary.plots import fitted_curves
from ebml_jax.tables.summary.showing import CAPTIONS, Summary
from ebml_jax.tables.summary.tasks import held_tasks

SHOWN_TASKS = 5
JUDGED_ROWS = 10_000
FAULTS = {
    "none": "Nothing: these are false alarms",
    "rescaled": "Multiplied or divided by 1.5 to 50",
    "shifted": "Moved by 1.5 to 8 spreads",
    "converted": "In a unit with another size and another zero",
    "noisy": "With noise of 0.7 to 3 spreads",
    "tied": "Made to depend on another column",
    "outlier": "One value with a slipped decimal point, or 3 to 15 spreads off",
    "swapped": "Exchanged with another column",
    "shuffled": "In another order than the other columns",
    "stuck": "The same in every row",
    "missing": "Empty",
    "recoded": "Each category as another",
}
FAULT_COLUMNS = {
    "target": "in a target",
    "input": "in an input",
    "alarm": "in either",
    **dict(zip(PARTS, ("task energy", "tails", "patterns", "Energy Sum"), strict=True)),
}
MAKERS = (
    trust.error_by_labels,
    inputs.input_importance,
    overview.training_curves,
    trust.calibration_curves,
    overview.score_histograms,
    overview.roc_curves,
)


@dataclasses.dataclass(frozen=True)
class TableReport:
    measured: Measurements
    evaluator: TableEvaluator
    summary: Summary
    about: Sequence[str]
    """Sentences on what was fitted."""

    def text(self) -> str:
        return page.text_summary(verdict(self.measured), self.facts(), tables(self.measured))

    def html(self) -> str:
        table, measured = self.evaluator.table, self.measured
        title = f"A model of {', '.join(target.name for target in table.schema.targets)}"
        fitted = self.fitted("effects", "Effects"), self.fitted("variances", "Variances")
        shown = [
            each for each in (*fitted, *tables(measured), self.unusual_tasks(), self.faults()) if each.rows
        ]
        plots = [*drawn(MAKERS, measured), *drawn([example_fits], self.evaluator)]
        facts = [*self.facts(), *table.notes, *table.warnings]
        return page.page(
            title, measured, verdict(measured), facts, shown, plots, drawn([fitted_curves], self.summary)
        )

    def facts(self) -> list[str]:
        tested, split = self.measured.figures["id"].groups, self.evaluator.settings.split
        facts = [
            *self.about,
            f"The figures are of {len(tested):,} support sets from {len(set(tested)):,} {split} tasks.",
        ]
        if self.evaluator.table.folds is not None:
            facts.append(
                "Each task is predicted by the member that was fitted without it. "
                "The same tasks calibrate, so false alarms and coverage are near their targets by design."
            )
        return [*facts, *page.caveats(self.measured)]

    def fitted(self, name: str, title: str) -> Table:
        header, *rows = self.summary.cells(getattr(self.summary, name))
        return Table(title, header, rows, [""] * len(rows), CAPTIONS[name])

    def unusual_tasks(self) -> Table:
        """The flagged tasks with the lowest p-values. Of a large table, only the likeliest are judged."""
        memory, table = self.summary.memory, self.evaluator.table
        if (held := memory.held) is None:
            return Table("", [], [], [])
        scores = np.full(len(table.paths), -np.inf)
        np.maximum.at(scores, self.evaluator.tasks["id"].group, self.measured.figures["id"].scores["alarm"])
        paths = (table.paths[group] for group in np.argsort(-scores, stable=True))
        numbers = np.array([held.numbers[path] for path in paths if path in held.numbers])
        count = max(np.searchsorted(held.lengths[numbers].cumsum(), JUDGED_ROWS), SHOWN_TASKS)
        found = zip(
            numbers, held_tasks(memory, numbers[:count].tolist()).iloc[:, -3:].to_numpy(), strict=False
        )
        flagged = [
            (p_value, name_of(held.paths[number]), why) for number, (p_value, is_ood, why) in found if is_ood
        ]
        shown = sorted(flagged, key=lambda each: each[0])[:SHOWN_TASKS]
        rows, reasons = [[name, f"{p_value:.3f}"] for p_value, name, _ in shown], [why for *_, why in shown]
        caption = "Each is judged on all its rows. One familiar task in twenty is flagged by chance."
        return Table("The most unusual tasks", ["task", "p-value"], rows, reasons, caption)

    def faults(self) -> Table:
        metrics = self.measured.metrics
        kinds = [kind for kind in FAULTS if f"faults/{kind}/alarm" in metrics]
        shares = ([metrics.get(f"faults/{kind}/{name}") for name in FAULT_COLUMNS] for kind in kinds)
        rows = [
            [kind, *("" if each is None else f"{each:.0%}" for each in row)]
            for kind, row in zip(kinds, shares, strict=True)
        ]
        caption = (
            f"The share of test tasks, with up to {self.measured.shots} labels, that are flagged at "
            "α = 0.05 after one column is spoiled; then by each part of the alarm alone. Each is good to "
            "about 10 points. "
            "The task energy was trained on these kinds of fault, and may see others less well."
        )
        header = ["fault", *FAULT_COLUMNS.values()]
        return Table("What the alarm can see", header, rows, [FAULTS[kind] for kind in kinds], caption)
