"""Standard draws in float32 or wider, each from the same uniform as `jax.random`'s."""

import math
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.types import Number, Shape
from jaxinit._sampling.bits import fused, random_bits
from jaxinit._sampling.quantiles import normal_quantile, two_sigma_quantile
from jaxinit._sampling.tails import tail_offset

COMPLEX_CUT = 2.0


@cache
def normal_reach(dtype: np.dtype) -> float:
    """How many σ from the mean the last draw of a plain normal lies."""
    from statistics import NormalDist

    return -NormalDist().inv_cdf(float(jnp.finfo(dtype).eps) / 4)


def _mantissa(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    info = jnp.finfo(dtype)
    bits = random_bits(key, info.bits, shape)
    return lax.shift_right_logical(bits, bits.dtype.type(info.bits - info.nmant))


def uniform(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Uniform on [0, 1)."""
    # The CPU converts signed integers in one instruction.
    draw = _mantissa(key, shape, dtype).astype(f"int{8 * dtype.itemsize}")
    return lax.mul(draw.astype(dtype), jnp.finfo(dtype).eps)


def normal(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """N(0, 1), real or complex."""
    if dtype.kind == "c":
        real, imaginary = (normal(k, shape, jnp.finfo(dtype).dtype) for k in jax.random.split(key))
        return lax.complex(real * math.sqrt(0.5), imaginary * math.sqrt(0.5))
    if dtype == np.float32:
        return normal_quantile(_mantissa(key, shape, dtype))
    steps = _mantissa(key, shape, dtype).astype(np.int64) * 4 + (1 - 2**53)
    return math.sqrt(2) * lax.erf_inv(steps.astype(dtype) * 2.0**-53)


def two_sigma(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """N(0, 1) cut at ±2."""
    if dtype == np.float32:
        return two_sigma_quantile(_mantissa(key, shape, dtype))
    return central_window(key, shape, dtype, -2.0, 2.0)


def central_window(key: Array, shape: Shape, dtype: np.dtype, a: Number, b: Number) -> Array:
    """N(0, 1) cut to a ≤ 0 ≤ b. An end draw can return a bound, however far away it is."""
    return jax.random.truncated_normal(fused(key, shape), a, b, shape, dtype)


def tail_window(key: Array, shape: Shape, dtype: np.dtype, edge: Array, *fit: Array) -> Array:
    """The signed offset from `edge` of N(0, 1) cut to a window beyond it, given `fit_tail`."""
    u = uniform(key, shape, dtype)
    mirrored = jnp.broadcast_to(jnp.signbit(edge), shape)
    # Mirrored, a draw of 0 would lie on the far bound, which may be infinite.
    outer = jnp.maximum(u, jnp.finfo(dtype).eps / 2)
    below, above = jnp.where(mirrored, 1 - outer, u), jnp.where(mirrored, outer, 1 - u)
    offset = tail_offset(below, above, *fit)
    return jnp.where(mirrored, -offset, offset)


def any_window(
    key: Array, shape: Shape, dtype: np.dtype, a: Array, b: Array, edge: Array, *fit: Array
) -> Array:
    """The offset from the window's point nearest 0, for bounds of both kinds or not yet known."""
    central = edge == 0
    a, b = jnp.where(central, a, -1), jnp.where(central, b, 1)
    return jnp.where(
        jnp.broadcast_to(central, shape),
        central_window(key, shape, dtype, a, b),
        tail_window(key, shape, dtype, edge, *fit),
    )


def _polar(
    key: Array, shape: Shape, dtype: np.dtype, squared_radius: Callable[[Array], Array]
) -> Array:
    u, turn = (uniform(k, shape, jnp.finfo(dtype).dtype) for k in jax.random.split(key))
    radius, angle = jnp.sqrt(squared_radius(u)), 2 * math.pi * turn
    return lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle))


def disk(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Uniform on the complex disk of variance 1."""
    return _polar(key, shape, dtype, lambda u: 2 * u)


def truncated_disk(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """The complex N(0, 1) cut at a modulus of `COMPLEX_CUT`."""
    return _polar(key, shape, dtype, lambda u: -jnp.log1p(u * math.expm1(-(COMPLEX_CUT**2))))
