"""What an initializer is asked for: a shape, a dtype and, under a rule, what the layer knows."""

import dataclasses
import math

import numpy as np

from jaxinit._initializers.arguments import Number
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.rounding import is_traced


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How a layer uses one of its parameters. Axes count from the front of the requested shape.

    Attributes:
        fan_in: Inputs that feed one output, or None if that cannot be known.
        fan_out: Outputs that one input feeds, or None.
        in_axis: Axes of the inputs.
        out_axis: Axes of the outputs.
        batch_axis: Axes along which independent matrices lie.
        groups: A convolution's groups.
        upsampling: A convolution's input dilation, which is a transposed one's stride.
        transposed: Whether the layer is a transposed convolution.
        mirrored: Whether it reads the kernel back to front (`transpose_kernel=True`).
        flattened: Whether the layer hands its own initializer a flattened shape.
    """

    fan_in: float | None = None
    fan_out: float | None = None
    in_axis: tuple[int, ...] = ()
    out_axis: tuple[int, ...] = ()
    batch_axis: tuple[int, ...] = ()
    groups: int = 1
    upsampling: tuple[int, ...] = (1,)
    transposed: bool = False
    mirrored: bool = False
    flattened: bool = False

    def resized(self, axis: int, ratio: float) -> "Geometry":
        """The geometry after multiplying one axis's size by `ratio`."""
        if axis in self.in_axis and self.fan_in is not None:
            return dataclasses.replace(self, fan_in=self.fan_in * ratio)
        if axis in self.out_axis and self.fan_out is not None:
            return dataclasses.replace(self, fan_out=self.fan_out * ratio)
        return self


@dataclasses.dataclass(frozen=True)
class Request:
    """One array to draw. `factor` multiplies the values before they are rounded."""

    shape: Shape
    dtype: np.dtype
    layer: Geometry | None = None
    factor: Number = 1.0

    @property
    def is_scaled(self) -> bool:
        return is_traced(self.factor) or bool(np.any(self.factor != 1))

    def split(self, axis: int, count: int) -> "Request":
        """The request for one of `count` equal parts along an axis."""
        shape = (*self.shape[:axis], self.shape[axis] // count, *self.shape[axis + 1 :])
        layer = self.layer and self.layer.resized(axis, 1 / count)
        return dataclasses.replace(self, shape=shape, layer=layer)

    def size(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def need_rank(self, who: object, rank: int, layout: str) -> None:
        if len(self.shape) < rank:
            raise ValueError(f"{who} needs a shape {layout}, got {self.shape}.")

    def need_broadcast(self, *values: Number) -> None:
        for shape in map(np.shape, values):
            sizes = zip(reversed(shape), reversed(self.shape), strict=False)
            if len(shape) > len(self.shape) or any(got not in (1, size) for got, size in sizes):
                raise ValueError(
                    f"An array argument must broadcast to the shape {self.shape}, got {shape}."
                )
