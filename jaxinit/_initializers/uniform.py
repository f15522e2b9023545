"""Uniform initializers."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import as_dtype, non_negative, number, positive, violated
from jaxinit._base.types import Number, Shape
from jaxinit._initializers.affine import affine, together
from jaxinit._initializers.base import Extent, NamedInitializer, Recipe
from jaxinit._initializers.laws import Law, Uniform
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._sampling import draws
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import namespace

_DEFAULT_SCALE = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class UniformSum(Recipe):
    """U(±first) + U(±second): one bias that stands for another framework's two."""

    first: float
    second: float

    def program(self, request: Request) -> Program:
        request.need_real()
        limit = self.first + self.second
        return affine(
            request, _sum, self.first, self.second, scale=1.0, low=-limit, high=limit,
            spread=math.hypot(self.first, self.second) / math.sqrt(3),
        )  # fmt: skip

    @property
    def extent(self) -> Extent:
        return Extent.STACK

    def __repr__(self) -> str:
        return f"uniform(±{self.first:.4g}) + uniform(±{self.second:.4g})"


def _sum(key: Array, shape: Shape, dtype: np.dtype, first: Array, second: Array) -> Array:
    u, v = (2 * draws.uniform(k, shape, dtype) - 1 for k in jax.random.split(key))
    return first * u + second * v


@dataclasses.dataclass(frozen=True, eq=False)
class LogUniform(Law):
    low: Number
    high: Number

    def draw(self, request: Request) -> Program:
        request.need_real()
        low, high = together(request, self.low, self.high)
        xp = namespace(low)
        return affine(
            request, _growth, xp.log(high) - xp.log(low), scale=low, low=low, high=high,
            spread=xp.minimum(low, (high - low) / math.sqrt(12)), half_open=True,
        )  # fmt: skip

    def density(self, x: np.ndarray) -> np.ndarray:
        return ((self.low <= x) & (x <= self.high)) / (x * math.log(self.high / self.low))

    def bounds(self) -> tuple[Number, Number]:
        return self.low, self.high


def _growth(key: Array, shape: Shape, dtype: np.dtype, log_ratio: Array) -> Array:
    return lax.exp(lax.mul(draws.uniform(key, shape, dtype), log_ratio))


@register("log_uniform")
def log_uniform(
    minval: ArrayLike, maxval: ArrayLike, *, dtype: DTypeLike | None = None
) -> NamedInitializer:
    """Draw from [minval, maxval) with a uniform logarithm, as for time steps and decay rates.

    Args:
        minval: The lower bound, above 0.
        maxval: The upper bound.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> w = jaxinit.log_uniform(1e-3, 1e-1)(jax.random.key(0), (10_000,))
        >>> print(f"{jnp.median(w):.3f}")
        0.010
    """
    low, high = positive("minval", minval), number("maxval", maxval)
    _need_order(low, high)
    return NamedInitializer(LogUniform(low, high), as_dtype(dtype))


def _need_order(low: Number, high: Number) -> None:
    if violated(lambda a, b: a >= b, low, high):
        raise ValueError(f"minval must be less than maxval, got minval={low} and maxval={high}.")


@register("uniform")
def uniform(
    scale: ArrayLike = _DEFAULT_SCALE,
    dtype: DTypeLike | None = None,
    *,
    minval: ArrayLike | None = None,
    maxval: ArrayLike | None = None,
) -> NamedInitializer:
    """Draw uniformly from [0, scale), or from [minval, maxval).

    Args:
        scale: The upper bound of a range that starts at 0.
        dtype: The dtype for calls that name none.
        minval: The lower bound, 0 unless given. It needs `maxval`.
        maxval: The upper bound, in place of `scale`.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> w = jaxinit.uniform(minval=10, maxval=11)(jax.random.key(0), (1000,), "bfloat16")
        >>> float(w.min()), float(w.max())
        (10.0, 10.9375)
    """
    dtype = as_dtype(dtype, meant=f"uniform(minval={scale}, maxval={dtype})")
    if minval is None and maxval is None:
        hint = " For a range, write uniform(minval=..., maxval=...)."
        return NamedInitializer(Uniform(0.0, non_negative("scale", scale, hint)), dtype)
    if maxval is None or violated(lambda s: s != _DEFAULT_SCALE, number("scale", scale)):
        raise ValueError(
            f"uniform takes either scale or a range, got scale={scale}, minval={minval} and "
            f"maxval={maxval}. Write uniform(minval=..., maxval=...)."
        )
    low, high = number("minval", 0 if minval is None else minval), number("maxval", maxval)
    _need_order(low, high)
    return NamedInitializer(Uniform(low, high), dtype)
