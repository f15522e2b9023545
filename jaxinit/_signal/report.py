"""What `diagnose` returns."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxinit._display import figures
from jaxinit._display.table import Table
from jaxinit._signal import chart
from jaxinit._signal.problem import Problem
from jaxinit._signal.rows import LayerStats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = ("layer", "weight_std", "mean", "std", "grad_mean", "grad_std")
_WHERE_MEASURED = ("dead", "saturated")
_VARIATIONS = {
    "collapses": ("batch_variation", "token_variation"),
    "identical units": ("unit_variation",),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report(figures.Plottable):
    """What `diagnose` found. It prints as its verdict, and a table with the failing row marked.

    Attributes:
        rows: One `LayerStats` for each call of a layer, in call order.
        problems: The first forward problem and the first backward one, where there are any.
        unobserved: The layers that were not called, or only where they cannot be seen.
        output_stds: The std of each floating-point array that the model returns.

    Examples:
        >>> weights = {"w": jnp.eye(2)}
        >>> jaxinit.diagnose(weights, forward=lambda p: jnp.eye(2) @ p["w"], loss=jnp.sum)
        No problem found.
        layer  weight_std      mean       std  grad_mean  grad_std
        -----  ----------  --------  --------  ---------  --------
        w        5.00e-01  5.00e-01  5.00e-01   1.00e+00  0.00e+00
    """

    rows: tuple[LayerStats, ...]
    problems: tuple[Problem, ...]
    unobserved: tuple[str, ...]
    output_stds: tuple[float, ...] = ()

    @property
    def problem(self) -> Problem | None:
        """The first problem, or None."""
        return self.problems[0] if self.problems else None

    def plot(
        self,
        *others: "Report",
        labels: Sequence[str] | None = None,
        ax: "Sequence[Axes] | None" = None,
    ) -> "Figure":
        """Plot the std of activations and gradients by layer.

        Args:
            *others: Reports to compare with.
            labels: One name for each report.
            ax: A pair of axes to draw on.

        Returns:
            The matplotlib figure.
        """
        return chart.draw(
            [(report.rows, report.problems) for report in (self, *others)], labels, ax
        )

    def _table(self) -> Table:
        lead = [line for problem in self.problems for line in str(problem).split("\n")]
        lead = lead or ["No problem found."]
        if any(row.grad_std is None for row in self.rows):
            lead.append("No gradients: the model cannot be differentiated in reverse mode.")
        if self.unobserved:
            lead.append(f"Not observed: {', '.join(self.unobserved)}.")
        extra = [*_WHERE_MEASURED, *_VARIATIONS.get(self.problem.kind if self.problem else "", ())]
        columns = [
            *_COLUMNS,
            *(c for c in extra if any(getattr(r, c) is not None for r in self.rows)),
        ]
        names = [row.layer for row in self.rows]
        marks = {names.index(p.layer): p.kind for p in reversed(self.problems) if p.layer in names}
        cells = [[getattr(row, column) for column in columns] for row in self.rows]
        return Table(columns, cells, lead, marks, numbers=".2e")

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()
