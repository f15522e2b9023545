"""Upsampling convolutions that start with no checkerboard."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinit._base.arguments import as_dtype, for_each_axis, integers, literal
from jaxinit._base.types import Axes
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.registry import InitializerLike, as_initializer, register
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import Structured, rearranged
from jaxinit._sampling.program import Program

IcnrLayout = Literal["pixel_shuffle", "depth_to_space", "conv_transpose", "transpose_kernel"]


@dataclasses.dataclass(frozen=True, eq=False)
class Icnr(Structured):
    factor: tuple[int, ...]
    base: NamedInitializer
    layout: IcnrLayout | None

    def matrix_program(self, request: Request) -> Program:
        request.need_rank(3, "(*taps, inputs, outputs)")
        shape, layout = request.shape, request.layout
        factors = for_each_axis("factor", self.factor, len(shape) - 2)
        if layout and layout.transposed:
            if factors != for_each_axis("strides", layout.input_dilation, len(factors)):
                raise ValueError(
                    f"{request.who} needs the layer's strides, {layout.input_dilation}, as factor."
                )
            return self._transposed(request, factors, layout.mirrored)
        if self.layout == "transpose_kernel":
            order = (*range(len(factors)), len(shape) - 1, len(shape) - 2)
            swapped = dataclasses.replace(request, shape=tuple(shape[axis] for axis in order))
            return rearranged(self._transposed(swapped, factors, True), shape, order)
        if self.layout == "conv_transpose":
            return self._transposed(request, factors, False)
        copies = math.prod(factors)
        if shape[-1] % copies:
            raise ValueError(
                f"{request.who} needs outputs that {copies} divides, got {shape[-1]}. "
                "For a transposed "
                "convolution, pass layout='conv_transpose' or 'transpose_kernel'."
            )
        base = self.base.plan(request.resized(len(shape) - 1, shape[-1] // copies))
        tiled = self.layout == "depth_to_space"
        return Program.of(_copy_outputs, base, random=base.random, copies=copies, tiled=tiled)

    def _transposed(self, request: Request, factors: tuple[int, ...], mirrored: bool) -> Program:
        taps, margins = [], []
        for size, factor in zip(request.shape, factors, strict=False):
            if size < factor:
                raise ValueError(
                    f"{request.who} needs a kernel size of {factor} or more, got {size}."
                )
            # Under SAME padding, the taps through which one input reaches one whole output block
            # start here. The taps of a part of a block stay 0.
            before = ((size + factor - 1) // 2 + 1) % factor
            count, after = divmod(size - before, factor)
            taps.append(count)
            margins.append((after, before) if mirrored else (before, after))
        small = dataclasses.replace(request, shape=(*taps, *request.shape[-2:]), layout=None)
        base = self.base.plan(small)
        return Program.of(
            _copy_taps, base, random=base.random, factors=factors, margins=tuple(margins)
        )


def _copy_outputs(key: Array, base: Program, *, copies: int, tiled: bool) -> Array:
    values = base(key)
    return jnp.tile(values, copies) if tiled else jnp.repeat(values, copies, axis=-1)


def _copy_taps(
    key: Array, base: Program, *, factors: tuple[int, ...], margins: tuple[tuple[int, int], ...]
) -> Array:
    values = base(key)
    for axis, factor in enumerate(factors):
        values = jnp.repeat(values, factor, axis=axis)
    return jnp.pad(values, (*margins, (0, 0), (0, 0)))


@register("icnr")
def icnr(
    factor: Axes,
    base: InitializerLike = "he_normal",
    *,
    layout: IcnrLayout | None = None,
    dtype: DTypeLike | None = None,
) -> NamedInitializer:
    """Make an upsampling layer start as a convolution and a nearest-neighbour resize.

    Its first output is then constant within each block, with no checkerboard.

    Args:
        factor: The upsampling factor, or one for each spatial axis.
        base: The initializer of that smaller convolution.
        layout: For a convolution before a shuffle, "pixel_shuffle" (PyTorch's channel order,
            c·r² + offset, and the default) or "depth_to_space" (TensorFlow's, offset·C + c). For a
            `ConvTranspose`, "conv_transpose", or "transpose_kernel" if it sets that. A rule
            knows a `ConvTranspose`.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> w = jaxinit.icnr(2, jaxinit.he_normal())(jax.random.key(0), (3, 3, 8, 12))
        >>> bool((w[..., 0] == w[..., 3]).all())
        True

    Reference: [Aitken et al., 2017](https://arxiv.org/abs/1707.02937).
    """
    base = as_initializer("base", base)
    layout = None if layout is None else literal("layout", layout, IcnrLayout)
    recipe = Icnr(integers("factor", factor, 1), base, layout)
    return NamedInitializer(recipe, base.dtype if dtype is None else as_dtype(dtype))
