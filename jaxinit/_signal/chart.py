"""The picture of reports: activations and gradients along the layers."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxinit._base.text import plain
from jaxinit._display import figures
from jaxinit._signal.problem import Problem
from jaxinit._signal.rows import LayerStats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS = {"activations": "std", "gradients": "grad_std"}
_LEAST_DECADES = 2
_MOST_KINDS = 8
_OTHERS = "other layers"


def draw(
    reports: Sequence[tuple[Sequence[LayerStats], Sequence[Problem]]],
    labels: Sequence[str] | None,
    ax: "Sequence[Axes] | None",
) -> "Figure":
    figure, axes = figures.canvas(ax, 2)
    styles = figures.styles(labels, [f"report {i + 1}" for i in range(len(reports))])
    for axis, (signal, column) in zip(axes, _PANELS.items(), strict=True):
        values = [[getattr(row, column) for row in rows] for rows, _ in reports]
        _scale(axis, [v for own in values for v in own if v and math.isfinite(v)])
        axis.set(xlabel="layer, in call order", ylabel=f"std of the {signal}")
        named = 0
        for (rows, problems), own, style in zip(reports, values, styles, strict=True):
            kinds = _kinds(rows)
            if len(reports) > 1 or labels:  # one look and one entry of the legend for each report
                looks = [style] + [style | {"gid": None}] * (len(kinds) - 1)
            else:
                looks = figures.styles(None, list(kinds))
            for (kind, places), look in zip(kinds.items(), looks, strict=True):
                _line(axis, places, own, look | ({"linestyle": ""} if kind == _OTHERS else {}))
            _extremes(axis, own, style["color"])
            names = [row.layer for row in rows]
            for problem in (p for p in problems if p.signal == signal and p.layer in names):
                _point_at(axis, names.index(problem.layer) + 1, problem, named)
                named += 1
    figures.legend(axes[0], shared=ax is None)
    return figure


def _kinds(rows: Sequence[LayerStats]) -> dict[str, list[int]]:
    """The positions of each kind of sublayer: those whose names differ only in their depth."""
    kinds = defaultdict(list)
    for position, row in enumerate(rows):
        name = re.sub(r"\[\d+\]", "[*]", row.layer)
        above, _, last = name.rpartition("/")
        is_in_block = "[*]" in name or re.search(r"\d", above)
        kept = last if is_in_block and not last.isdigit() else re.sub(r"\d+", "*", last)
        kinds["/".join(filter(None, (re.sub(r"\d+", "*", above), kept)))].append(position)
    split: dict[str, list[int]] = {}
    for name, places in kinds.items():
        # A flat list of layers may alternate between a few shapes, or between norms and kernels.
        for sort in (_shapes, _layer_kind, _proportions):
            sorts = defaultdict(list)
            for place in places:
                sorts[sort(rows[place])].append(place)
            if 1 < sum(len(own) > 2 for own in sorts.values()) <= 4:
                split |= {f"{name} {each}": own for each, own in sorts.items()}
                break
        else:
            split[name] = places
    fewest = max(2, max(map(len, split.values())) // 8)
    common = (name for name, places in split.items() if len(places) >= fewest)
    lines = sorted(common, key=lambda name: -len(split[name]))[: _MOST_KINDS - 1]
    rest = sorted(place for name, places in split.items() if name not in lines for place in places)
    found = {name: places for name, places in split.items() if name in lines}
    return found | ({_OTHERS if found else "layers": rest} if rest else {})


def _shapes(row: LayerStats) -> str:
    largest = max((p.layer_shape for p in row.parameters), key=math.prod, default=())
    return "×".join(map(str, largest))


def _proportions(row: LayerStats) -> str:
    p = next((p for p in row.parameters if p.role == "kernel"), None)
    if p is None or p.inputs is None or p.outputs is None or p.inputs == p.outputs:
        return "of one width"
    return "widening" if p.outputs > p.inputs else "narrowing"


def _layer_kind(row: LayerStats) -> str:
    return row.parameters[0].layer if row.parameters else ""


def _scale(axis: "Axes", values: Sequence[float]) -> None:
    """At least two decades, so that a healthy model looks flat."""
    low, high = (math.log10(f(values, default=1.0)) for f in (min, max))
    margin = max((_LEAST_DECADES - (high - low)) / 2, 0) + 0.12 * max(high - low, 1)
    axis.set(yscale="log", ylim=(10 ** (low - margin), 10 ** (high + margin)))
    axis.locator_params(axis="x", integer=True)


def _line(
    axis: "Axes", places: list[int], values: list[float | None], look: dict[str, Any]
) -> None:
    shown = [v if (v := values[place]) and math.isfinite(v) else math.nan for place in places]
    size = 4 if len(values) < 60 or not look["linestyle"] else 1.5
    axis.plot([place + 1 for place in places], shown, markersize=size, linewidth=1.2, **look)


def _extremes(axis: "Axes", values: list[float | None], colour: str) -> None:
    """A logarithmic axis has no place for these, so they lie on its edges."""
    for text, height, marker, places in (
        ("0", 0.02, "v", [i + 1 for i, v in enumerate(values) if v == 0]),
        (
            "not finite",
            0.98,
            "x",
            [i + 1 for i, v in enumerate(values) if v and not math.isfinite(v)],
        ),
    ):
        if places:
            edge = axis.get_xaxis_transform()
            axis.plot(
                places, [height] * len(places), marker, color=colour, markersize=5, transform=edge
            )
            above = height < 0.5
            axis.annotate(
                text, (places[len(places) // 2], height), (0, 6 if above else -6), xycoords=edge,
                textcoords="offset points", ha="center", va="bottom" if above else "top",
                fontsize=8,
            )  # fmt: skip


def _point_at(axis: "Axes", place: int, problem: Problem, earlier: int) -> None:
    axis.vlines(
        place, 0, 1, transform=axis.get_xaxis_transform(), color="0.4", linewidth=1, zorder=0
    )
    text = plain(f"{problem.kind}: {problem.layer}")
    start, end = axis.get_xlim()
    is_left = place < (start + end) / 2
    # A vanishing line leaves room below it.
    height = 0.16 + 0.08 * earlier if problem.kind == "vanishes" else 0.9 - 0.08 * earlier
    axis.annotate(
        text, (place, height), (5 if is_left else -5, 0),
        xycoords=axis.get_xaxis_transform(), textcoords="offset points", fontsize=9,
        ha="left" if is_left else "right", va="top", parse_math=False,
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1},
    )  # fmt: skip
