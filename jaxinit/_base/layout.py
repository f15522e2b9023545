"""The one record of how a layer uses a parameter, and the one formula for fans."""

import dataclasses
import math
from collections.abc import Iterable

from jaxinit._base.arguments import axes, axis_in, integer, integers, literal
from jaxinit._base.types import Role, Shape


@dataclasses.dataclass(frozen=True, init=False)
class Layout:
    """How a layer uses one parameter; see `register_layer`.

    Axes are those of one layer's parameter. Any axis that is not named is a receptive field. A bias
    takes its fans from the layer's kernel.

    Args:
        role: What the parameter is to its layer.
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those along which independent matrices lie.
        shape: Its shape in a single layer. In nnx, this is how a stack of layers is told apart.
        gates: How many gates are fused along `out_axis`.
        groups: A convolution's groups.
        stride: A convolution's strides, one for each spatial axis.
        input_dilation: Its input dilation, which is a transposed convolution's stride.
        kernel_dilation: Its kernel dilation.
        taps: The area of a receptive field that is folded into `in_axis`.
        flattened: Whether the layer hands its initializer (inputs, outputs) as two axes.
        transposed: Whether the layer is a transposed convolution, as the kind "conv_transpose" is.
        mirrored: Whether a transposed convolution reads the kernel back to front.
        centred: Whether its padding lines the kernel's centre up with its output.
        offset: What the layer adds to a scale before using it: 1 in a `1 + scale` norm.
        fan_in: The fan-in, where the axes do not give it.
        fan_out: The fan-out of one gate, likewise.

    Examples:
        >>> jaxinit.Layout("kernel", in_axis=1, out_axis=0).resolved((8, 4, 3)).fan_in
        12
    """

    role: Role
    in_axis: tuple[int, ...]
    out_axis: tuple[int, ...]
    batch_axis: tuple[int, ...]
    shape: Shape | None
    gates: int
    groups: int
    stride: tuple[int, ...]
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    taps: int
    flattened: bool
    transposed: bool
    mirrored: bool
    centred: bool
    offset: float
    fan_in: float | None
    fan_out: float | None

    def __init__(
        self, role: Role, *, in_axis: int | Iterable[int] = (), out_axis: int | Iterable[int] = (),
        batch_axis: int | Iterable[int] = (), shape: Iterable[int] | None = None, gates: int = 1,
        groups: int = 1, stride: int | Iterable[int] = 1, input_dilation: int | Iterable[int] = 1,
        kernel_dilation: int | Iterable[int] = 1, taps: int = 1, flattened: bool = False,
        transposed: bool = False, mirrored: bool = False, centred: bool = True, offset: float = 0.0,
        fan_in: float | None = None, fan_out: float | None = None,
    ) -> None:  # fmt: skip
        vars(self).update(
            role=literal("role", role, Role),
            in_axis=axes("in_axis", in_axis),
            out_axis=axes("out_axis", out_axis),
            batch_axis=axes("batch_axis", batch_axis),
            shape=None if shape is None else integers("shape", shape, 0),
            gates=integer("gates", gates, 1),
            groups=integer("groups", groups, 1),
            stride=integers("stride", stride, 1),
            input_dilation=integers("input_dilation", input_dilation, 1),
            kernel_dilation=integers("kernel_dilation", kernel_dilation, 1),
            taps=taps, flattened=flattened, transposed=transposed, mirrored=mirrored,
            centred=centred, offset=offset, fan_in=fan_in, fan_out=fan_out,
        )  # fmt: skip

    def changed(self, **fields: object) -> "Layout":
        """A copy with other fields, which are clean already."""
        copy = object.__new__(Layout)
        vars(copy).update(vars(self), **fields)
        return copy

    def resolved(self, shape: Shape) -> "Layout":
        """The layout for this shape: its axes count from the front, and its fans are known."""
        named = {
            name: tuple(axis_in(name, axis, shape) for axis in getattr(self, name))
            for name in ("in_axis", "out_axis", "batch_axis")
        }
        every = [axis for each in named.values() for axis in each]
        if len(set(every)) < len(every):
            raise ValueError(f"A layout must name each axis once, got {named} for shape {shape}.")
        layout = self.changed(shape=shape, **named)
        if layout.sizes is None:
            return layout
        area, inputs, outputs = layout.sizes
        spread, stride = (self.groups * math.prod(s) for s in (self.input_dilation, self.stride))
        return layout.changed(
            fan_in=self.fan_in or _ratio(area * inputs, spread),
            fan_out=self.fan_out or _ratio(area * outputs, stride),
        )

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        """A resolved kernel's area, its inputs over all groups, and its outputs in one gate."""
        shape, named = self.shape, self.in_axis + self.out_axis + self.batch_axis
        if shape is None or not named or self.role == "bias":
            return None
        area = math.prod(size for axis, size in enumerate(shape) if axis not in named)
        inputs, outputs = (math.prod(shape[a] for a in s) for s in (self.in_axis, self.out_axis))
        return area * self.taps, inputs // self.taps * self.groups, outputs // self.gates

    @property
    def gate_axis(self) -> int:
        """The axis along which the parts of a fused parameter lie."""
        return self.out_axis[-1] if self.out_axis else -1

    def resized(self, axis: int, ratio: float) -> "Layout":
        """The layout, for its fans, after multiplying one axis's size by `ratio`."""
        if axis in self.in_axis and self.fan_in is not None:
            return self.changed(fan_in=self.fan_in * ratio)
        if axis in self.out_axis and self.fan_out is not None:
            return self.changed(fan_out=self.fan_out * ratio)
        return self


def _ratio(top: int, bottom: int) -> float:
    return top // bottom if top % bottom == 0 else top / bottom
