"""What the reader of a forward pass knows of each array in it."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxinit._parameters.axis_map import AxisMap
from jaxinit._parameters.uses import Use


class Level(enum.IntEnum):
    """What an array is made from. An example input may be a constant, so it is only `PLAIN`."""

    NUMBER = 0
    WEIGHTS = 1  # and numbers
    PLAIN = 2  # arrays that are not parameters
    SIGNAL = 3  # a layer's output


class Norm(enum.Enum):
    """The steps of a normalization."""

    STD = "a root"
    INVERSE = "one over a root"
    DONE = "an array over a root"


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A parameter that is still itself, but for its axes and these changes.

    Attributes:
        offset: A number that was added to it.
        is_masked: Whether it was multiplied by another array.
        is_normalized: Whether it was divided by a statistic of its own.
        scales: Smaller parameters that multiply it.
        lookup: Its use as an embedding, unless what was picked turns out to be a layer's weight.
    """

    index: int
    axes: AxisMap
    offset: float = 0.0
    is_masked: bool = False
    is_normalized: bool = False
    scales: tuple["View", ...] = ()
    lookup: Use | None = None

    def mapped(self, move: Callable[[AxisMap], AxisMap | None]) -> "View | None":
        if (axes := move(self.axes)) is None:
            return None
        scales = tuple(filter(None, (scale.mapped(move) for scale in self.scales)))
        return dataclasses.replace(self, axes=axes, scales=scales)


class Output(NamedTuple):
    """A kernel's or a norm's result that has no bias yet, with the weight's axes in it."""

    use: Use
    axes: AxisMap


@dataclasses.dataclass(frozen=True, eq=False)
class Signal:
    """One array.

    Attributes:
        number: Its value, if it is one known number.
        views: The parameters that it holds.
        outputs: The results that it is the sum of.
        gains: Parameters that multiplied it last, and may yet prove to be a norm's scale.
        multiplied: What they multiplied.
        made_from: The parameters that it is some other function of, before any layer.
        probes: Uses of one kernel on constants that it is made from, as in a power iteration.
        is_pure: Whether it is one product's whole result, and nothing else.
        token: The same object for arrays that hold the same entries.
    """

    level: Level
    number: float | None = None
    views: tuple[View, ...] = ()
    outputs: tuple[Output, ...] = ()
    norm: Norm | None = None
    gains: tuple[View, ...] = ()
    multiplied: object = None
    made_from: frozenset[int] = frozenset()
    probes: tuple[Use, ...] = ()
    is_pure: bool = False
    token: object = dataclasses.field(default_factory=object)

    @property
    def parameters(self) -> frozenset[int]:
        return self.made_from | {view.index for view in self.views if not view.lookup}

    @property
    def rank(self) -> int:
        return max((view.axes.rank for view in self.views), default=-1)

    def mapped(self, move: Callable[[AxisMap], AxisMap | None]) -> "Signal":
        """This array with its entries moved. A view that cannot be followed is only a source."""
        if not (self.views or self.outputs or self.gains):
            return self
        views = [view.mapped(move) for view in self.views]
        lost = {
            old.index for old, new in zip(self.views, views, strict=True) if not (new or old.lookup)
        }
        outputs = (Output(use, axes) for use, old in self.outputs if (axes := move(old)))
        return dataclasses.replace(
            self,
            views=tuple(filter(None, views)),
            outputs=tuple(outputs),
            gains=tuple(filter(None, (gain.mapped(move) for gain in self.gains))),
            made_from=self.made_from | lost,
        )

    def with_views(self, **changes: Any) -> "Signal":
        views = tuple(dataclasses.replace(view, **changes) for view in self.views)
        return dataclasses.replace(self, views=views, token=object())
