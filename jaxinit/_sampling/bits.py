"""Random bits as elementwise operations, which XLA fuses with whatever reads them.

JAX runs Threefry on the CPU as a loop over whole arrays. Written out, the same bits take one pass
and no temporary memory.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxinit._base.compat import can_shard_mulhi, define_key_type
from jaxinit._base.types import Leaf, Shape

Word = Any  # a uint32 array or scalar

_u32 = np.uint32
_ZERO = _u32(0)
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = _u32(0x1BD11BDA)
_PHILOX_MULTIPLIERS = (_u32(0xD2511F53), _u32(0xCD9E8D57))
_PHILOX_KEY_STEPS = (_u32(0x9E3779B9), _u32(0xBB67AE85))
# JAX's split and fold_in leave this counter word at 0, so our blocks are never a child's key.
_PHILOX_DOMAIN = _u32(1 << 31)


def threefry(key: tuple[Word, Word], counter: tuple[Word, Word]) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    # Here and below, lax traces several times faster than the operators do.
    schedule = (*key, lax.bitwise_xor(lax.bitwise_xor(*key), _THREEFRY_PARITY))
    x, y = lax.add(counter[0], key[0]), lax.add(counter[1], key[1])
    for step in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(step - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, _u32(distance))
            right = lax.shift_right_logical(y, _u32(32 - distance))
            y = lax.bitwise_xor(lax.bitwise_or(left, right), x)
        x = lax.add(x, schedule[step % 3])
        y = lax.add(y, lax.add(schedule[(step + 1) % 3], _u32(step)))
    return x, y


def high_product(a: Word, b: Word) -> Array:
    """The high word of a 64-bit product."""
    if can_shard_mulhi():
        return lax.mulhi(a, b)
    # Before 0.12, XLA cannot partition mulhi over devices.
    (a1, a0), (b1, b0) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    middle = a1 * b0 + ((a0 * b0) >> 16)
    return a1 * b1 + (middle >> 16) + (((middle & 0xFFFF) + a0 * b1) >> 16)


def philox(key: tuple[Word, Word], counter: tuple[Word, ...]) -> tuple[Array, ...]:
    """Philox-4x32 with 10 rounds (Salmon et al., 2011)."""
    first, second = _PHILOX_MULTIPLIERS
    a, b, c, d = counter
    for _ in range(10):
        a, b, c, d = (
            lax.bitwise_xor(high_product(second, c), lax.bitwise_xor(b, key[0])),
            lax.mul(second, c),
            lax.bitwise_xor(high_product(first, a), lax.bitwise_xor(d, key[1])),
            lax.mul(first, a),
        )
        key = lax.add(key[0], _PHILOX_KEY_STEPS[0]), lax.add(key[1], _PHILOX_KEY_STEPS[1])
    return a, b, c, d


def flat_index(coordinates: list[Word], shape: Shape, zero: Word = _ZERO) -> tuple[Word, Word]:
    """Return the row-major index of the coordinates, as its high and low 32-bit words."""
    high = low = zero
    for axis, coordinate in enumerate(coordinates):
        stride_high, stride_low = map(_u32, divmod(math.prod(shape[axis + 1 :]), 2**32))
        term = lax.mul(coordinate, stride_low)
        low = lax.add(low, term)
        if math.prod(shape) > 2**32:
            carry = lax.lt(low, term).astype(_u32)
            high = high + carry + high_product(coordinate, stride_low) + coordinate * stride_high
    return high, low


def _counters(shape: Shape, word: Array) -> tuple[Word, Word]:
    if max(shape, default=0) > 2**32:
        raise ValueError(f"An axis can hold 2**32 elements, got shape {shape}. Split the axis.")
    # One iota an axis: a flat iota and a reshape would not be local to a shard.
    axes = range(len(shape))
    lines = [lax.broadcasted_iota(_u32, [shape[j] if j == i else 1 for j in axes], i) for i in axes]
    # A zero made from the key, or `jax.ensure_compile_time_eval` would store every counter.
    return flat_index(lines, shape, lax.bitwise_and(word, _ZERO))


def _key_words(data: Array) -> tuple[Array, Array]:
    # The barrier keeps key derivation out of the kernel, so that equal kernels compile once.
    first, second = lax.unstack(lax.optimization_barrier(data))
    return first, second


def _join(high: Array, low: Array) -> Array:
    return lax.bitwise_or(lax.shift_left(high.astype(np.uint64), np.uint64(32)), low.astype("u8"))


def _threefry_bits(data: Array, width: int, shape: Shape) -> Array:
    key = _key_words(data)
    words = threefry(key, _counters(shape, key[0]))
    return _join(*words) if width == 64 else lax.bitwise_xor(*words).astype(f"uint{width}")


def _philox_bits(data: Array, width: int, shape: Shape) -> Array:
    # Neighbours compute one block and each selects its own lane. A GPU kernel, unrolled by four,
    # shares that work, where stacking the lanes would need temporaries.
    key = _key_words(data)
    high, low = _counters(shape, key[0])
    shift = 1 if width == 64 else 2
    block = (low >> shift) | (high << (32 - shift)), (high >> shift) | _PHILOX_DOMAIN
    a, b, c, d = philox(key, (*block, _ZERO, _ZERO))
    odd = (low & 1) == 1
    if width == 64:
        return _join(lax.select(odd, c, a), lax.select(odd, d, b))
    return lax.select((low & 2) == 2, lax.select(odd, d, c), lax.select(odd, b, a))


def is_default_threefry(key: Leaf) -> bool:
    """Whether this key, or type of key, gives the bits that the fused Threefry gives."""
    partitionable = jax.threefry_partitionable.value
    return partitionable and key.dtype == jax.random.key_dtype("threefry2x32")


def _generator(key: Array, shape: Shape) -> Callable[..., Array] | None:
    if is_default_threefry(key):
        return None if any(map(jax.export.is_symbolic_dim, shape)) else _threefry_bits
    return _philox_bits if key.dtype == jax.random.key_dtype("philox4x32") else None


def random_bits(key: Array, width: int, shape: Shape) -> Array:
    """Return JAX's bits for this key, except that Philox keys give jaxinit's own stream."""
    generator = _generator(key, shape)
    if generator is None:
        return jax.random.bits(key, shape, f"uint{width}")
    return generator(jax.random.key_data(key), width, shape)


@cache
def _implementation(generator: Callable[..., Array]) -> Any:
    return define_key_type(f"jaxinit{generator.__name__}", generator)


def fused(key: Array, shape: Shape) -> Array:
    """Return a key on which `jax.random`'s samplers draw the bits of `random_bits`."""
    generator = _generator(key, shape)
    if generator is None:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_implementation(generator))
