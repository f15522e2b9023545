"""Where a parameter's axes lie in an array that was made from it by moving its entries about."""

import dataclasses
import enum
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jaxinit._base.compat import JaxprEqn
from jaxinit._base.types import Shape
from jaxinit._jaxpr.walk import type_of

REPEATED, JOINED = -1, -2  # no axis of the parameter: copies of it, or other arrays beside it


class Factor(NamedTuple):
    """A part of an array's axis, which runs along one axis of the parameter.

    Attributes:
        axis: The parameter's axis, `REPEATED` or `JOINED`.
        step: Its step along that axis.
        is_whole: False once it was sliced, or joined to something else.
        shards: Inside `shard_map`, how many devices each hold `size` of it.
        is_mirrored: Whether it runs backwards.
        loop: Once a scan steps along it, how many scans lie around that one.
    """

    axis: int
    size: int
    step: int = 1
    is_whole: bool = True
    shards: int = 1
    is_mirrored: bool = False
    loop: int = 0


class Taken(enum.Enum):
    """How one index was taken along a factor."""

    SCANNED = "by a scan's step"
    SLICED = "by a fixed index"
    PICKED = "by a computed index"


Factors: TypeAlias = tuple[Factor, ...]


@dataclasses.dataclass(frozen=True)
class AxisMap:
    """The factors of each axis of an array, outermost first, and those that are gone.

    Attributes:
        slices: Which part of the parameter is left, in a form that can be compared.
    """

    factors: tuple[Factors, ...]
    taken: tuple[tuple[Taken, Factor], ...] = ()
    slices: tuple[tuple[int, int, int], ...] = ()

    @classmethod
    def of(cls, shape: Shape) -> "AxisMap":
        return cls(tuple((Factor(axis, size),) for axis, size in enumerate(shape)))

    @property
    def long_axes(self) -> set[int]:
        """The array's axes along which the parameter varies."""
        return {
            i for i, own in enumerate(self.factors) if any(f.axis >= 0 and f.size > 1 for f in own)
        }

    @property
    def rank(self) -> int:
        """How many factors longer than 1 the parameter has here."""
        return sum(f.axis >= 0 and f.size > 1 for own in self.factors for f in own)

    def size(self, axes: Iterable[int]) -> int:
        """How many distinct entries lie along these axes of the array, over all shards."""
        return math.prod(
            f.size * f.shards for a in axes for f in self.factors[a] if f.axis != REPEATED
        )

    def with_factors(self, factors: Iterable[Factors]) -> "AxisMap":
        return AxisMap(tuple(factors), self.taken, self.slices)

    def broadcast(self, shape: Shape, places: Sequence[int]) -> "AxisMap":
        old = dict(zip(places, self.factors, strict=True))
        return self.with_factors(
            old.get(axis, ())
            + ((Factor(REPEATED, size),) if _size(old.get(axis, ())) != size else ())
            for axis, size in enumerate(shape)
        )

    def reshaped(self, shape: Shape) -> "AxisMap | None":
        waiting = [f for own in reversed(self.factors) for f in reversed(own) if f.size != 1]
        factors = []
        for size in shape:
            own = []
            while size > 1:
                factor = waiting.pop()
                if factor.size > size and factor.size % size == 0:
                    rest = factor.size // size
                    waiting.append(factor._replace(size=rest, shards=1))
                    factor = factor._replace(size=size, step=factor.step * rest)
                if size % factor.size:
                    return None
                own.append(factor)
                size //= factor.size
            factors.append(tuple(own))
        return self.with_factors(factors)

    def sliced(self, axis: int, start: int, size: int) -> "AxisMap | None":
        long = [f for f in self.factors[axis] if f.size != 1]
        if size == _size(long):
            return self
        first, inner = long[0], _size(long[1:])
        if size % inner or start % inner:
            return None
        part = first._replace(size=size // inner, is_whole=False)
        taken = ((Taken.SLICED, first),) if part.size == 1 else ()
        own = (*([] if taken else [part]), *long[1:])
        factors = (*self.factors[:axis], own, *self.factors[axis + 1 :])
        return AxisMap(factors, self.taken + taken, (*self.slices, (first.axis, start, size)))

    def without(self, axes: Collection[int], how: Taken) -> "AxisMap":
        taken = tuple((how, factor) for axis in axes for factor in self.factors[axis])
        kept = tuple(own for axis, own in enumerate(self.factors) if axis not in axes)
        return AxisMap(kept, self.taken + taken, self.slices)

    def scanned(self, loop: int) -> "AxisMap":
        first = tuple(factor._replace(loop=loop) for factor in self.factors[0])
        return self.with_factors((first, *self.factors[1:])).without([0], Taken.SCANNED)

    def grown(self, shape: Shape) -> "AxisMap":
        """Padded, or joined to other arrays."""

        def grow(own: Factors, size: int) -> Factors:
            long = [f for f in own if f.size != 1]
            if _size(own) == size:
                return own
            if not long or size % _size(long[1:]):
                return (Factor(JOINED, size),)
            return (long[0]._replace(size=size // _size(long[1:]), is_whole=False), *long[1:])

        return self.with_factors(map(grow, self.factors, shape))

    def resharded(self, shape: Shape) -> "AxisMap | None":
        """Split over devices or gathered from them, along each axis whose size changes."""
        factors = []
        for own, size in zip(self.factors, shape, strict=True):
            if _size(own) != size:
                first, *rest = [f for f in own if f.size != 1] or own or [Factor(REPEATED, 1)]
                local, total = size // _size(rest), first.size * first.shards
                if not local or size % _size(rest):
                    return None
                own = (first._replace(size=local, shards=max(total // local, 1)), *rest)
            factors.append(own)
        return self.with_factors(factors)


def _size(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


_SAME = (
    "convert_element_type", "copy", "stop_gradient", "sharding_constraint", "reshard", "device_put",
    "name", "optimization_barrier", "pvary", "pcast", "mesh_cast", "reduce_precision", "psum",
    "psum_invariant", "real", "stage",
)  # fmt: skip
_MOVING = (
    "transpose", "reshape", "squeeze", "expand_dims", "broadcast_in_dim", "rev", "slice", "split",
    "unstack", "pad", "all_gather", "all_gather_invariant", "reduce_scatter",
)  # fmt: skip


def is_copy(equation: JaxprEqn) -> bool:
    """Whether each result is the operand in its place, but for its type or its devices."""
    return equation.primitive.name in _SAME


def is_rearrangement(equation: JaxprEqn) -> bool:
    """Whether the results hold only entries of the first operand."""
    return equation.primitive.name in _MOVING


def moved(axes: AxisMap, equation: JaxprEqn, position: int) -> AxisMap | None:
    """The axes of one result of a rearrangement, or None if they cannot be followed."""
    name, params = equation.primitive.name, equation.params
    shape = type_of(equation.outvars[position]).shape
    if 0 in shape:
        return None
    if name == "transpose" or (name == "reshape" and params["dimensions"] is not None):
        axes = axes.with_factors(
            axes.factors[a] for a in params.get("permutation") or params["dimensions"]
        )
    if name in ("reshape", "squeeze", "expand_dims"):
        return axes.reshaped(shape)
    if name == "broadcast_in_dim":
        return axes.broadcast(shape, params["broadcast_dimensions"])
    if name == "rev":
        return axes.with_factors(
            tuple(
                f._replace(is_mirrored=f.is_mirrored != (axis in params["dimensions"])) for f in own
            )
            for axis, own in enumerate(axes.factors)
        )
    if name == "slice":
        return cropped(axes, params["start_indices"], shape)
    if name == "split":
        return axes.sliced(
            params["axis"], sum(params["sizes"][:position]), params["sizes"][position]
        )
    if name == "unstack":
        one = axes.sliced(params["axis"], position, 1)
        return one and one.without([params["axis"]], Taken.SLICED)
    if name == "pad":
        return axes.grown(shape)
    return (
        axes
        if name == "transpose"
        else axes.resharded(shape)
        if len(shape) == len(axes.factors)
        else None
    )


def cropped(axes: AxisMap | None, starts: Sequence[int], shape: Shape) -> AxisMap | None:
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        axes = axes and axes.sliced(axis, start, size)
    return axes
