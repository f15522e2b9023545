"""One compiled kernel for every shape.

An elementwise draw's entry depends only on its key and its flat index. So a kernel of one fixed
length, told where to start, gives any shape the very values that the shape's own kernel gives.
"""

import math
import mmap
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.compat import is_jit_disabled, is_traced
from jaxinit._base.types import Leaf, Shape

LARGE = (
    2**24
)  # entries. From here a shape's own kernel is soon compiled, for the time that it runs.
_ALIGNMENT = 64  # bytes, at which XLA's CPU client takes over a NumPy array without a copy


@cache
def chunk_length() -> int:
    return 2**17 if jax.default_backend() == "cpu" else 2**22


def is_worth_sharing(shape: Shape, count: int) -> bool:
    """Whether `count` draws of a shape are done sooner in chunks than its own kernel compiles."""
    size = math.prod(shape)
    return 0 < size < LARGE and count * max(size, chunk_length()) < 128 * chunk_length()


def is_committed(value: Leaf) -> bool:
    return not is_traced(value) and getattr(value, "committed", False)


def is_free(*operands: Leaf) -> bool:
    """Whether a result from these operands would lie on the default device, uncommitted."""
    if not jax.sharding.get_abstract_mesh().empty or is_jit_disabled():
        return False
    return not any(is_traced(x) or is_committed(x) for x in operands)


def joined(kernel: Callable[[np.uint32], Array], shape: Shape) -> Array:
    """An array of this shape, from a function that gives the chunk at each start."""
    size, length = math.prod(shape), chunk_length()
    chunks = (kernel(np.uint32(start)) for start in range(0, size, length))
    if jax.default_backend() != "cpu":
        return _joined_on_device(list(chunks), shape)
    # Each chunk is copied while the next is computed, and no more than those two are held.
    waiting = next(chunks)
    whole = _aligned(size, waiting.dtype)
    for start in range(0, size, length):
        ready, waiting = waiting, next(chunks, waiting)
        whole[start : start + length] = np.asarray(ready)[: size - start]
    return jax.device_put(whole.reshape(shape), may_alias=True)


@jax.jit(static_argnums=1)
def _joined_on_device(chunks: list[Array], shape: Shape) -> Array:
    # With no arithmetic, this compiles in a fraction of a sampler's time.
    return jnp.concatenate(chunks)[: math.prod(shape)].reshape(shape)


def filled(fill: Leaf, shape: Shape, dtype: np.dtype) -> Array:
    """A constant array, with no compiler."""
    whole = _aligned(math.prod(shape), dtype).reshape(shape)
    whole[...] = fill
    return jax.device_put(whole, may_alias=True)


def _aligned(size: int, dtype: np.dtype) -> np.ndarray:
    length = size * dtype.itemsize + _ALIGNMENT
    # For so much, NumPy would ask for huge pages, which a virtual machine is slow to provide.
    space = (
        np.frombuffer(mmap.mmap(-1, length, access=mmap.ACCESS_COPY), np.uint8)
        if length >= 2**22
        else np.empty(length, np.uint8)
    )
    start = -space.ctypes.data % _ALIGNMENT
    return space[start : start + size * dtype.itemsize].view(dtype)
