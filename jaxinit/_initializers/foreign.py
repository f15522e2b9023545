"""Any JAX initializer, behind jaxinit's protocol."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._initializers.affine import multiplied
from jaxinit._initializers.arguments import as_dtype
from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.config import identity
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import through_matrix
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import wide


@value
class Foreign(Initializer):
    """A function `(key, shape, dtype) -> array`. `same_as` is what decides equality."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    same_as: Hashable

    any_dtype = True

    @classmethod
    def of(cls, function: Callable[..., Any], same_as: Hashable = None) -> "Foreign":
        """Wrap a function, keeping its own default dtype."""
        dtype = None
        with contextlib.suppress(KeyError, TypeError, ValueError):
            default = inspect.signature(function).parameters["dtype"].default
            if default is not inspect.Parameter.empty and default is not jnp.float_:
                dtype = as_dtype(default, inexact=False)
        return cls(function, same_as or identity(function), dtype=dtype)

    def program(self, request: Request) -> Program:
        if request.layer and request.layer.flattened:
            return through_matrix(request, self._program)
        return self._program(request)

    def _program(self, request: Request) -> Program:
        # Compiled for this very function: an equal call of its factory may have read other data.
        itself = Foreign(self.function, identity(self.function))
        shape, dtype = request.shape, request.dtype
        # JAX's samplers draw too few bits for a narrow dtype.
        drawn = wide(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype
        random = _inspect(itself, shape, drawn)
        drawn = drawn if random or request.is_scaled else dtype
        program = Program.of(_call, random=random, init=itself, shape=shape, dtype=drawn)
        return multiplied(program, request)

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


def _call(key: Array | None, *, init: Foreign, shape: Shape, dtype: np.dtype) -> Array:
    return jnp.asarray(init.function(key, shape, dtype)).astype(dtype)
