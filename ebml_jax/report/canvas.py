"""What all figures share: their style, their grid of panels, and their conversion to an image."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import matplotlib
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
    "svg.fonttype": "none",
}


class Plot(NamedTuple):
    title: str
    caption: str
    data_uri: str


def panels(rows: int, columns: int, height: float = 2.7, **options: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(WIDTH_INCHES, rows * height + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def finish(figure: Figure, title: str, caption: str, markerscale: float = 1) -> Plot:
    """The first panel's labels, if it has any, become the legend of the whole figure."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if labels:
        columns = len(labels) if len(labels) <= 7 else 5
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, markerscale=markerscale)
    return Plot(title, caption, _data_uri(figure))


def drawn(makers: Iterable[Callable[[Any], Plot | None]], subject: Any) -> list[Plot]:
    """Those of the figures that apply to the subject."""
    with matplotlib.rc_context(STYLE):
        return [plot for make in makers if (plot := make(subject)) is not None]


def _data_uri(figure: Figure) -> str:
    """PNG, unless Matplotlib's font lacks a letter. A browser draws the text of an SVG in its own fonts."""

    def saved(kind: str, media_type: str, on_missing_letter: Literal["error", "ignore"]) -> str:
        with warnings.catch_warnings():
            warnings.filterwarnings(on_missing_letter, "Glyph .* missing from|Matplotlib currently does not")
            figure.savefig(image := io.BytesIO(), format=kind, dpi=110)
        return f"data:{media_type};base64,{base64.b64encode(image.getvalue()).decode()}"

    try:
        return saved("png", "image/png", "error")
    except UserWarning:
        return saved("svg", "image/svg+xml", "ignore")
