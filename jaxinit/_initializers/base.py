"""The initializer protocol: a value that turns a request into a program, and runs it."""

import dataclasses
import warnings
from functools import cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._initializers.arguments import DType, as_dtype, as_shape
from jaxinit._initializers.config import Call, identity
from jaxinit._initializers.request import Request
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.program import Program, prepare
from jaxinit._sampling.rounding import is_traced

_Class = TypeVar("_Class", bound=type)
_MISSING: Any = object()


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def value(cls: _Class) -> _Class:
    """Make an initializer class a frozen dataclass that keeps `Initializer`'s equality and repr.

    It does not show as one, or `dataclasses.asdict` of a user's config would take it apart.
    """
    base: Any = cls.__base__
    if base is not object:
        base.__dataclass_fields__ = base._declared
    made: Any = dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
    made._declared = made.__dataclass_fields__
    for each in {made, base} - {object}:
        del each.__dataclass_fields__
    return cls


@value
class Initializer:
    """A pure function `(key, shape, dtype=None, out_sharding=None) -> array`, as a value.

    It is immutable, compares and hashes by what it draws, pickles, and is jit-compiled when called
    directly. The factories, such as `trunc_normal`, make them. The public name
    `jaxinit.Initializer` is JAX's protocol, which this meets and which users may subclass.

    Example:
        >>> init = jaxinit.trunc_normal(std=0.02)
        >>> init(jax.random.key(0), (3, 4), "bfloat16").dtype
        dtype(bfloat16)
        >>> init.to_config()
        {'name': 'trunc_normal', 'std': 0.02}
    """

    dtype: np.dtype | None = dataclasses.field(default=None, kw_only=True)

    call: ClassVar[Call | None] = None  # the registry sets it on each instance
    any_dtype: ClassVar[bool] = False
    _declared: ClassVar[dict[str, dataclasses.Field[Any]]]

    def program(self, request: Request) -> Program:
        """Check the request, and return the program that draws it. The shape is not empty."""
        raise NotImplementedError

    @property
    def entrywise(self) -> bool:
        """Whether, given the layer's fans, one draw serves all of a stack's layers and gates."""
        return False

    @property
    def spans_gates(self) -> bool:
        """Whether it is meant for a matrix of fused gates, rather than for each gate."""
        return self.array_rank > 0

    @property
    def array_rank(self) -> int:
        """The highest rank among its array arguments."""
        return max(getattr(field, "ndim", 0) for field in self._fields())

    def plan(self, request: Request) -> Program:
        """`program`, for any shape, with the dtype checked."""
        as_dtype(request.dtype, inexact=not self.any_dtype)
        if 0 in request.shape:
            return Program.of(_empty, random=False, shape=request.shape, dtype=request.dtype)
        return self.program(request)

    def request(self, shape: Shape, dtype: DType) -> Request:
        """The request that a direct call makes. The call's dtype wins over the factory's."""
        asked = self.dtype if dtype is None else as_dtype(dtype, inexact=False)
        available = np.dtype(jax.dtypes.canonicalize_dtype(float if asked is None else asked))
        if asked is not None and asked != available and dtype not in (int, complex):
            warnings.warn(f"{asked} needs jax_enable_x64; drawing {available}.", stacklevel=3)
        return Request(shape, available)

    def __call__(
        self,
        key: Any = _MISSING,
        shape: Any = _MISSING,
        dtype: DType = None,
        out_sharding: Any = None,
    ) -> Array:
        if shape is _MISSING:
            raise TypeError(
                f"{self} is already an initializer. Pass it as it is, as in kernel_init={self}, "
                "or call it with (key, shape)."
            )
        shape = as_shape(shape)
        asked = shape, type(dtype), dtype, jax.enable_x64.value
        program = self._programs.get(asked)
        if program is None:
            program = self.plan(self.request(shape, dtype))
            if not self.array_rank and not is_traced(*jax.tree.leaves(program)):
                self._programs[asked] = program
        run, arguments = prepare(program, key, out_sharding)
        return run(*arguments)

    def to_config(self) -> dict[str, Any]:
        """Return a JSON-safe dict that `jaxinit.get` turns back into an equal initializer."""
        if self.call is None:
            raise TypeError(f"{self} has no config. Put its factory under @jaxinit.register.")
        return self.call.to_config()

    def made_by(self, call: Call) -> "Initializer":
        """A copy that remembers the call."""
        copy = object.__new__(type(self))
        vars(copy).update(self._state(), call=call, __name__=call.name)
        return copy

    def _state(self) -> dict[str, Any]:
        own = vars(self)
        return {name: own[name] for name in self._declared if name in own and name != "call"}

    def _fields(self) -> tuple[Any, ...]:
        """The values that decide equality, with the dtype first."""
        state = self._state()
        return tuple(value for name, value in state.items() if self._declared[name].compare)

    @cached_property
    def _programs(self) -> dict[Any, Program]:
        return {}

    @cached_property
    def _identity(self) -> Any:
        # A dtype equals None, float and its own name, so it is compared as text.
        return type(self), str(self.dtype), identity(self._fields()[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Initializer) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        if self.call is not None:
            return repr(self.call)
        return f"{type(self).__name__}({', '.join(map(repr, self._fields()[1:]))})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.call is not None:
            return Call.replay, (self.call,)
        return object.__new__, (type(self),), self._state()


def _empty(_: None, *, shape: Shape, dtype: np.dtype) -> Array:
    return jnp.zeros(shape, dtype)
