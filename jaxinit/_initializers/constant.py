"""Constant initializers."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import as_dtype, is_key_dtype, is_static, number, snapshot
from jaxinit._base.types import Number, PyTree, Shape
from jaxinit._initializers.base import Extent, NamedInitializer, Recipe, zeros_of
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._sampling.program import Program


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Recipe):
    fill: Number

    any_dtype = True

    def program(self, request: Request) -> Program:
        request.need_broadcast(self.fill, request.factor)
        fill = self.fill
        if request.is_scaled:
            fill = fill * request.factor
        if not isinstance(fill, Array):
            if is_key_dtype(request.dtype) or request.dtype == jax.dtypes.float0:
                if np.any(fill):
                    raise ValueError(f"{request.dtype} holds only zeros, not {request.who}.")
                return Program.of(zeros_of, random=False, shape=request.shape, dtype=request.dtype)
            fill = self._rounded(np.asarray(fill), request)
        return Program.of(
            _fill,
            fill,
            random=False,
            is_elementwise=not np.ndim(fill) and is_static(request.shape),
            shape=request.shape,
            dtype=request.dtype,
        )

    def _rounded(self, exact: np.ndarray, request: Request) -> np.ndarray:
        dtype = request.dtype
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
            raise ValueError(f"{dtype} cannot hold {request.who}. Use a wider dtype.")
        return rounded

    @property
    def extent(self) -> Extent:
        return Extent.STACK


def _fill(_: None, fill: Array, *, shape: Shape, dtype: np.dtype) -> Array:
    return jnp.full(shape, fill, dtype)


@register("constant")
def constant(
    value: ArrayLike | Sequence[PyTree], dtype: DTypeLike | None = None
) -> NamedInitializer:
    """Fill with a value.

    Args:
        value: A number, or an array that broadcasts to the shape.
        dtype: The dtype for calls that name none. It may be an integer type.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.constant([1, 2])(jax.random.key(0), (2, 2)).tolist()
        [[1.0, 2.0], [1.0, 2.0]]
    """
    fill = snapshot(value)
    if not isinstance(fill, Array) and np.asarray(fill).dtype.kind in "OUS":
        fill = number("value", value, infinite=True)
    return NamedInitializer(Constant(fill), as_dtype(dtype, inexact=False))


@register("zeros", "zeros_init")
def zeros_init() -> NamedInitializer:
    """Fill with zeros, in any dtype.

    `zeros` is the initializer itself. `zeros_init()` returns it, as in Flax.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.zeros(jax.random.key(0), (2,)).tolist()
        [0.0, 0.0]
    """
    return NamedInitializer(Constant(0.0))


@register("ones", "ones_init")
def ones_init() -> NamedInitializer:
    """Fill with ones, in any dtype.

    `ones` is the initializer itself. `ones_init()` returns it, as in Flax.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.ones_init() == jaxinit.ones
        True
    """
    return NamedInitializer(Constant(1.0))


zeros = zeros_init()
"""Fill with zeros, in any dtype. Pass it with no call, as in `bias_init=jaxinit.zeros`."""
ones = ones_init()
"""Fill with ones, in any dtype. Pass it with no call, as in `scale_init=jaxinit.ones`."""
