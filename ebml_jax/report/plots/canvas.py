"""What all figures share: their style, their grid of panels, and their conversion to an image."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

WIDTH_INCHES = 11
ID_COLOUR, OOD_COLOUR, ADAPTED_COLOUR = "#0072b2", "#d55e00", "#009e73"
SPLIT_COLOURS = {"id": ID_COLOUR, "ood": OOD_COLOUR}
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Column names are the user's text, whatever dollar signs they hold.
    "text.parse_math": False,
}


class Plot(NamedTuple):
    title: str
    caption: str
    png_base64: str


def panels(rows: int, columns: int, height: float = 2.7, **options: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(WIDTH_INCHES, rows * height + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def finish(figure: Figure, title: str, caption: str, markerscale: float = 1) -> Plot:
    """The first panel's labels, if it has any, become the legend of the whole figure."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if labels:
        columns = min(len(labels), 8)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, markerscale=markerscale)
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return Plot(title, caption, base64.b64encode(image.getvalue()).decode())
