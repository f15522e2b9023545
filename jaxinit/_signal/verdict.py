"""Each layer's statistics, and where in them a signal first goes wrong."""

import dataclasses
import math
from collections.abc import Sequence

from jaxinit._base.text import plain


@dataclasses.dataclass(frozen=True)
class LayerStats:
    """One call of one layer.

    Attributes:
        layer: Its path. Inside a scan, the step follows in brackets.
        weight_std: The std of its kernels, or of its other weights if it has none.
        mean: The mean of its output.
        std: The std of its output.
        grad_mean: The mean of the gradient with respect to its output, or None if the model
            cannot be differentiated.
        grad_std: That gradient's std.
        size: The number of entries in its output.
    """

    layer: str
    weight_std: float | None
    mean: float
    std: float
    grad_mean: float | None
    grad_std: float | None
    size: int


@dataclasses.dataclass(frozen=True)
class Problem:
    """The first layer at which a signal fails.

    Attributes:
        layer: The name of its row.
        signal: "activations" or "gradients".
        kind: "vanishes", "explodes", "dies" or "not finite".
    """

    layer: str
    signal: str
    kind: str

    def __str__(self) -> str:
        direction = "forward" if self.signal == "activations" else "backward"
        verb = "stops being finite" if self.kind == "not finite" else self.kind
        return f"The {direction} signal ({self.signal}) {verb} at {plain(self.layer)}."


def find_problems(rows: Sequence[LayerStats], input_size: float, limit: float) -> list[Problem]:
    """The first forward problem, then the first backward one, where there are any."""
    forward = [(row.layer, math.hypot(row.mean, row.std)) for row in rows]
    # By norm: pooling and wide layers spread a healthy gradient over more entries.
    backward = [
        (row.layer, math.hypot(row.grad_mean, row.grad_std) * math.sqrt(row.size))
        for row in reversed(rows)
        if row.grad_mean is not None and row.grad_std is not None
    ]
    start = next((size for _, size in backward if size), 1.0)
    problems = (
        _first("activations", forward, input_size, limit),
        _first("gradients", backward, start, limit),
    )
    return [problem for problem in problems if problem]


def _first(
    signal: str, sizes: Sequence[tuple[str, float]], start: float, limit: float
) -> Problem | None:
    # A loss that the signal gets around, as in a residual branch that starts near 0, is harmless.
    last_strong = max(
        (i for i, (_, size) in enumerate(sizes) if not size < start / limit), default=-1
    )
    for position, (layer, size) in enumerate(sizes):
        if not math.isfinite(size):
            return Problem(layer, signal, "not finite")
        if size > start * limit:
            return Problem(layer, signal, "explodes")
        if position > last_strong:
            return Problem(layer, signal, "vanishes" if size else "dies")
    return None
