"""What `diagnose` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxinit._display import figures, table
from jaxinit._signal.verdict import LayerStats, Problem

_COLUMNS = ("layer", "weight_std", "mean", "std", "grad_mean", "grad_std")


@dataclasses.dataclass(frozen=True, repr=False)
class Report(figures.Plottable):
    """Statistics for each layer in call order. It prints as a table.

    Attributes:
        rows: One `LayerStats` for each call of a layer.
        problems: The first forward problem and the first backward one, where there are any.
        unobserved: The layers that were not called, or only where they cannot be seen.
    """

    rows: tuple[LayerStats, ...]
    problems: tuple[Problem, ...]
    unobserved: tuple[str, ...]

    @property
    def problem(self) -> Problem | None:
        """The first problem, or None."""
        return self.problems[0] if self.problems else None

    def plot(self, *others: "Report", labels: Sequence[str] | None = None, ax: Any = None) -> Any:
        """Plot the std of activations and gradients by layer, and return the figure.

        Args:
            others: Reports to compare with.
            labels: One name for each report.
            ax: A pair of axes to draw on.
        """
        reports = (self, *others)
        figure, axes = figures.canvas(ax, 2)
        styles = figures.styles(labels, [f"report {i + 1}" for i in range(len(reports))])
        for axis, column, signal in zip(
            axes, ("std", "grad_std"), ("activations", "gradients"), strict=True
        ):
            for report, style in zip(reports, styles, strict=True):
                # None becomes a gap, as must 0 on a logarithmic axis.
                values = [getattr(row, column) or None for row in report.rows]
                axis.plot(range(1, len(values) + 1), values, markersize=4, **style)
            axis.set(xlabel="layer, in call order", ylabel=f"std of the {signal}")
            axis.locator_params(axis="x", integer=True)
            if any(getattr(row, column) for report in reports for row in report.rows):
                axis.set_yscale("log")
        if others or labels:
            figures.legend(axes[0])
        return figure

    def _table(self) -> tuple[Sequence[str], table.Rows, list[str]]:
        notes = list(map(str, self.problems)) or ["No signal vanishes, explodes or dies."]
        if any(row.grad_std is None for row in self.rows):
            notes.append("No gradients: the model cannot be differentiated in reverse mode.")
        if self.unobserved:
            notes.append(f"Not observed: {', '.join(self.unobserved)}.")
        return _COLUMNS, [[getattr(row, c) for c in _COLUMNS] for row in self.rows], notes

    def __repr__(self) -> str:
        return table.as_text(*self._table())

    def _repr_html_(self) -> str:
        return table.as_html(*self._table())
