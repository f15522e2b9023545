"""A draw as data."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import cast

import jax
import numpy as np
from jax import Array

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.types import Leaf, PyTree, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """`function(key, *operands, **options)`. New operands compile nothing; new options do.

    It is `random` if it uses the key, and `fresh` if it came from a user's function, which must
    run again for another draw. It `is_elementwise` if each entry depends only on the key and its
    flat index, or if it fills the array with its one operand.
    """

    function: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    options: tuple[tuple[str, Hashable], ...] = dataclasses.field(metadata={"static": True})
    random: bool = dataclasses.field(metadata={"static": True})
    fresh: bool = dataclasses.field(metadata={"static": True})
    is_elementwise: bool = dataclasses.field(metadata={"static": True})
    operands: tuple[PyTree, ...]

    @classmethod
    def of(
        cls,
        function: Callable[..., Array],
        *operands: PyTree,
        random: bool = True,
        fresh: bool = False,
        is_elementwise: bool = False,
        **options: Hashable,
    ) -> "Program":
        fresh = fresh or any(isinstance(inner, Program) and inner.fresh for inner in operands)
        return cls(function, tuple(options.items()), random, fresh, is_elementwise, operands)

    @property
    def shape(self) -> Shape:
        """An elementwise program's."""
        return cast(Shape, dict(self.options)["shape"])

    @property
    def dtype(self) -> np.dtype:
        """An elementwise program's."""
        return cast(np.dtype, dict(self.options)["dtype"])

    def with_shape(self, shape: Shape) -> "Program":
        return dataclasses.replace(
            self, options=tuple((dict(self.options) | {"shape": shape}).items())
        )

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
