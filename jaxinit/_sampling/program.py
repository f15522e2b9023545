"""A draw as data, and the one `jit` that runs it."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import lru_cache

import jax
import numpy as np
from jax import Array

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.compat import at_top_level, compiler_options
from jaxinit._base.types import Leaf, Placement, PyTree
from jaxinit._sampling.shards import checked, in_shards, is_typed, within_reach


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """`function(key, *operands, **options)`. New operands compile nothing; new options do.

    It is `random` if it uses the key, and `fresh` if it came from a user's function, which must
    run again for another draw.
    """

    function: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    options: tuple[tuple[str, Hashable], ...] = dataclasses.field(metadata={"static": True})
    random: bool = dataclasses.field(metadata={"static": True})
    fresh: bool = dataclasses.field(metadata={"static": True})
    operands: tuple[PyTree, ...]

    @classmethod
    def of(
        cls,
        function: Callable[..., Array],
        *operands: PyTree,
        random: bool = True,
        fresh: bool = False,
        **options: Hashable,
    ) -> "Program":
        fresh = fresh or any(isinstance(inner, Program) and inner.fresh for inner in operands)
        return cls(function, tuple(options.items()), random, fresh, operands)

    def __call__(self, key: Array | None) -> Array:
        return self.function(key, *self.operands, **dict(self.options))


def typed_key(key: Leaf) -> Array:
    """Return one typed key, from a typed or a legacy one."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not is_key_dtype(dtype):
        got = type(key).__name__ if dtype is None else f"a value of type {dtype}"
        raise TypeError(
            f"key must be a JAX random key, got {got}. "
            "Use jax.random.key(seed), or rngs.params() in nnx."
        )
    if key.ndim:
        raise ValueError(
            f"key must be a single key, got a batch of shape {key.shape}. "
            "Use jax.vmap to draw with each of them."
        )
    return key


Job = tuple[jax.stages.Wrapped, tuple[PyTree, ...]]  # a jitted function and its arguments
SAMPLER_NAME = "jaxinit_draw"  # of the `jit` in a trace


@lru_cache(maxsize=256)
def _jitted(sharding: Placement, top_level: bool, typed: bool) -> jax.stages.Wrapped:
    def jaxinit_draw(program: Program, key: Array | None) -> Array:
        key = typed_key(key) if program.random else None
        return in_shards(lambda *arguments: [Program.__call__(*arguments)], [sharding])(
            program, key
        )[0]

    options = compiler_options() if top_level else None
    return jax.jit(
        jaxinit_draw, out_shardings=None if typed else sharding, compiler_options=options
    )


def prepare(program: Program, key: Array | None, sharding: Placement = None) -> Job:
    """Return the jitted function that runs the program, and its arguments."""
    top_level, key = at_top_level(), key if program.random else None
    if sharding is None:
        return _jitted(None, top_level, False), (program, key)
    sharding = checked(sharding)
    key = within_reach(key, sharding) if top_level else key
    return _jitted(sharding, top_level, is_typed(sharding)), (program, key)
