"""The report's page, and its summary in the terminal."""

import textwrap
from collections.abc import Sequence

import jinja2

from ebml_jax import __version__
from ebml_jax.inference.replies import ALPHA
from ebml_jax.report.canvas import Plot
from ebml_jax.report.measurements import Measurements
from ebml_jax.report.tables import Table

WIDTH = 100


def text_summary(verdict: Sequence[str], facts: Sequence[str], tables: Sequence[Table]) -> str:
    blocks = [textwrap.fill(" ".join(sentences), WIDTH) for sentences in (verdict, facts)]
    for table in (table for table in tables if not table.caption):
        rows = [table.header, *table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
        blocks.append("\n".join("   ".join(line).rstrip() for line in lines))
    return "\n\n".join(filter(None, blocks))


def page(
    title: str,
    measurements: Measurements,
    verdict: Sequence[str],
    facts: Sequence[str],
    tables: Sequence[Table],
    plots: Sequence[Plot],
    opening: Sequence[Plot] = (),
) -> str:
    """The `opening` plots come before the tables, and the others after them."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ebml_jax.report", "."), autoescape=True)
    content = {"title": title, "verdict": verdict, "facts": facts, "tables": tables, "plots": plots}
    template = environment.get_template("report.html.jinja")
    return template.render(content, opening=opening, settings=measurements.settings, version=__version__)


def caveats(measurements: Measurements) -> list[str]:
    """What a reader should know of the calibration and the training."""
    calibration, history, facts = measurements.calibration, measurements.history, []
    if (count := round(float(calibration.weights[0].sum()))) < 1 / ALPHA - 1:
        too_few = f"too few to flag any task at α = {ALPHA}, which takes {round(1 / ALPHA) - 1}"
        facts.append(f"There are only {count} calibration tasks, {too_few}. The intervals are rough too.")
    if (most := calibration.sizes[-1]) < measurements.shots:
        facts.append(
            f"The calibration tasks are small, so alarms read a task's support rows {most} at a time."
        )
    if skipped := history and history[-1]["skipped"]:
        facts.append(f"{skipped:,} updates were not finite and were skipped.")
    return [*facts, "± gives 95% intervals."]
