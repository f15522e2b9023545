"""JAX's default keys, derived in NumPy. That is quicker than one call of a compiled program."""

import math

import jax
import numpy as np
from jax import Array

from jaxinit._base.compat import eval_context
from jaxinit._base.types import Leaf, Shape
from jaxinit._sampling.bits import ON_HOST, is_default_threefry, threefry
from jaxinit._sampling.chunks import is_free

_ZERO = np.uint32(0)


def words_of(key: Leaf) -> np.ndarray | None:
    """The words of a real, uncommitted key of JAX's default kind, or else None."""
    if isinstance(key, Array) and is_free(key) and is_default_threefry(key):
        with eval_context():  # a `jit` may have closed over it
            return np.asarray(jax.random.key_data(key))
    return None


def as_key(words: np.ndarray) -> Array:
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def fold_in(words: np.ndarray, data: Leaf) -> np.ndarray:
    """`jax.random.fold_in`, for keys and data that broadcast. The last axis holds the two words."""
    with np.errstate(over="ignore"):
        key = words[..., 0][()], words[..., 1][()]
        first, second = threefry(key, (_ZERO, data), ON_HOST)
    new = np.empty((*np.shape(first), 2), np.uint32)
    new[..., 0], new[..., 1] = first, second
    return new


def split(words: np.ndarray, shape: Shape) -> np.ndarray:
    """`jax.random.split`, which gives the keys that folding in each flat index gives."""
    indices = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    return fold_in(words.reshape(*words.shape[:-1], *[1] * len(shape), 2), indices)
