"""What an initializer is asked for: a shape, a dtype and, under a rule, what the layer knows."""

import dataclasses
import math

import numpy as np

from jaxinit._base.compat import is_traced
from jaxinit._base.layout import Layout
from jaxinit._base.types import Leaf, Number, Shape


class UnknownLayoutError(ValueError):
    """An initializer needs to know more of how a layer uses the array."""


@dataclasses.dataclass(frozen=True)
class Request:
    """One array to draw.

    Attributes:
        layout: How a layer uses the array, resolved.
        factor: It multiplies the values before they are rounded.
        key: A key of the type that will draw it, for tracing a user's function.
        who: The initializer that an error names.
    """

    shape: Shape
    dtype: np.dtype
    layout: Layout | None = None
    factor: Number = 1.0
    key: Leaf = None
    who: object = None

    @property
    def is_scaled(self) -> bool:
        return is_traced(self.factor) or bool(np.any(self.factor != 1))

    def resized(self, axis: int, size: int) -> "Request":
        """The request with another size along one axis, and the fans that go with it."""
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        layout = self.layout and self.layout.resized(axis, size / self.shape[axis])
        return dataclasses.replace(self, shape=shape, layout=layout)

    def size(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def need_rank(self, rank: int, wanted: str) -> None:
        if len(self.shape) < rank:
            raise ValueError(f"{self.who} needs a shape {wanted}, got {self.shape}.")

    def need_real(self) -> None:
        if self.dtype.kind == "c":
            raise ValueError(
                f"{self.who} needs a real dtype, got {self.dtype}. "
                "For complex weights use normal, variance_scaling or orthogonal."
            )

    def need_broadcast(self, *values: Number) -> None:
        for shape in map(np.shape, values):
            sizes = zip(reversed(shape), reversed(self.shape), strict=False)
            if len(shape) > len(self.shape) or any(got not in (1, size) for got, size in sizes):
                raise ValueError(
                    f"An array argument must broadcast to the shape {self.shape}, got {shape}."
                )
