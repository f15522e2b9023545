"""The last step of every draw: shift, scale, hold inside the bounds, and round once."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.arguments import is_static
from jaxinit._base.compat import is_traced
from jaxinit._base.types import Number, Shape
from jaxinit._initializers.request import Request
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import namespace, round_down, spacing, wide


def together(request: Request, *values: Number) -> list[Number]:
    """Return the values with one shape and one type: NumPy's float64 unless one is a tracer."""
    arrays = [value for value in values if getattr(value, "ndim", 0)]
    request.need_broadcast(*arrays)
    if is_traced(*values):
        real = jnp.finfo(wide(request.dtype)).dtype
        # Under vmap on an explicit mesh, all must be batched alike. This is 0 unless one is NaN.
        zero = sum((value != value).any().astype(real) for value in values if is_traced(value))
        return list(jnp.broadcast_arrays(*(jnp.asarray(value, real) + zero for value in values)))
    return list(np.broadcast_arrays(*values)) if arrays else list(map(np.float64, values))


def affine(
    request: Request,
    standard: Callable[..., Array] | Program,
    *arguments: Number,
    scale: Number,
    low: Number,
    high: Number,
    spread: Number,
    shift: Number = 0.0,
    half_open: bool = False,
    bounded: bool = True,
) -> Program:
    """Return the program for `shift + scale * standard`, times the request's factor.

    Args:
        request: The array to draw.
        standard: `(key, shape, wide dtype, *arguments) -> array`, or a program that gives one.
        arguments: Numbers for `standard`.
        scale: Its multiplier.
        low: The least value that the dtype must hold; for complex values, the least part.
        high: The greatest.
        spread: The size of the differences that the dtype must be able to show.
        shift: Added after scaling.
        half_open: Whether `high` itself is excluded.
        bounded: Whether values must stay within `low` and `high`, even after rounding.
    """
    dtype = request.dtype
    factor, shift, scale, low, high, spread, *rest = together(
        request, request.factor, shift, scale, low, high, spread, *arguments
    )
    xp = namespace(factor)
    shift, scale, spread = shift * factor, scale * factor, abs(spread * factor)
    low, high = xp.minimum(low * factor, high * factor), xp.maximum(low * factor, high * factor)
    floor, ceiling = -round_down(-low, dtype), round_down(high, dtype, strictly=half_open)
    if xp is np:
        _check_fit(request, low, high, spread, floor > ceiling)
    # A spread of 0 asks for one value, which is rounded to its nearest neighbour.
    floor, ceiling = xp.where(floor > ceiling, low, floor), xp.where(floor > ceiling, high, ceiling)
    numbers = xp.stack([shift, scale, floor, ceiling, *rest]).astype(jnp.finfo(wide(dtype)).dtype)
    inner = standard if isinstance(standard, Program) else None
    return Program.of(
        _finish,
        numbers,
        inner,
        random=inner.random if inner else True,
        is_elementwise=not inner and numbers.ndim == 1 and is_static(request.shape),
        standard=None if inner else standard,
        bounded=bounded,
        shape=request.shape,
        dtype=dtype,
    )


def _check_fit(request: Request, low: Number, high: Number, spread: Number, empty: Number) -> None:
    dtype = request.dtype
    info = jnp.finfo(dtype)
    largest = float(info.max)
    if np.any((low < float(info.min)) | (high > largest)):
        raise ValueError(
            f"{request.who} overflows {dtype}: it spans [{low.min():.4g}, {high.max():.4g}], "
            "and the "
            f"largest {dtype} is {largest:.4g}. Use a wider dtype or a smaller scale."
        )
    if np.any(high / 2 - low / 2 > float(jnp.finfo(wide(dtype)).max) / 2):
        raise ValueError(
            f"{request.who} overflows {dtype}: its range is too wide. Use a smaller scale."
        )
    # The dtype is at its finest at the point nearest 0.
    gap = spacing(np.clip(0, low, high), dtype)
    if np.any((spread > 0) & ((spread < gap) | empty)):
        raise ValueError(
            f"{request.who} is too fine for {dtype}: its spread is {spread[spread > 0].min():.3g}, "
            "where "
            f"{dtype}'s values are {gap.max():.3g} apart. Use a wider dtype or a larger scale."
        )


def _finish(
    key: Array,
    numbers: Array,
    inner: Program | None,
    *,
    standard: Callable[..., Array],
    bounded: bool,
    shape: Shape,
    dtype: np.dtype,
) -> Array:
    shift, scale, floor, ceiling, *arguments = (
        lax.broadcast_to_rank(number, len(shape)) if number.ndim else number
        for number in lax.unstack(numbers)
    )
    values = inner(key) if inner else standard(key, shape, wide(dtype), *arguments)
    if dtype.kind == "c":
        return values.astype(dtype) * scale.astype(dtype) + shift.astype(dtype)
    values = lax.add(lax.mul(values, scale), shift)
    return (_clip(values, floor, ceiling) if bounded else values).astype(dtype)


def _clip(values: Array, floor: Array, ceiling: Array) -> Array:
    # Not `min` and `max`, which halve the derivative on a bound, where a scale of 0 puts all.
    for beyond, bound in ((lax.lt, floor), (lax.gt, ceiling)):
        values = jnp.where(beyond(values, bound), bound, values)
    return values


def multiplied(inner: Program, request: Request) -> Program:
    """Apply the request's factor to values whose range is not known, and round them."""
    request.need_broadcast(request.factor)
    factor = request.factor if request.is_scaled else None
    return Program.of(_multiply, inner, factor, random=inner.random, dtype=request.dtype)


def _multiply(key: Array, inner: Program, factor: Array | None, *, dtype: np.dtype) -> Array:
    values = inner(key)
    if factor is not None:
        values = values * jnp.broadcast_to(factor, values.shape).astype(values.dtype)
    return values.astype(dtype)
