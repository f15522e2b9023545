"""Kernels that interpolate linearly."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinit._base.arguments import (
    IN_AXIS,
    OUT_AXIS,
    Default,
    any_given,
    as_dtype,
    axis_in,
    flag,
    for_each_axis,
    integer,
    integers,
    is_sequence,
    one_axis,
)
from jaxinit._base.types import Axes, Shape
from jaxinit._initializers.affine import affine
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.identity import routed
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import Structured
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import wide

_TWO_AXES = Default(2)


def _separable(request: Request, taps: dict[int, np.ndarray]) -> Program:
    """The outer product of each spatial axis's taps, in every channel pair."""
    product = np.ones((1,) * len(request.shape))
    for axis, weights in taps.items():
        product = product * np.expand_dims(weights, [a for a in range(product.ndim) if a != axis])
    standard = Program.of(
        _spread, product.astype(jnp.finfo(wide(request.dtype)).dtype), random=False,
        shape=request.shape,
    )  # fmt: skip
    peak = product.max()
    return affine(request, standard, scale=1.0, low=0.0, high=peak, spread=peak, bounded=False)


def _spread(_: None, taps: Array, *, shape: Shape) -> Array:
    return jnp.broadcast_to(taps, shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Bilinear(Structured):
    stride: tuple[int, ...] | None
    channels: tuple[int, int] | None  # the axes of the inputs and outputs, if not the layer's

    def program(self, request: Request) -> Program:
        return self.matrix_program(request) if self.channels else super().program(request)

    def matrix_program(self, request: Request) -> Program:
        request.need_rank(3, "(*taps, inputs, outputs)")
        shape, layout = request.shape, request.layout
        in_axis, out_axis = self.channels or (-2, -1)
        channels = axis_in("in_axis", in_axis, shape), axis_in("out_axis", out_axis, shape)
        if channels[0] == channels[1]:
            raise ValueError(
                f"{request.who} needs in_axis and out_axis to differ, on shape {shape}."
            )
        spatial = [axis for axis in range(len(shape)) if axis not in channels]
        natural = tuple((shape[axis] + 1) // 2 for axis in spatial)
        strides = self.stride or (layout.input_dilation if layout else natural)
        taps = {}
        for axis, stride in zip(
            spatial, for_each_axis("stride", strides, len(spatial)), strict=True
        ):
            size = shape[axis]
            if size not in (2 * stride - 1, 2 * stride):
                raise ValueError(
                    f"bilinear(stride={stride}) needs a kernel size of {2 * stride - 1} or "
                    f"{2 * stride} on axis {axis}, got {size}.\nUse **jaxinit.bilinear_upsampling"
                    f"({stride}) to set the size, strides and padding together."
                )
            taps[axis] = 1 - abs(np.arange(size) - (size - 1) / 2) / stride
        if layout and set(layout.kernel_dilation) != {1}:
            raise ValueError(f"A dilated kernel cannot interpolate, got {layout.kernel_dilation}.")
        if layout and not layout.centred:
            raise ValueError(
                f"With a kernel size of {tuple(shape[axis] for axis in spatial)} and strides of "
                f"{strides}, the layer's padding puts the output half a pixel off. Use "
                f"**jaxinit.bilinear_upsampling({strides}), or pad both sides equally."
            )
        weights = _separable(request, taps)
        return routed(request, weights, layout.groups if layout else 1, wrap=True, axes=channels)


@dataclasses.dataclass(frozen=True, eq=False)
class BilinearFiller(Structured):
    mirror: bool

    def matrix_program(self, request: Request) -> Program:
        request.need_rank(3, "(*taps, inputs, outputs)")
        taps = {}
        for axis, size in enumerate(request.shape[:-2]):
            factor = (size + 1) // 2
            centre = (2 * factor - 1 - factor % 2) / (2 * factor)
            weights = 1 - abs(np.arange(size) / factor - centre)
            taps[axis] = weights[::-1] if self.mirror else weights
        return _separable(request, taps)


@register("bilinear")
def bilinear(
    stride: Axes | None = None,
    *,
    in_axis: int = IN_AXIS,
    out_axis: int = OUT_AXIS,
    dtype: DTypeLike | None = None,
) -> NamedInitializer:
    """Make a transposed convolution interpolate linearly, keeping its channels apart.

    On an axis of size k and stride s, tap i is 1 − |i − (k − 1)/2| / s, and k must be 2s or
    2s − 1. Output channel o reads input o mod (inputs) of its group.

    Args:
        stride: One stride, or one for each spatial axis. Left out, it is the layer's under a
            rule, and otherwise ⌈k/2⌉.
        in_axis: The axis of the input channels: −1 with `transpose_kernel=True`.
        out_axis: That of the output channels: −2 with `transpose_kernel=True`.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.bilinear()(jax.random.key(0), (4, 1, 1)).ravel().tolist()
        [0.25, 0.75, 0.75, 0.25]

    Reference: [Long et al., 2015](https://arxiv.org/abs/1411.4038).
    """
    channels = one_axis("in_axis", in_axis), one_axis("out_axis", out_axis)
    strides = None if stride is None else integers("stride", stride, 1)
    recipe = Bilinear(strides, channels if any_given(in_axis, out_axis) else None)
    return NamedInitializer(recipe, as_dtype(dtype))


def bilinear_upsampling(factor: int | Sequence[int], ndim: int = _TWO_AXES) -> dict[str, Any]:
    """Return the arguments that make a `ConvTranspose` equal `jax.image.resize(..., "linear")`.

    They suit linen and nnx. Zero padding darkens the outer factor // 2 pixels; to avoid that, pad
    the input by its edge and crop the output.

    Args:
        factor: One factor, or one for each spatial axis.
        ndim: The number of spatial axes, if there is one factor.

    Returns:
        The keywords for a `ConvTranspose`.

    Examples:
        >>> import flax.linen as nn
        >>> layer = nn.ConvTranspose(1, **jaxinit.bilinear_upsampling(2, ndim=1))
        >>> x = jnp.array([[0.0], [4.0], [8.0]])
        >>> layer.init_with_output(jax.random.key(0), x)[0][1:-1, 0].tolist()
        [1.0, 3.0, 5.0, 7.0]
    """
    factors = integers("factor", factor, 1)
    count = len(factors) if is_sequence(factor) and not any_given(ndim) else ndim
    strides = for_each_axis("factor", factors, integer("ndim", count, 1))
    return {
        "kernel_size": tuple(2 * stride - stride % 2 for stride in strides),
        "strides": strides,
        "padding": "SAME",
        "transpose_kernel": False,
        "use_bias": False,
        "kernel_init": bilinear(strides),
    }


@register("bilinear_filler")
def bilinear_filler(*, mirror: bool = False, dtype: DTypeLike | None = None) -> NamedInitializer:
    """Fill every channel pair with the taps of BigDL's and Caffe's BilinearFiller.

    With f = ⌈k/2⌉ and c = (2f − 1 − f mod 2) / 2f, tap i is 1 − |i/f − c|. That is off-centre when
    k mod 4 is 2 or 3, and it sums the channels, so use it to reproduce those frameworks' models
    and `bilinear` for new ones.

    Args:
        mirror: Reverse the taps. Their layer is Flax's with `transpose_kernel=True`; this gives
            its output without that setting.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> (jaxinit.bilinear_filler()(jax.random.key(0), (3, 3, 1, 1))[..., 0, 0] * 16).tolist()
        [[1.0, 3.0, 3.0], [3.0, 9.0, 9.0], [3.0, 9.0, 9.0]]
    """
    return NamedInitializer(BilinearFiller(flag("mirror", mirror)), as_dtype(dtype))
