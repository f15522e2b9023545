"""Initializers made of other initializers."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._initializers.affine import multiplied, together
from jaxinit._initializers.arguments import Number, axis_in, integer, is_sequence, number
from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.laws import Elementwise
from jaxinit._initializers.registry import InitializerLike, as_initializer, register
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import rearranged, stacked
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import wide


@value
class Blocks(Initializer):
    inits: tuple[Initializer, ...]
    axis: int

    any_dtype = True

    def program(self, request: Request) -> Program:
        axis, count = axis_in("axis", self.axis, request.shape), len(self.inits)
        if request.shape[axis] % count:
            raise ValueError(
                f"{self} needs a size that {count} divides on axis {axis}, got {request.shape}."
            )
        block = request.split(axis, count)
        if len(set(self.inits)) == 1:
            return repeated(self.inits[0].plan(block), request, axis, count)
        programs = [init.plan(block) for init in self.inits]
        random = any(program.random for program in programs)
        return Program.of(_concatenate, *programs, random=random, axis=axis)

    @property
    def spans_gates(self) -> bool:
        return True


def repeated(block: Program, request: Request, axis: int, count: int) -> Program:
    """Draw one block `count` times along an axis, from a single compiled copy."""
    shape = (*request.shape[:axis], count, *request.split(axis, count).shape[axis:])
    apart = stacked(block, shape, (axis,), tuple(a for a in range(len(shape)) if a != axis))
    return rearranged(apart, request.shape, tuple(range(len(request.shape))))


def _concatenate(key: Array | None, *programs: Program, axis: int) -> Array:
    keys = [None] * len(programs) if key is None else jax.random.split(key, len(programs))
    return jnp.concatenate([program(k) for program, k in zip(programs, keys, strict=True)], axis)


@value
class Scaled(Initializer):
    init: Initializer
    factor: Number

    def program(self, request: Request) -> Program:
        inner = self.inner(request)
        if np.ndim(inner.factor) and not isinstance(self.init, Elementwise):
            # A structured draw is made of parts, which an array of factors does not fit.
            unscaled = dataclasses.replace(request, dtype=wide(request.dtype), factor=1.0)
            return multiplied(self.init.plan(unscaled), inner)
        return self.init.plan(inner)

    def inner(self, request: Request) -> Request:
        """The request for the inner initializer, which scales before it rounds."""
        outer, own = together(request, request.factor, self.factor)
        return dataclasses.replace(request, factor=outer * own)

    @property
    def entrywise(self) -> bool:
        return self.init.entrywise and not self.array_rank

    @property
    def spans_gates(self) -> bool:
        return self.init.spans_gates or super().spans_gates

    @property
    def array_rank(self) -> int:
        return max(self.init.array_rank, super().array_rank)


@register("blocks")
def blocks(
    inits: InitializerLike | Sequence[InitializerLike], count: int | None = None, axis: int = -1
) -> Initializer:
    """Draw a fused matrix block by block: each gate, or each of Q, K and V, by itself.

    Args:
        inits: One initializer for each block, or one for all of them. Any JAX initializer works.
        count: The number of blocks, if there is one initializer.
        axis: The axis along which the blocks lie.

    Example:
        >>> forget_bias = jaxinit.blocks(["zeros", "ones", "zeros", "zeros"])
        >>> forget_bias(jax.random.key(0), (4,)).tolist()
        [0.0, 1.0, 0.0, 0.0]
    """
    count = None if count is None else integer("count", count, 1)
    if is_sequence(inits) and not isinstance(inits, Mapping):
        parts = tuple(as_initializer("inits", init) for init in inits)  # type: ignore[union-attr]
    elif count is None:
        raise ValueError("blocks needs a count with one initializer, as in blocks(init, 4).")
    else:
        parts = (as_initializer("inits", inits),) * count  # type: ignore[arg-type]
    if not parts or count not in (None, len(parts)):
        raise ValueError(
            f"blocks needs one initializer for each block, got {len(parts)} and count={count}."
        )
    dtypes = [part.dtype for part in parts if part.dtype is not None]
    if len(set(dtypes)) > 1:
        raise ValueError(f"blocks needs one dtype, got {dtypes}. Name it in the call instead.")
    return Blocks(parts, integer("axis", axis), dtype=dtypes[0] if dtypes else None)


@register("scaled")
def scaled(init: InitializerLike, factor: Number) -> Initializer:
    """Draw a multiple of another initializer, rounding only once.

    Args:
        init: Any JAX initializer.
        factor: The multiplier.

    Example:
        >>> jaxinit.scaled(jaxinit.ones, 0.5)(jax.random.key(0), (2,)).tolist()
        [0.5, 0.5]
    """
    inner = as_initializer("init", init)
    return Scaled(inner, number("factor", factor), dtype=inner.dtype)
