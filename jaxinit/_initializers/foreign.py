"""Any JAX initializer, behind jaxinit's protocol."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import through_matrix
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import is_traced, wide


@value
class Foreign(Initializer):
    """A function `(key, shape, dtype) -> array`. `same_as` is what decides equality."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    same_as: Hashable

    any_dtype = True

    def program(self, request: Request) -> Program:
        if request.layer and request.layer.flattened:
            return through_matrix(request, self._program)
        return self._program(request)

    def _program(self, request: Request) -> Program:
        factor = request.factor
        plain = not is_traced(factor) and np.all(factor == 1)
        drawn = request.dtype if plain else wide(request.dtype)
        return Program.of(
            _call,
            None if plain else factor,
            random=_inspect(self, request.shape, drawn),
            init=self,
            shape=request.shape,
            drawn=drawn,
            dtype=request.dtype,
        )

    def __repr__(self) -> str:
        if self.call is not None:
            return repr(self.call)
        name = getattr(self.function, "__qualname__", repr(self.function))
        return name.removesuffix(".<locals>.init")


@lru_cache(maxsize=1024)
def _inspect(init: Foreign, shape: Shape, dtype: np.dtype) -> bool:
    """Check what the function returns, and say whether it uses its key."""
    trace = jax.make_jaxpr(lambda key: init.function(key, shape, dtype), return_shape=True)
    closed, result = trace(jax.ShapeDtypeStruct((), jax.random.key_dtype()))
    if getattr(result, "shape", None) != shape:
        got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise ValueError(f"{init} must return an array of shape {shape}, got {got}.")
    (key,) = closed.jaxpr.invars
    return any(operand is key for equation in closed.jaxpr.eqns for operand in equation.invars)


def _call(
    key: Array | None, factor: Any, *, init: Foreign, shape: Shape, drawn: np.dtype, dtype: np.dtype
) -> Array:
    values = jax.numpy.asarray(init.function(key, shape, drawn))
    if factor is not None:
        values = values.astype(drawn) * jax.numpy.broadcast_to(factor, shape).astype(drawn)
    return values.astype(dtype)
