"""One compiled kernel for every shape.

An elementwise draw's entry depends only on its key and its flat index. So a kernel of one fixed
length, told where to start, gives any shape the very values that the shape's own kernel gives.
"""

import dataclasses
import math
import mmap
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.arguments import is_static
from jaxinit._base.compat import at_top_level, is_jit_disabled, is_traced
from jaxinit._base.types import Leaf, Shape
from jaxinit._sampling.bits import is_on_one_device

# From so many entries, a shape's own kernel is soon compiled, for the time that it runs.
LARGE = 2**24
_ALIGNMENT = 64  # bytes, at which XLA's CPU client takes over a NumPy array without a copy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """The entries of a draw from a flat index on, as an array of this shape."""

    start: Leaf
    shape: Shape = dataclasses.field(metadata={"static": True})

    @property
    def axes(self) -> Shape:
        """The shape to compute in. It has an axis, which tells entries from single numbers."""
        return self.shape or (1,)


@cache
def usual_chunk() -> Shape:
    return (2**17 if jax.default_backend() == "cpu" else 2**22,)


def has_chunks(shape: Shape) -> bool:
    """Whether it has entries, and 32 bits count them."""
    return is_static(shape) and 0 < math.prod(shape) < 2**32


def chunk_shapes(shapes: Sequence[Shape]) -> list[Shape]:
    """The shape of the chunks for each of one kernel's draws.

    A size with enough work to repay its compilation is drawn in one chunk, which is not copied.
    """
    (length,) = usual_chunk()
    sizes, repaying = list(map(math.prod, shapes)), 128 * length
    counts = Counter(sizes)
    own: dict[int, Shape] = {}
    for shape, _ in Counter(shapes).most_common():
        size = math.prod(shape)
        if size >= LARGE or counts[size] * max(size, length) >= repaying:
            own.setdefault(size, shape)
    # The others borrow such a kernel, if the entries that they throw away cost less than another.
    lent = min((size for size in own if size >= length), default=length)
    waste = sum(-size % lent for size in sizes if size not in own)
    spare = own[lent] if lent in own and waste < repaying / 4 else (length,)
    return [
        shape if size >= LARGE else own.get(size, spare)
        for shape, size in zip(shapes, sizes, strict=True)
    ]


def is_committed(value: Leaf) -> bool:
    return not is_traced(value) and getattr(value, "committed", False)


def is_free(*operands: Leaf) -> bool:
    """Whether a result from these operands would lie on the default device, uncommitted."""
    if not jax.sharding.get_abstract_mesh().empty or is_jit_disabled():
        return False
    return not any(is_traced(x) or is_committed(x) for x in operands)


def may_share(*operands: Leaf) -> bool:
    """Whether a draw from these operands can be cut into chunks: it is on no device but one."""
    return is_free(*operands) if at_top_level() else is_on_one_device()


def joined(kernel: Callable[[Span], Array], shape: Shape, chunk: Shape) -> Array:
    """An array of this shape, from a function that gives each of its chunks."""
    size, length = math.prod(shape), math.prod(chunk)
    chunks = (kernel(Span(np.uint32(start), chunk)) for start in range(0, size, length))
    if chunk == shape:
        return next(chunks)
    if jax.default_backend() != "cpu":
        return _joined_on_device(list(chunks), shape)
    waiting = next(chunks)
    if size == length:
        return jax.device_put(np.asarray(waiting).reshape(shape), may_alias=True)
    # Each chunk is copied while the next is computed, and no more than those two are held.
    whole = _aligned(size, waiting.dtype)
    for start in range(0, size, length):
        ready, waiting = waiting, next(chunks, waiting)
        whole[start : start + length] = np.asarray(ready).ravel()[: size - start]
    return jax.device_put(whole.reshape(shape), may_alias=True)


@jax.jit(static_argnums=1)
def _joined_on_device(chunks: list[Array], shape: Shape) -> Array:
    # With no arithmetic, this compiles in a fraction of a sampler's time.
    return jnp.concatenate(chunks).ravel()[: math.prod(shape)].reshape(shape)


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
