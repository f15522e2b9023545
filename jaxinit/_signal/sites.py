"""Where `calibrate` measures, and which parts of the parameters follow each measurement."""

import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxinit._base.types import Leaf, Shape
from jaxinit._parameters.axis_map import Factor, Taken
from jaxinit._parameters.parameter import KERNELS, Parameter
from jaxinit._parameters.uses import Use
from jaxinit._signal.tapping import reachable
from jaxinit._signal.trace import Trace

logger = logging.getLogger("jaxinit")


class Part(NamedTuple):
    """The part of a parameter that one use reads.

    Attributes:
        scanned: For each axis that scans step along, their factors.
        sliced: The range on each axis of which it reads a fixed part.
        loops: The lengths of the scans around the use.
    """

    parameter: Parameter
    scanned: dict[int, list[Factor]]
    sliced: dict[int, slice]
    loops: Shape

    def at(self, steps: Sequence[Leaf]) -> tuple[Leaf, ...]:
        def along(axis: int) -> Leaf:
            cut = self.sliced.get(axis, slice(None))
            if axis not in self.scanned:
                return cut
            return sum((steps[f.loop] * f.step for f in self.scanned[axis]), cut.start or 0)

        return tuple(map(along, range(len(self.parameter.shape))))


@dataclasses.dataclass
class Site:
    """One product. It has several kernels if they were joined for it."""

    kernels: list[Part] = dataclasses.field(default_factory=list)
    biases: list[Part] = dataclasses.field(default_factory=list)


def _part(use: Use, p: Parameter, loops: Shape) -> Part:
    taken = [(how, f) for how, f in use.axes.taken if f.axis >= 0 and f.size > 1]
    scanned = defaultdict(list)
    for factor in (factor for how, factor in taken if how is Taken.SCANNED):
        scanned[factor.axis].append(factor)
    # Only a slice of a stored axis itself can be told apart from the rest.
    plain = {(f.axis, 1) for how, f in taken if how is Taken.SLICED and f.size == p.shape[f.axis]}
    plain |= {(f.axis, f.size) for own in use.axes.factors for f in own if f.step == 1}
    plain |= {(axis, math.prod(f.size for f in own)) for axis, own in scanned.items()}
    cuts = [axis for axis, _, _ in use.axes.slices]
    sliced = {
        axis: slice(start, start + size)
        for axis, start, size in use.axes.slices
        if (axis, size) in plain and cuts.count(axis) == 1
    }
    stepping = {f.loop for own in scanned.values() for f in own}
    others = [length for loop, length in enumerate(loops) if loop not in stepping]
    if any(
        (how is Taken.PICKED and f.size in others)
        or (how is not Taken.PICKED and (f.is_mirrored or f.axis in set(cuts) - sliced.keys()))
        for how, f in taken
    ):
        raise ValueError(
            f"calibrate cannot tell which part of {p} each layer reads. "
            "Scan over the stack itself, "
            "or take its layers by fixed indices."
        )
    return Part(p, dict(scanned), sliced, loops)


def sites_of(trace: Trace) -> dict[int, Site]:
    """Each layer with a kernel of its own, by the `id` of the equation that gives its output."""
    by_index = {p.index: p for p in trace.parameters}
    around = {id(equation): loops for equation, loops in reachable(trace.jaxpr.eqns)}
    scales = {use.kernel: use for use in trace.uses if use.kind == "weight_norm"}
    # A tied autoencoder's kernel has two readings of its fans, but no fan matters here.
    others = {use.index for use in trace.uses if use.layout.role != "kernel"}
    uses = [
        use
        for use in trace.uses
        if use.layout.role == "kernel"
        and (by_index[use.index].role in KERNELS or use.index not in others)
        and (use in scales or not use.is_normalized)
    ]
    owners = defaultdict(set)
    for use in uses:
        owners[use.bias and (use.bias.index, use.bias.axes.slices)].add(
            (use.index, use.axes.slices)
        )
    sites = defaultdict[int, Site](Site)
    for use in uses:
        # A bias that several kernels share cannot follow each one's factor.
        bias = (
            use.bias
            if use.bias and len(owners[use.bias.index, use.bias.axes.slices]) == 1
            else None
        )
        if (where := id((bias or use).equation)) not in around:
            raise ValueError(
                f"calibrate cannot observe {by_index[use.index]}: it is used inside cond, "
                "while_loop, shard_map or a custom derivative. "
                "Pass a forward= that calls it directly."
            )
        site = sites[where]
        for parts, each in ((site.kernels, scales.get(use, use)), (site.biases, bias)):
            parts += [_part(each, by_index[each.index], around[where])] if each else []
    found = {use.index for use in uses}
    left = {
        p.path
        for p in trace.parameters
        if p.index not in found and (p.is_unread_matrix or p.role in KERNELS)
    }
    if not sites:
        raise ValueError("calibrate found no layer with a kernel that the call uses.")
    if left:
        logger.warning(
            "calibrate leaves these unused, unread or normalized weights: %r", sorted(left)
        )
    return dict(sites)
