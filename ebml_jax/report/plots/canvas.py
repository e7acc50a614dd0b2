"""What all figures share: their style, their grid of panels, and their conversion to an image."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH_INCHES = 11
ID_COLOUR, OOD_COLOUR, ADAPTED_COLOUR = "#0072b2", "#d55e00", "#009e73"
SPLIT_NAMES = {"id": "ID", "ood": "OOD"}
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


def shared_legend(figure: Figure, axes: Axes, **options: Any) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), 8), **options)


def finish(figure: Figure, title: str, caption: str) -> Plot:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return Plot(title, caption, base64.b64encode(image.getvalue()).decode())
