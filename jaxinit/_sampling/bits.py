"""Random bits as elementwise operations, which XLA fuses with whatever reads them.

JAX runs Threefry on the CPU as a loop over whole arrays. Written out, the same bits take one pass
and no temporary memory.
"""

import contextlib
import contextvars
import functools
import math
import operator
import types
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.arguments import is_static
from jaxinit._base.compat import can_shard_mulhi, define_key_type
from jaxinit._base.types import Leaf, Shape

Word = Any  # a uint32 array or scalar

_u32 = np.uint32
_ZERO = _u32(0)
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_SHIFTS = [[(_u32(n), _u32(32 - n)) for n in each] for each in _THREEFRY_ROTATIONS]
_THREEFRY_PARITY = _u32(0x1BD11BDA)
_PHILOX_MULTIPLIERS = (_u32(0xD2511F53), _u32(0xCD9E8D57))
_PHILOX_KEY_STEPS = (_u32(0x9E3779B9), _u32(0xBB67AE85))
# JAX's split and fold_in leave this counter word at 0, so our blocks are never a child's key.
_PHILOX_DOMAIN = _u32(1 << 31)


# NumPy's operators under `lax`'s names. On arrays, lax traces several times faster than they do.
ON_HOST = types.SimpleNamespace(
    add=operator.add, bitwise_xor=operator.xor, bitwise_or=operator.or_, shift_left=operator.lshift,
    shift_right_logical=operator.rshift,
)  # fmt: skip
_ON_ONE_DEVICE = contextvars.ContextVar("on_one_device", default=False)


def threefry(
    key: tuple[Word, Word], counter: tuple[Word, Word], ops: Any = lax
) -> tuple[Word, Word]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    schedule = (*key, ops.bitwise_xor(ops.bitwise_xor(*key), _THREEFRY_PARITY))
    x, y = ops.add(counter[0], key[0]), ops.add(counter[1], key[1])
    for step in range(1, 6):
        for up, down in _THREEFRY_SHIFTS[(step - 1) % 2]:
            x = ops.add(x, y)
            y = ops.bitwise_or(ops.shift_left(y, up), ops.shift_right_logical(y, down))
            y = ops.bitwise_xor(y, x)
        x = ops.add(x, schedule[step % 3])
        y = ops.add(y, ops.add(schedule[(step + 1) % 3], _u32(step)))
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


def flat_index(
    coordinates: list[Word], shape: Shape, zero: Word = _ZERO, steps: Sequence[Word] = ()
) -> tuple[Word, Word]:
    """Return the row-major index of the coordinates, as its high and low 32-bit words.

    `steps` are the low words of the strides, where those are not to be constants.
    """
    high = low = zero
    for axis, coordinate in enumerate(coordinates):
        stride_high, stride_low = map(_u32, divmod(math.prod(shape[axis + 1 :]), 2**32))
        term = lax.mul(coordinate, steps[axis] if axis < len(steps) else stride_low)
        low = lax.add(low, term)
        if math.prod(shape) > 2**32:
            carry = lax.lt(low, term).astype(_u32)
            high = high + carry + high_product(coordinate, stride_low) + coordinate * stride_high
    return high, low


@contextlib.contextmanager
def on_one_device(is_known: bool) -> Iterator[None]:
    """Say whether what is traced here is known not to be sharded."""
    token = _ON_ONE_DEVICE.set(is_known)
    try:
        yield
    finally:
        _ON_ONE_DEVICE.reset(token)


def _key_and_counters(
    data: Array, shape: Shape, flat: bool
) -> tuple[tuple[Word, Word], tuple[Word, Word]]:
    """A third word in the key's data is the flat index at which to start."""
    if max(shape, default=0) > 2**32:
        raise ValueError(f"An axis can hold 2**32 elements, got shape {shape}. Split the axis.")
    flat = flat and math.prod(shape) < 2**32
    strides = [
        _u32(math.prod(shape[axis + 1 :]) % 2**32) for axis in range(len(shape) - 1) if not flat
    ]
    # The barrier keeps key derivation out of the kernel, so that equal kernels compile once. With
    # constant strides, XLA would share the counters among draws, and merge those into one kernel.
    data, steps = lax.optimization_barrier((data, strides))
    first, second, *start = lax.unstack(data)
    # A zero made from the key, or `jax.ensure_compile_time_eval` would store every counter.
    zero = lax.bitwise_and(first, _ZERO)
    if flat:  # which lets a GPU thread share a Philox block, but is not local to a shard
        index = lax.add(lax.iota(_u32, math.prod(shape)), start[0] if start else zero)
        return (first, second), (zero, index.reshape(shape))
    axes = range(len(shape))
    lines = [lax.broadcasted_iota(_u32, [shape[j] if j == i else 1 for j in axes], i) for i in axes]
    return (first, second), flat_index(lines, shape, zero, steps)


def _join(high: Array, low: Array) -> Array:
    return lax.bitwise_or(lax.shift_left(high.astype(np.uint64), np.uint64(32)), low.astype("u8"))


def _threefry_bits(data: Array, width: int, shape: Shape, *, flat: bool) -> Array:
    words = threefry(*_key_and_counters(data, shape, flat))
    return _join(*words) if width == 64 else lax.bitwise_xor(*words).astype(f"uint{width}")


def _philox_bits(data: Array, width: int, shape: Shape, *, flat: bool) -> Array:
    # Neighbours compute one block and each selects its own lane. A GPU kernel, unrolled by four,
    # shares that work, where stacking the lanes would need temporaries.
    key, (high, low) = _key_and_counters(data, shape, flat)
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


_GENERATORS = {"threefry2x32": _threefry_bits, "philox4x32": _philox_bits}


def has_fused_bits(key: Array, shape: Shape = ()) -> bool:
    is_threefry = is_default_threefry(key) and is_static(shape)
    return is_threefry or key.dtype == jax.random.key_dtype("philox4x32")


def is_on_one_device() -> bool:
    """Whether nothing that is traced here can be sharded."""
    has_no_mesh = jax.sharding.get_abstract_mesh().empty
    return has_no_mesh and (_ON_ONE_DEVICE.get() or jax.device_count() == 1)


def random_bits(key: Array, width: int, shape: Shape) -> Array:
    """Return JAX's bits for this key, except that Philox keys give jaxinit's own stream."""
    if not has_fused_bits(key, shape):
        return jax.random.bits(key, shape, f"uint{width}")
    generator = _GENERATORS[str(jax.random.key_impl(key))]
    return generator(jax.random.key_data(key), width, shape, flat=is_on_one_device())


@cache
def _key_type(impl: str, words: int, flat: bool) -> Any:
    def split(data: Array, shape: Shape) -> Array:
        keys = jax.random.key_data(
            jax.random.split(jax.random.wrap_key_data(data[:2], impl=impl), shape)
        )
        return jnp.concatenate([keys, jnp.broadcast_to(data[2:], (*shape, words - 2))], axis=-1)

    bits = functools.partial(_GENERATORS[impl], flat=flat)
    return define_key_type(f"jaxinit_{impl}_{words}{'_flat' * flat}", words, bits, split)


def fused(key: Array, shape: Shape) -> Array:
    """Return a key on which `jax.random`'s samplers draw the bits of `random_bits`."""
    if not has_fused_bits(key, shape):
        return key
    impl = _key_type(str(jax.random.key_impl(key)), 2, is_on_one_device())
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=impl)


def rejoined(key: Array) -> Array:
    """The same key, in a form that lets a GPU derive many keys in one kernel.

    JAX joins a new key's two words with a concatenation, which gets a kernel of its own.
    """
    if not is_default_threefry(key):
        return key
    first, second = lax.unstack(jax.random.key_data(key))
    words = jnp.where(lax.iota(_u32, 2) == _ZERO, first, second)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def from_index(key: Array, start: Array) -> Array:
    """Return a key whose bits, and its children's, are this one's from a flat index on."""
    data = jnp.concatenate([jax.random.key_data(key), start[None]])
    return jax.random.wrap_key_data(data, impl=_key_type(str(jax.random.key_impl(key)), 3, True))
