"""Constant initializers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._initializers.arguments import DType, as_dtype, number, snapshot
from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import is_traced


@value
class Constant(Initializer):
    fill: Any

    any_dtype = True

    def program(self, request: Request) -> Program:
        request.need_broadcast(self.fill, request.factor)
        fill = self.fill
        if request.is_scaled:
            fill = fill * request.factor
        if not is_traced(fill):
            fill = self._rounded(np.asarray(fill), request.dtype)
        return Program.of(_fill, fill, random=False, shape=request.shape, dtype=request.dtype)

    def _rounded(self, exact: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if exact.dtype == dtype:
            return exact
        kept = exact if dtype.kind == "c" else exact.real
        with np.errstate(all="ignore"):
            rounded = kept.astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            overflows = np.any(np.isfinite(rounded) != np.isfinite(exact))
            # The smallest dtypes have no infinity, and saturate.
            overflows |= np.any(np.isfinite(exact) & (abs(exact) / 2 > float(jnp.finfo(dtype).max)))
            vanishes = np.any(exact != 0) and not np.any(rounded != 0)
            lost = overflows or vanishes or (dtype.kind != "c" and np.any(exact.imag != 0))
        else:
            lost = np.any(rounded.astype(exact.dtype) != exact)
        if lost:
            raise ValueError(f"{dtype} cannot hold {self}. Use a wider dtype.")
        return rounded

    @property
    def entrywise(self) -> bool:
        return not self.array_rank

    def __repr__(self) -> str:
        if self.call is not None and self.call.name in ("zeros", "ones"):
            return self.call.name
        return super().__repr__()


def _fill(_: None, fill: Array, *, shape: Shape, dtype: np.dtype) -> Array:
    return jnp.full(shape, fill, dtype)


@register("constant")
def constant(value: Any, dtype: DType = None) -> Initializer:
    """Fill with a value.

    Args:
        value: A number, or an array that broadcasts to the shape.
        dtype: The dtype for calls that name none. It may be an integer type.

    Example:
        >>> jaxinit.constant([1, 2])(jax.random.key(0), (2, 2)).tolist()
        [[1.0, 2.0], [1.0, 2.0]]
    """
    fill = snapshot(value)
    if not is_traced(fill) and np.asarray(fill).dtype.kind in "OUS":
        fill = number("value", value, infinite=True)
    return Constant(fill, dtype=as_dtype(dtype, inexact=False))


@register("zeros", "zeros_init")
def zeros_init() -> Initializer:
    """Return `zeros`, as Flax's function of this name does.

    Example:
        >>> jaxinit.zeros_init()(jax.random.key(0), (2,)).tolist()
        [0.0, 0.0]
    """
    return Constant(0.0)


@register("ones", "ones_init")
def ones_init() -> Initializer:
    """Return `ones`, as Flax's function of this name does.

    Example:
        >>> jaxinit.ones_init() == jaxinit.ones
        True
    """
    return Constant(1.0)


zeros = zeros_init()
ones = ones_init()
