"""Uniform initializers."""

import math

import jax
import numpy as np
from jax import Array

from jaxinit._initializers.affine import affine
from jaxinit._initializers.arguments import DType, Number, as_dtype, non_negative, number, violated
from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.laws import Elementwise, Law, Uniform, need_real
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._sampling import draws
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.program import Program

_DEFAULT_SCALE = 0.01


@value
class PlainUniform(Elementwise):
    low: Number
    high: Number

    def law(self, request: Request) -> Law:
        return Uniform(self.low, self.high)


@value
class UniformSum(Initializer):
    """U(±first) + U(±second): one bias that stands for another framework's two."""

    first: float
    second: float

    def program(self, request: Request) -> Program:
        need_real(self, request)
        limit = self.first + self.second
        return affine(
            self, request, _sum, self.first, self.second, scale=1.0, low=-limit, high=limit,
            spread=math.hypot(self.first, self.second) / math.sqrt(3),
        )  # fmt: skip

    @property
    def entrywise(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"uniform(±{self.first:.4g}) + uniform(±{self.second:.4g})"


def _sum(key: Array, shape: Shape, dtype: np.dtype, first: Array, second: Array) -> Array:
    u, v = (2 * draws.uniform(k, shape, dtype) - 1 for k in jax.random.split(key))
    return first * u + second * v


@register("uniform")
def uniform(
    scale: Number = _DEFAULT_SCALE,
    dtype: DType = None,
    *,
    minval: Number | None = None,
    maxval: Number | None = None,
) -> Initializer:
    """Draw uniformly from [0, scale), or from [minval, maxval).

    Args:
        scale: The upper bound of a range that starts at 0.
        dtype: The dtype for calls that name none.
        minval: The lower bound, 0 unless given. It needs `maxval`.
        maxval: The upper bound, in place of `scale`.

    Example:
        >>> w = jaxinit.uniform(minval=10, maxval=11)(jax.random.key(0), (1000,), "bfloat16")
        >>> float(w.min()), float(w.max())
        (10.0, 10.9375)
    """
    dtype = as_dtype(dtype, meant=f"uniform(minval={scale}, maxval={dtype})")
    if minval is None and maxval is None:
        hint = " For a range, write uniform(minval=..., maxval=...)."
        return PlainUniform(0.0, non_negative("scale", scale, hint), dtype=dtype)
    if maxval is None or violated(lambda s: s != _DEFAULT_SCALE, number("scale", scale)):
        raise ValueError(
            f"uniform takes either scale or a range, got scale={scale}, minval={minval} and "
            f"maxval={maxval}. Write uniform(minval=..., maxval=...)."
        )
    low, high = number("minval", 0 if minval is None else minval), number("maxval", maxval)
    if violated(lambda a, b: a >= b, low, high):
        raise ValueError(f"minval must be less than maxval, got minval={low} and maxval={high}.")
    return PlainUniform(low, high, dtype=dtype)
