"""Initializers made of other initializers."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinit._base.arguments import (
    OUT_AXIS,
    any_given,
    axis_in,
    integer,
    integers,
    is_sequence,
    number,
    one_axis,
    several,
)
from jaxinit._base.types import Number
from jaxinit._initializers.affine import multiplied, together
from jaxinit._initializers.base import Extent, NamedInitializer, Recipe
from jaxinit._initializers.constant import ones, zeros
from jaxinit._initializers.laws import Elementwise
from jaxinit._initializers.registry import InitializerLike, as_initializer, register
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import side_by_side
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import wide


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks(Recipe):
    inits: tuple[NamedInitializer, ...]
    axis: int | None  # None leaves it to the layer
    sizes: tuple[int, ...]  # in proportion

    any_dtype = True

    def program(self, request: Request) -> Program:
        natural = request.layout.gate_axis if request.layout else -1
        axis = axis_in("axis", natural if self.axis is None else self.axis, request.shape)
        size, count = request.shape[axis], sum(self.sizes)
        if size % count:
            raise ValueError(
                f"{request.who} needs a size that {count} divides on axis {axis}, "
                f"got {request.shape}."
            )
        # Equal calls of a user's factory may have read other data.
        if (
            len({(init, *map(id, init.recipe.user_functions())) for init in self.inits})
            == 1
            == max(self.sizes)
        ):
            return side_by_side(self.inits[0], request, axis, count)
        programs = [
            init.plan(request.resized(axis, size // count * share))
            for init, share in zip(self.inits, self.sizes, strict=True)
        ]
        random = any(program.random for program in programs)
        return Program.of(_concatenate, *programs, random=random, axis=axis)

    @property
    def extent(self) -> Extent:
        return Extent.LAYER


def _concatenate(key: Array | None, *programs: Program, axis: int) -> Array:
    keys = [None] * len(programs) if key is None else jax.random.split(key, len(programs))
    return jnp.concatenate([program(k) for program, k in zip(programs, keys, strict=True)], axis)


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled(Recipe):
    init: NamedInitializer
    factor: Number

    def program(self, request: Request) -> Program:
        inner = self.inner(request)
        if np.ndim(inner.factor) and not isinstance(self.init.recipe, Elementwise):
            # A structured draw is made of parts, which an array of factors does not fit.
            unscaled = dataclasses.replace(request, dtype=wide(request.dtype), factor=1.0)
            return multiplied(self.init.plan(unscaled), inner)
        return self.init.plan(inner)

    def inner(self, request: Request) -> Request:
        """The request for the inner initializer, which scales before it rounds."""
        outer, own = together(request, request.factor, self.factor)
        return dataclasses.replace(request, factor=outer * own)

    @property
    def extent(self) -> Extent:
        return self.init.recipe.extent

    @property
    def is_symmetric(self) -> bool:
        return self.init.recipe.is_symmetric

    @property
    def array_rank(self) -> int:
        return max(self.init.recipe.array_rank, super().array_rank)


@dataclasses.dataclass(frozen=True, eq=False)
class AcrossGates(Recipe):
    init: NamedInitializer

    def program(self, request: Request) -> Program:
        return self.init.plan(request)

    @property
    def extent(self) -> Extent:
        return Extent.CELL

    def __repr__(self) -> str:
        return f"{self.init} across the gates"


@dataclasses.dataclass(frozen=True, eq=False)
class Shifted(Recipe):
    init: NamedInitializer
    shift: float

    def program(self, request: Request) -> Program:
        inner = self.init.plan(dataclasses.replace(request, dtype=wide(request.dtype)))
        return Program.of(_shift, inner, self.shift, random=inner.random, dtype=request.dtype)

    @property
    def extent(self) -> Extent:
        return self.init.recipe.extent

    def __repr__(self) -> str:
        return f"{self.init} {self.shift:+g}"


def _shift(key: Array, inner: Program, shift: Array, *, dtype: np.dtype) -> Array:
    return (inner(key) + shift).astype(dtype)


def shifted(init: NamedInitializer, shift: float) -> NamedInitializer:
    """A preset's scale, for a norm that adds a number to it."""
    return zeros if init == ones and shift == -1 else NamedInitializer(Shifted(init, shift))


@register("blocks")
def blocks(
    inits: InitializerLike | Sequence[InitializerLike],
    count: int | None = None,
    axis: int = OUT_AXIS,
    *,
    sizes: Sequence[int] | None = None,
) -> NamedInitializer:
    """Draw a fused matrix block by block: each gate, or each of Q, K and V, by itself.

    Args:
        inits: One initializer for each block, or one for all of them. Any JAX initializer works.
        count: The number of blocks, if there is one initializer.
        axis: The axis along which the blocks lie. Under a rule, that of the layer's outputs.
        sizes: Unequal blocks' sizes, or their proportions, as in grouped-query attention.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> forget_bias = jaxinit.blocks(["zeros", "ones", "zeros", "zeros"])
        >>> forget_bias(jax.random.key(0), (4,)).tolist()
        [0.0, 1.0, 0.0, 0.0]
    """
    count = None if count is None else integer("count", count, 1)
    shares = None if sizes is None else integers("sizes", sizes, 1)
    if shares is not None and count not in (None, len(shares)):
        raise ValueError(f"blocks needs one size for each block, got {shares} and count={count}.")
    count = count if shares is None else len(shares)
    if is_sequence(inits):
        parts = tuple(as_initializer("inits", init) for init in several(inits))
    elif count is None:
        raise ValueError("blocks needs a count with one initializer, as in blocks(init, 4).")
    else:
        parts = (as_initializer("inits", inits),) * count
    if not parts or count not in (None, len(parts)):
        raise ValueError(
            f"blocks needs one initializer for each block, got {len(parts)} and count={count}."
        )
    dtypes = [part.dtype for part in parts if part.dtype is not None]
    if len(set(dtypes)) > 1:
        raise ValueError(f"blocks needs one dtype, got {dtypes}. Name it in the call instead.")
    shares = tuple(share // math.gcd(*shares) for share in shares) if shares else (1,) * len(parts)
    recipe = Blocks(parts, one_axis("axis", axis) if any_given(axis) else None, shares)
    return NamedInitializer(recipe, dtypes[0] if dtypes else None)


@register("scaled")
def scaled(init: InitializerLike, factor: ArrayLike) -> NamedInitializer:
    """Draw a multiple of another initializer, rounding only once.

    Args:
        init: Any JAX initializer.
        factor: The multiplier.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.scaled(jaxinit.ones, 0.5)(jax.random.key(0), (2,)).tolist()
        [0.5, 0.5]
    """
    inner = as_initializer("init", init)
    return NamedInitializer(Scaled(inner, number("factor", factor)), inner.dtype)
