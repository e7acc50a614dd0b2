"""Which inputs matter."""

import textwrap

from matplotlib.ticker import PercentFormatter

from ebml_jax.report.canvas import ID_COLOUR, Plot, finish, panels
from ebml_jax.report.measurements import Measurements

MOST_BARS = 20
LONGEST_NAME = 40


def input_importance(measured: Measurements) -> Plot | None:
    if len(measured.importances) < 2:
        return None
    names, rises, half_widths = zip(*measured.importances[:MOST_BARS], strict=True)
    figure, ((axes,),) = panels(1, 1, height=0.6 + 0.25 * len(names))
    axes.barh(range(len(names)), rises, xerr=half_widths, color=ID_COLOUR)
    axes.set_yticks(range(len(names)), [textwrap.fill(name, LONGEST_NAME, max_lines=1) for name in names])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(f"rise in {measured.error_name}")
    caption = (
        "How much the error on held-out tasks rises when an input's values are taken from another task, with "
        "95% intervals. An input that the labelled rows or other inputs can stand in for scores low."
    )
    return finish(figure, "Which inputs matter", caption)
