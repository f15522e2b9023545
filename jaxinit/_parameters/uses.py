"""From the ways in which a forward pass uses a parameter to its `Parameter`."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

from jaxinit._base.compat import JaxprEqn
from jaxinit._base.layout import Layout
from jaxinit._base.types import LayerKind, Shape
from jaxinit._parameters.axis_map import AxisMap, Factor, Taken
from jaxinit._parameters.parameter import KERNELS, Parameter, Stacks

Purpose: TypeAlias = Literal["in", "out", "batch", "tap"]


@dataclasses.dataclass(eq=False)
class Use:
    """One use of a parameter.

    Attributes:
        index: The parameter's.
        layout: Its role and its fans, and a convolution's settings. It has no axes yet.
        purposes: What each axis of `axes` is for. Only kernels and embeddings have them.
        source: The same object for kernels that read the same input.
        summed_with: An earlier use of another slice of this kernel, to whose result it is added.
        kernel: The use to which a bias or a weight norm's scale belongs.
        is_normalized: Whether a kernel is divided by a norm of its own first.
        bias: A kernel's or a norm's, if that is added to its whole result and to nothing else.
        equation: Where it happens; for a norm, where the normalized signal is complete.
        unit_axis: The axis of that equation's result along which a layer's outputs lie.
    """

    index: int
    kind: LayerKind
    layout: Layout
    axes: AxisMap
    purposes: tuple[Purpose, ...] = ()
    source: object = None
    summed_with: "Use | None" = None
    kernel: "Use | None" = None
    is_normalized: bool = False
    bias: "Use | None" = None
    equation: JaxprEqn | None = None
    unit_axis: int = -1

    @property
    def first_of_sum(self) -> "Use":
        use = self
        while use.summed_with:
            use = use.summed_with
        return use


def with_uses(
    parameters: Sequence[Parameter], uses: Iterable[Use], doubts: Mapping[int, str]
) -> list[Parameter]:
    """Describe each parameter that no table settles by its uses."""
    by_index = defaultdict(list)
    for use in uses:
        by_index[use.index].append(use)
    read = {}
    for p in parameters:
        if p.source != "known" or p.is_overridden:
            read[p.path] = _adopted(p, _read(p, by_index[p.index], doubts.get(p.index)))
        if len(p.stacks) > 1 and by_index[p.index] and read.get(p.path, p).source == "known":
            taken = by_index[p.index][-1].axes.taken
            read[p.path] = read.get(p.path, p).stacked_along(
                [f.axis for how, f in taken if how is Taken.SCANNED and f.axis >= 0]
            )
    weights = {p.index: read.get(p.path, p) for p in parameters}
    for path, p in read.items():
        for use in by_index[p.index]:
            if use.kernel and p.source == "read" and p.role == use.layout.role:
                read[path] = _attached(p, use, use.kernel, weights[use.kernel.index])
                break
    return [read.get(p.path, p) for p in parameters]


def _attached(p: Parameter, use: Use, used: Use, kernel: Parameter) -> Parameter:
    if p.role == "bias":
        if kernel.role == "embedding":  # a tied readout's bias
            return p.beside(_layout(kernel.shape, [used], ())[0])
        return p.beside(kernel.layout)
    # The kernel's stored axes, in the order in which the scale stores them.
    pairs = [*zip(use.axes.factors, used.axes.factors, strict=False)]
    pairs += [((a,), (b,)) for (_, a), (_, b) in zip(use.axes.taken, used.axes.taken, strict=False)]
    kept = sorted(
        (a.axis, b.axis)
        for own, its in pairs
        for a in own
        for b in its
        if min(a.axis, b.axis) >= 0 and a.size > 1
    )
    return dataclasses.replace(
        p, normalizes=(kernel.path, tuple(dict.fromkeys(b for _, b in kept)))
    )


def _adopted(known: Parameter, read: Parameter) -> Parameter:
    """A subclass keeps its parent's table, which knows more, unless its own use is another."""
    if known.source != "known":
        return read
    role = "kernel" if known.role in KERNELS else known.role
    fans = [(p.fan_in, (p.fan_out or 0) * p.layout.gates) for p in (known, read)]
    if read.role == "other" or (read.role == role and (role != "kernel" or fans[0] == fans[1])):
        return dataclasses.replace(
            known, layout=known.layout.changed(offset=read.layout.offset), is_overridden=False
        )
    return read


def _read(p: Parameter, uses: list[Use], doubt: str | None) -> Parameter:
    for weak in ("other", "position"):  # a clearer use explains these
        uses = [use for use in uses if use.layout.role != weak] or uses
    uses = [use for use in uses if use.layout.role == "embedding"] or uses  # it may be tied
    roles = sorted({use.layout.role for use in uses})
    if not uses:
        doubt = doubt or "the forward pass does not use it"
    elif len(roles) > 1:
        doubt = f"it is used as a {roles[0]} and as a {roles[1]}"
    elif roles[0] not in ("other", "position", "kernel"):
        doubt = None
    if doubt is None:
        try:
            layout, stack = _layout(p.shape, uses, (*p.stacks, p.stack_hint))
        except ValueError as error:
            doubt = str(error)
        else:
            if not stack and not uses[0].purposes and p.stacks[0]:  # a vector under `vmap`
                layout, stack = layout.changed(shape=p.layer_shape), p.stacks[0]
            kind = "custom" if layout.role in ("other", "position") else uses[0].kind
            return dataclasses.replace(
                p, layer=kind, layout=layout, stacks=(stack,), source="read", note="", kernel=None,
                gates=(), layer_gates=(), part="", is_overridden=False,
            )  # fmt: skip
    layout = Layout("other").resolved(p.layer_shape)
    return dataclasses.replace(p, layout=layout, source="unread", note=doubt)


def _layout(shape: Shape, uses: Sequence[Use], likely: Stacks) -> tuple[Layout, tuple[int, ...]]:
    """One layer's layout, and the stack's axes. A `vmap` leaves no trace, but may be `likely`."""
    first, (fan_in, fan_out, slices_are) = uses[0], _fans(uses)
    found: dict[int, list[tuple[Factor, str]]] = defaultdict(list)
    for own, purpose in itertools.zip_longest(first.axes.factors, first.purposes, fillvalue="tap"):
        for factor in own:
            found[factor.axis].append((factor, purpose))  # type: ignore[union-attr,arg-type]
    for how, factor in first.axes.taken:
        picked = "in" if first.layout.role == "embedding" else "batch"
        purpose = {Taken.SCANNED: "stack", Taken.SLICED: slices_are, Taken.PICKED: picked}[how]
        found[factor.axis].append((factor, purpose))

    purposes_of = [{purpose for _, purpose in found[axis]} for axis in range(len(shape))]
    for mapped in (
        likely
        if first.layout.groups == 1 and first.purposes and {"stack"} not in purposes_of
        else ()
    ):
        keeps_outputs = any(
            own == {"out"} for axis, own in enumerate(purposes_of) if axis not in mapped
        )
        if (
            mapped
            and keeps_outputs
            and all(purposes_of[axis] in ({"out"}, {"batch"}) for axis in mapped)
        ):
            for axis in mapped:
                fan_out = fan_out and (
                    fan_out / shape[axis] if purposes_of[axis] == {"out"} else fan_out
                )
                found[axis] = [(factor, "stack") for factor, _ in found[axis]]
            break

    stack, parts = [], []  # an axis that serves two purposes is seen as several
    for axis, size in enumerate(shape):
        factors = sorted(found[axis], key=lambda pair: -pair[0].step)
        purposes = {purpose for _, purpose in factors}
        if purposes == {"stack"}:
            stack.append(axis)
        elif len(purposes) <= 1 or not first.purposes:
            parts.append((size, min(purposes, default="")))
        elif (
            math.prod(f.size * f.shards for f, _ in factors) == size
            and not first.axes.slices[1:]
            and all(f.is_whole for f, _ in factors)
        ):
            parts += [(f.size * f.shards, "batch" if p == "stack" else p) for f, p in factors]
        else:
            raise ValueError("one of its axes is cut into parts that serve different purposes")
    sizes, layout = tuple(size for size, _ in parts), first.layout
    if first.purposes:
        named = {
            n: [i for i, (_, p) in enumerate(parts) if p == n] for n in ("in", "out", "batch", "")
        }
        for axis in named[""]:  # a reshape lost track of an axis of size 1
            lacking = [name for name in ("in", "out") if not named[name]]
            if lacking or first.kind in ("dense", "embed"):
                named[(*lacking, "batch")[0]].append(axis)
        layout = layout.changed(
            in_axis=named["in"], out_axis=named["out"], batch_axis=named["batch"]
        )
    return layout.resolved(sizes).changed(fan_in=fan_in, fan_out=fan_out), tuple(stack)


def _fans(uses: Sequence[Use]) -> tuple[float | None, float | None, str]:
    """The fans that all the uses agree on, and the purpose of an axis with one index in each use.

    Slices of a kernel that read one input share its fan-out; slices whose results are added share
    their fan-in.
    """
    outputs, inputs = defaultdict[object, dict](dict), defaultdict[object, dict](dict)
    for use in uses:
        outputs[use.source or use][use.axes.slices] = use.layout.fan_out
        inputs[use.first_of_sum][use.axes.slices] = use.layout.fan_in
    if uses[0].layout.fan_in is None:
        return None, None, "stack"
    fans_in, fans_out = (
        sorted({sum(s.values()) for s in side.values()}) for side in (inputs, outputs)
    )
    is_sliced = len({use.axes.slices for use in uses}) > 1
    if len(fans_in) > 1 or (len(fans_out) > 1 and not is_sliced):
        name, fans = ("fan-in", fans_in) if len(fans_in) > 1 else ("fan-out", fans_out)
        raise ValueError(f"its uses disagree: one has a {name} of {fans[0]}, and one of {fans[1]}")
    shared = [
        name
        for name, side in (("out", outputs), ("in", inputs))
        if any(len(s) > 1 for s in side.values())
    ]
    return fans_in[0], fans_out[0] if len(fans_out) == 1 else None, [*shared, "stack"][0]
