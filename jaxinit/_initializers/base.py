"""An initializer: a recipe that turns a request into a program, and the value that runs it."""

import abc
import dataclasses
import enum
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import as_dtype, as_shape
from jaxinit._base.compat import is_traced
from jaxinit._base.config import Call, Config, identity
from jaxinit._base.types import Leaf, Placement, Shape
from jaxinit._initializers.request import Request
from jaxinit._sampling.program import Program
from jaxinit._sampling.running import DirectCall

_MISSING: Any = object()


class Extent(enum.Enum):
    """How much of a model's parameter one draw covers."""

    GATE = "one gate of one layer"
    LAYER = "one layer's parameter, with any gates that are fused in it"
    CELL = "all the gates of a cell, however the cell stores them"
    STACK = "all that is stored, for entries that need nothing of the layer but its fans"


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe(abc.ABC):
    """What an initializer draws. Its fields decide which initializers are equal."""

    any_dtype: ClassVar[bool] = False

    @abc.abstractmethod
    def program(self, request: Request) -> Program:
        """Check the request, and return the program that draws it. The shape is not empty."""

    @property
    def extent(self) -> Extent:
        """What one draw covers if no argument is an array."""
        return Extent.GATE

    @property
    def is_symmetric(self) -> bool:
        """Whether it draws a matrix alike, whichever of its axes holds the inputs."""
        return False

    @property
    def array_rank(self) -> int:
        """The highest rank among its array arguments."""
        return max((getattr(field, "ndim", 0) for field in self.fields()), default=0)

    def user_functions(self) -> list[Callable[..., object]]:
        """The functions inside it that are not jaxinit's."""
        inner = (
            each for field in self.fields() for each in (field if type(field) is tuple else [field])
        )
        return [
            f
            for init in inner
            if isinstance(init, NamedInitializer)
            for f in init.recipe.user_functions()
        ]

    def fields(self) -> tuple[object, ...]:
        return tuple(getattr(self, f.name) for f in dataclasses.fields(self) if f.compare)


class NamedInitializer:
    """A pure function `(key, shape, dtype=None, out_sharding=None) -> array`, as a value.

    The factories, such as `trunc_normal`, return these. One is immutable, compares and hashes by
    what it draws, pickles, prints as the call that made it, and is jit-compiled when called
    directly. It meets `Initializer`, which is JAX's protocol.

    Examples:
        >>> init = jaxinit.trunc_normal(std=0.02)
        >>> init(jax.random.key(0), (3, 4), "bfloat16").dtype
        dtype(bfloat16)
        >>> init.to_config()
        {'name': 'trunc_normal', 'std': 0.02}
    """

    # Not a dataclass, or `dataclasses.asdict` of a user's config would take it apart.
    recipe: Recipe
    dtype: np.dtype | None
    call: Call | None
    _calls: dict[object, DirectCall]

    def __init__(self, recipe: Recipe, dtype: np.dtype | None = None, call: Call | None = None):
        vars(self).update(recipe=recipe, dtype=dtype, call=call, _calls={})
        if call is not None:
            vars(self).update(__name__=call.name, __doc__=call.factory.__doc__)

    def __call__(
        self,
        key: ArrayLike | None = _MISSING,
        shape: Sequence[int] = _MISSING,
        dtype: DTypeLike | None = None,
        out_sharding: Placement = None,
    ) -> Array:
        if shape is _MISSING or isinstance(key, tuple | list):
            self._refuse_call(key)
        shape = as_shape(shape)
        asked = shape, type(dtype), dtype, jax.enable_x64.value
        call = self._calls.get(asked)
        if call is None:
            call = DirectCall(program := self.plan(self.request(shape, dtype, key)))
            lasting = not self.recipe.array_rank and not self.recipe.user_functions()
            if lasting and not is_traced(*jax.tree.leaves(program)):
                self._calls[asked] = call
        return call(cast(Array, key), out_sharding)

    def to_config(self) -> Config:
        """Return a JSON-safe dict that `jaxinit.get` turns back into an equal initializer."""
        if self.call is None:
            raise TypeError(f"{self} has no config. Put its factory under @jaxinit.register.")
        return self.call.to_config()

    def request(self, shape: Shape, dtype: DTypeLike | None, key: Leaf = None) -> Request:
        """The request that a direct call makes. The call's dtype wins over the factory's."""
        asked = self.dtype if dtype is None else as_dtype(dtype, inexact=False)
        available = jax.dtypes.canonicalize_dtype(
            float if asked is None else asked, allow_extended_dtype=True
        )
        if asked is not None and asked != available and dtype not in (int, complex):
            warnings.warn(f"{asked} needs jax_enable_x64; drawing {available}.", stacklevel=3)
        return Request(shape, cast(np.dtype, available), key=key)

    def plan(self, request: Request) -> Program:
        """The recipe's program, for any shape, with the dtype checked."""
        as_dtype(request.dtype, inexact=not self.recipe.any_dtype)
        if 0 in request.shape:
            return Program.of(zeros_of, random=False, shape=request.shape, dtype=request.dtype)
        return self.recipe.program(dataclasses.replace(request, who=self))

    def extent(self, rank: int) -> Extent:
        """What one draw covers in a layer's parameter of this rank. Arrays fit what is stored."""
        if self.recipe.array_rank:
            return Extent.STACK if self.recipe.array_rank > rank else Extent.LAYER
        return self.recipe.extent

    def _refuse_call(self, key: object) -> NoReturn:
        if isinstance(key, tuple | list):
            raise TypeError(
                f"{self} takes (key, shape, dtype), but got a shape first, as from Keras or Haiku. "
                f"Wrap it: lambda shape, dtype=None: {self}(key, shape, dtype), with a new key for "
                "each call, such as hk.next_rng_key()."
            )
        raise TypeError(
            f"{self} is already an initializer. Pass it as it is, as in kernel_init={self}, "
            "or call it with (key, shape)."
        )

    @cached_property
    def _identity(self) -> Hashable:
        # A dtype equals None, float and its own name, so it is compared as text.
        return frozenset([(type(self.recipe), str(self.dtype), identity(self.recipe.fields()))])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedInitializer) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{self} is immutable.")

    def __repr__(self) -> str:
        if self.call is not None and self.call.name in ("zeros", "ones"):  # used with no call
            return self.call.name
        return repr(self.call or self.recipe)

    def __reduce__(self) -> tuple[object, ...]:
        if self.call is not None:
            return Call.replay, (self.call,)
        return NamedInitializer, (self.recipe, self.dtype)


def zeros_of(_: None, *, shape: Shape, dtype: np.dtype) -> Array:
    return jnp.zeros(shape, dtype)
