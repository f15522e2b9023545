"""Reductions of activations and weights. The jitted ones compile once for each shape."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxinit._base.compat import compiler_options
from jaxinit._base.types import Leaf, Shape

_SAMPLE_ROWS, _SAMPLE_TOKENS, _SAMPLE_UNITS = 256, 16, 256
_FIRST_STEP = 0.01  # of an ordinary weight's size


def quickly_jitted(
    *static: str, **options: object
) -> Callable[[Callable[..., Leaf]], Callable[..., Leaf]]:
    """`jax.jit` for a call from outside any trace, with the options chosen at its first use."""

    def decorate(function: Callable[..., Leaf]) -> Callable[..., Leaf]:
        @functools.cache
        def jitted() -> Callable[..., Leaf]:
            chosen = compiler_options() and compiler_options() | options  # all are for the CPU
            return jax.jit(function, static_argnames=static, compiler_options=chosen)

        return lambda *args, **kwargs: jitted()(*args, **kwargs)

    return decorate


def wide(x: Leaf) -> Array:
    return jnp.asarray(x).astype(np.complex64 if x.dtype.kind == "c" else np.float32)


@jax.jit
def moments(x: Leaf) -> Array:
    """The mean and the std."""
    x = wide(x)
    return jnp.stack([x.mean().real, x.std()])


def _grid(shape: Shape, unit_axis: int) -> tuple[Shape, Shape]:
    """An output's size as (batch, tokens, units), and the strides that thin it to a sample."""
    others = list(shape or (1,))
    units = others.pop(unit_axis if len(shape) > 1 else 0)
    batch, tokens = math.prod(others[:1]), math.prod(others[1:])
    limits = _SAMPLE_ROWS // min(tokens, _SAMPLE_TOKENS), _SAMPLE_TOKENS, _SAMPLE_UNITS
    sizes = batch, tokens, units
    # An odd stride does not keep to one column of an image, or to one head.
    return sizes, tuple(-(-n // most) | 1 for n, most in zip(sizes, limits, strict=True))


def sample_shape(shape: Shape, unit_axis: int) -> Shape:
    return tuple(-(-size // stride) for size, stride in zip(*_grid(shape, unit_axis), strict=True))


def sample(x: Array, unit_axis: int) -> Array:
    """Evenly spaced entries of an output, as (batch, tokens, units)."""
    sizes, strides = _grid(x.shape, unit_axis)

    def thinned(x: Array) -> Array:
        grid = (jnp.moveaxis(x, unit_axis, -1) if x.ndim > 1 else x).reshape(sizes)
        return lax.slice(grid, (0, 0, 0), sizes, strides).real.astype(np.float32)

    return _gathered(thinned, x)


def first_entries(x: Array, shape: Shape) -> Array:
    return _gathered(lambda x: lax.slice(x, (0,) * x.ndim, shape), x)


def _gathered(part: Callable[[Array], Array], x: Array) -> Array:
    """A small part of an array, which need not divide among the devices of an explicit mesh."""
    mesh = jax.typeof(x).sharding.mesh
    if not mesh.explicit_axes:
        return part(x)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(part, out_sharding=PartitionSpec())(x)


class Variety(NamedTuple):
    """The shares of a sample, and its stds along each axis over its root mean square."""

    dead: float
    saturated: float
    batch: float
    tokens: float
    units: float


@quickly_jitted(xla_backend_optimization_level=0)  # samples are small
def variety(x: Array, edge: float) -> Array:
    """`Variety`'s fields along a last axis, for samples with any leading axes."""
    grid = (-3, -2, -1)
    dead = (x.max((-3, -2)) <= edge).mean(-1, dtype=np.float32)
    saturated = (abs(x) > edge).mean(grid, dtype=np.float32)
    x = x / jnp.maximum(abs(x).max(grid, keepdims=True), np.finfo(np.float32).tiny)
    # Units that differ only by their biases are alike.
    units = x - x.mean((-3, -2), keepdims=True) if x.shape[-3] * x.shape[-2] > 1 else x
    variances = x.var(-3), x.var(-2), units.var(-1)
    spreads = [jnp.sqrt(each.mean((-2, -1)) / (x**2).mean(grid)) for each in variances]
    return jnp.stack([dead, saturated, *spreads], -1)


def _within(x: Array, stack: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis not in stack)


@quickly_jitted("stack")
def stacked_moments(x: Array, stack: tuple[int, ...]) -> tuple[Array, Array]:
    """The mean and the std of each layer of a stack."""
    return wide(x).mean(_within(x, stack)).real, wide(x).std(_within(x, stack))


@quickly_jitted("kept")
def is_zero(weight: Array, kept: tuple[int, ...]) -> Array:
    return (weight == 0).all(_within(weight, kept), keepdims=True)


@quickly_jitted()
def stepped(weight: Array, gradient: Array, is_zero: Array, fan_in: float) -> Array:
    """The weight with each zero layer of it moved a little, as by a first step of Adam."""
    step = jnp.sign(wide(gradient)) * (-_FIRST_STEP * fan_in**-0.5)
    return jnp.where(is_zero, step.astype(weight.dtype), weight)
