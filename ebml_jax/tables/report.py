"""The report of a table's model."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ebml_jax.inference.calibration import at_most
from ebml_jax.inference.replies import ALPHA
from ebml_jax.numerics.arrays import taken
from ebml_jax.report import page
from ebml_jax.report.canvas import drawn
from ebml_jax.report.measurements import Measurements
from ebml_jax.report.plots import inputs, overview, trust
from ebml_jax.report.tables import Table, tables
from ebml_jax.report.verdict import verdict
from ebml_jax.tables.alarm.evidence import PARTS
from ebml_jax.tables.alarm.reasons import reason
from ebml_jax.tables.evaluating import Judged, TableEvaluator
from ebml_jax.tables.plots import example_fits

SHOWN_TASKS = 5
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
    judged: dict[str, Judged]
    about: Sequence[str]
    """Sentences on what was fitted."""

    def text(self) -> str:
        return page.text_summary(verdict(self.measured), self.facts(), tables(self.measured))

    def html(self) -> str:
        table, measured = self.evaluator.table, self.measured
        title = f"A model of {', '.join(target.name for target in table.schema.targets)}"
        shown = [each for each in (*tables(measured), self.unusual_tasks(), self.faults()) if each.rows]
        plots = [*drawn(MAKERS, measured), *drawn([example_fits], self.evaluator)]
        facts = [*self.facts(), *table.notes, *table.warnings]
        return page.page(title, measured, verdict(measured), facts, shown, plots)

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

    def unusual_tasks(self) -> Table:
        """The flagged test tasks that score highest, each task once."""
        flagged = [
            (-verdict.score[place], split, place)
            for split, (verdict, _) in self.judged.items()
            for place in np.flatnonzero(at_most(verdict.p_value, ALPHA)).tolist()
        ]
        found: dict[str, tuple[str, str]] = {}
        for _, split, place in sorted(flagged):
            name = self.evaluator.table.names[self.evaluator.tasks[split].group[place]]
            if name not in found and len(found) < SHOWN_TASKS:
                found[name] = f"{self.judged[split].verdict.p_value[place]:.3f}", self.reason(split, place)
        caption = "Each is judged on a few of its rows. One familiar task in twenty is flagged by chance."
        rows, reasons = (
            [[name, p_value] for name, (p_value, _) in found.items()],
            [why for _, why in found.values()],
        )
        return Table("The most unusual tasks", ["task", "p-value"], rows, reasons, caption)

    def reason(self, split: str, place: int) -> str:
        judge, (x, y, mask) = (
            self.evaluator.answerer.answer.judge,
            taken(self.evaluator.tasks[split].support, place),
        )
        values = judge.schema.decode(x[mask], y[mask])
        # Single precision leaves a zero as a tiny number.
        values[np.abs(values) < 1e-5 * np.abs(np.nan_to_num(values)).max(0)] = 0
        x, y = np.split(values, [judge.schema.raw_width], axis=1)
        return reason(
            judge.statistics, judge.calibration, *taken(self.judged[split], place), x, y, lambda _: "one row"
        )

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
