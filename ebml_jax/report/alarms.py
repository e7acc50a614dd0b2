"""What a table's alarm saw among the test tasks, and which faults it can see."""

import jax
import numpy as np

from ebml_jax.energy.tasks.statistics import Statistics
from ebml_jax.evaluation.evaluator import Results
from ebml_jax.inference.answer import ALPHA
from ebml_jax.inference.calibration import at_most
from ebml_jax.inference.evidence import PARTS
from ebml_jax.inference.reasons import reason
from ebml_jax.report.findings import Findings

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
FAULT_COLUMNS = ("target", "input", "alarm", *PARTS)


def fault_rows(findings: Findings) -> list[list[str]]:
    """For each kind of fault, the percentages of `FAULT_COLUMNS`."""
    shares = {
        kind: [findings.metrics.get(f"faults/{kind}/{name}") for name in FAULT_COLUMNS]
        for kind in FAULTS
        if f"faults/{kind}/alarm" in findings.metrics
    }
    return [[kind, *("" if each is None else f"{each:.0%}" for each in row)] for kind, row in shares.items()]


def unusual_tasks(findings: Findings) -> list[tuple[str, float, str]]:
    """The names, p-values and reasons of the flagged test tasks that score highest, each task once."""
    found: dict[str, tuple[str, float, str]] = {}
    flagged = [
        (results, int(place))
        for results in findings.main_results.values()
        for place in np.flatnonzero(at_most(results.measured.verdict.p_value, ALPHA))
    ]
    for results, place in sorted(flagged, key=lambda item: -item[0].measured.verdict.score[item[1]]):
        name = findings.splits.group_names[results.groups[place]]
        if name not in found and len(found) < SHOWN_TASKS:
            found[name] = (
                name,
                float(results.measured.verdict.p_value[place]),
                _reason(findings, results, place),
            )
    return list(found.values())


def _reason(findings: Findings, results: Results, place: int) -> str:
    schema = findings.splits.schema
    (x, y, mask), verdict = jax.tree.map(
        lambda part: part[place], (results.tasks.support, results.measured.verdict)
    )
    unpacked = x.shape[1] - schema.bits
    values = schema.decode(
        np.hstack([x[mask, :unpacked], np.packbits(x[mask, unpacked:] > 0, axis=1)]), y[mask]
    )
    # Single precision leaves a zero as a tiny number.
    values[np.abs(values) < 1e-5 * np.abs(np.nan_to_num(values)).max(0)] = 0
    rows = np.split(values, [schema.raw_width], axis=1)
    return reason(Statistics(schema), findings.calibration, verdict, rows[0], rows[1], lambda _: "one row")
