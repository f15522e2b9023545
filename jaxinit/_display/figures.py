"""What all plots share."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxinit._base.text import plain

# Okabe and Ito's colours suit colour-blind readers; dashes and markers repeat the distinction.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"
LISTED = "in the legend"  # the `gid` of such a line


class Plottable(abc.ABC):
    """A result that draws itself, beside others of its kind."""

    @abc.abstractmethod
    def plot(self, *others: Self, labels: Sequence[str] | None = None, ax: Any = None) -> Any: ...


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
        {
            "label": plain(str(label)),
            "color": colour,
            "linestyle": dashes,
            "marker": marker,
            "gid": LISTED,
        }
        for label, colour, dashes, marker in looks
    ]


def legend(axis: Any, *, shared: bool = False) -> None:
    """Put the legend above the axes, where it hides no data. A shared one may span two of them."""
    # Given in full, because matplotlib leaves out a label that starts with an underscore.
    handles = [artist for artist in axis.get_children() if artist.get_gid() == LISTED]
    labels = [handle.get_label() for handle in handles]
    longest = max(map(len, labels))
    place: dict[str, Any] = {
        "loc": "lower left",
        "bbox_to_anchor": (0, 1),
        "ncols": max(1, (130 if shared else 60) // (longest + 6)),
    }
    box = axis.legend(handles, ["label"] * len(labels), frameon=False, fontsize=9, **place)
    if shared:  # the layout would narrow the axes to fit it
        box.set_in_layout(False)
        axis.set_title("\n" * ((len(labels) - 1) // place["ncols"]) + " ", pad=10)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)
        text.set_parse_math(False)
