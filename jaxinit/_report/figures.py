"""What all plots share."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinit._report.table import plain

# Okabe and Ito's colours suit colour-blind readers; dashes and markers repeat the distinction.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"


def canvas(ax: Any, count: int) -> tuple[Any, list[Any]]:
    """Return a figure and `count` axes: the given ones, or new ones."""
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) != count:
            raise ValueError(f"ax must be {count} matplotlib axes, got {len(axes)}.")
        return axes[0].figure, axes
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Run pip install matplotlib, or pip install ".[plot]" in a '
            "clone of jaxinit."
        ) from error
    size = (3 + 3.5 * count, 4)
    figure, grid = pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)
    return figure, list(np.ravel(grid))


def styles(labels: Sequence[str] | None, defaults: Sequence[str]) -> list[dict[str, Any]]:
    """The keywords of each series' line."""
    labels = defaults if labels is None else [labels] if isinstance(labels, str) else labels
    if len(labels) != len(defaults):
        raise ValueError(f"labels needs {len(defaults)} names, got {len(labels)}.")
    looks = zip(labels, *map(itertools.cycle, (_COLOURS, _DASHES, _MARKERS)), strict=False)
    return [
        {"label": plain(str(label)), "color": colour, "linestyle": dashes, "marker": marker}
        for label, colour, dashes, marker in looks
    ]


def legend(axis: Any) -> None:
    """Put the legend above the axes, where it hides no data."""
    longest = max(map(len, axis.get_legend_handles_labels()[1]))
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": max(1, 60 // (longest + 6))}
    for text in axis.legend(frameon=False, **place).get_texts():
        text.set_parse_math(False)
