"""Any JAX initializer, as a recipe.

A user's function is not a value: it may read a global or NumPy's generator. So it is traced afresh
for every draw, and only the program that it traces to is shared.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinit._base.arguments import as_dtype, is_key_dtype
from jaxinit._base.config import identity
from jaxinit._base.text import plain
from jaxinit._base.types import Leaf
from jaxinit._initializers.affine import multiplied
from jaxinit._initializers.base import NamedInitializer, Recipe
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import through_matrix
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import wide

if TYPE_CHECKING:
    from jaxinit._jaxpr.fingerprint import Shared


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign(Recipe):
    """A function `(key, shape, dtype) -> array`. `same_as` is what decides equality."""

    function: Callable[..., ArrayLike] = dataclasses.field(compare=False)
    same_as: Hashable

    any_dtype = True

    def program(self, request: Request) -> Program:
        if request.layout and request.layout.flattened:
            return through_matrix(request, self._program)
        return self._program(request)

    def user_functions(self) -> list[Callable[..., object]]:
        return [self.function]

    @cached_property
    def _jitted(self) -> Callable[..., ArrayLike] | None:
        """JAX's own initializers are values, unless they hold an array. Their traces are kept."""
        held = (cell.cell_contents for cell in getattr(self.function, "__closure__", None) or ())
        if getattr(self.function, "__module__", None) != jax.nn.initializers.normal.__module__:
            return None
        if any(isinstance(value, np.ndarray | list | Array) for value in held):
            return None
        return jax.jit(self.function, static_argnums=(1, 2))

    def _program(self, request: Request) -> Program:
        from jaxinit._jaxpr.fingerprint import Shared
        from jaxinit._jaxpr.rewrite import inlined, mapped
        from jaxinit._jaxpr.walk import opened, pruned

        shape, dtype = request.shape, request.dtype
        # JAX's samplers draw too few bits for a narrow dtype.
        drawn = wide(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype

        def draw(key: Array) -> Array:
            values = (self._jitted or self.function)(key, shape, drawn)
            if getattr(values, "shape", np.shape(values) if np.isscalar(values) else None) != shape:
                got = f"shape {values.shape}" if hasattr(values, "shape") else type(values).__name__
                raise ValueError(f"{request.who} must return an array of shape {shape}, got {got}.")
            return jnp.asarray(values).astype(drawn)

        # The arrays that it holds become operands, so that no compiled program keeps them.
        jaxpr, arrays = inlined(jax.make_jaxpr(draw)(_key_type(request.key)), lambda _: False)
        jaxpr, used = pruned(opened(mapped(jaxpr, lambda same: same))[0], [*arrays, None])
        operands = [array for array in used if array is not None]
        program = Program.of(
            _run,
            *operands,
            random=len(operands) < len(used),
            fresh=self._jitted is None,
            traced=Shared.of(jaxpr),
            mesh=jax.sharding.get_abstract_mesh(),
        )
        return multiplied(program, request)

    def __reduce__(self) -> tuple[object, ...]:
        return Foreign, (self.function, self.same_as)

    def __repr__(self) -> str:
        name = getattr(self.function, "__qualname__", repr(self.function))
        return plain(name.removesuffix(".<locals>.init"))


def foreign(function: Callable[..., ArrayLike], same_as: Hashable = None) -> NamedInitializer:
    """Wrap a function, keeping its own default dtype."""
    dtype = None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        default = inspect.signature(function).parameters["dtype"].default
        if default is not inspect.Parameter.empty and default is not jnp.float_:
            dtype = as_dtype(default, inexact=False)
    return NamedInitializer(Foreign(function, same_as or identity(function)), dtype)


def _key_type(key: Leaf) -> object:
    if isinstance(key, Array) and is_key_dtype(key.dtype) and not key.ndim:
        return jax.typeof(key)
    return jax.ShapeDtypeStruct((), jax.random.key_dtype())


def _run(key: Array | None, *arrays: Array, traced: "Shared", mesh: object) -> Array:
    from jaxinit._jaxpr.rewrite import Unpinned
    from jaxinit._jaxpr.walk import Evaluator

    walker = Evaluator() if mesh == jax.sharding.get_abstract_mesh() else Unpinned()
    (values,) = walker.walk(traced.jaxpr, [*arrays, key][: len(traced.jaxpr.invars)])
    return jnp.asarray(values)
