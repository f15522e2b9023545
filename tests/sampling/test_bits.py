import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinit
from jaxinit._sampling.bits import flat_index, philox, random_bits, threefry
from tests.helpers import KEY, assert_fits, cut, f64

ONES = 0xFFFFFFFF
PI = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0)
PHILOX = jax.random.key(7, impl="philox4x32")
bits = jax.jit(random_bits, static_argnums=(1, 2))


def words(values):
    return tuple(map(np.uint32, values))


# The known-answer vectors of Random123 (Salmon et al., 2011).
@pytest.mark.parametrize(
    ("generator", "counter", "key", "expected"),
    [
        (threefry, (0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        (threefry, (ONES,) * 2, (ONES,) * 2, (0x1CB996FC, 0xBB002BE7)),
        (threefry, PI[:2], PI[2:4], (0xC4923A9C, 0x483DF7A0)),
        (philox, (0,) * 4, (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (philox, (ONES,) * 4, (ONES,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (philox, PI[:4], PI[4:], (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)),
    ],
)
def test_known_answers(generator, counter, key, expected):
    assert tuple(map(int, jax.jit(generator)(words(key), words(counter)))) == expected


@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 7)])
@pytest.mark.parametrize("width", [8, 32, 64])
def test_threefry_bits_are_jaxs(shape, width):
    with jax.enable_x64():
        expected = jax.random.bits(KEY, shape, f"uint{width}")
        np.testing.assert_array_equal(bits(KEY, width, shape), expected)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "threefry4x32", "philox2x32"])
def test_other_keys_keep_their_own_bits(impl):
    key = jax.random.key(3, impl=impl)
    for name, options in (("normal", {}), ("truncated_normal", {"lower": -1.0})):
        ours, theirs = (getattr(m, name)(1.0, **options) for m in (jaxinit, jax.nn.initializers))
        np.testing.assert_allclose(ours(key, (9, 7)), theirs(key, (9, 7)), atol=1e-5)


def test_non_partitionable_threefry_keeps_its_own_bits():
    init = jaxinit.uniform(1.0)
    default = init(KEY, (9, 7))
    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(init(KEY, (9, 7)), jax.random.uniform(KEY, (9, 7)))
        assert not np.array_equal(init(KEY, (9, 7)), default)


@given(st.data())
def test_counters_past_2_to_the_32_are_the_flat_index(data):
    shapes = [(70_000, 70_001), (3, 2**31 + 5, 7), (5, 2**16 + 1, 2**16, 3), (2**32, 2**31)]
    shape = data.draw(st.sampled_from(shapes))
    points = data.draw(
        st.lists(st.tuples(*(st.integers(0, n - 1) for n in shape)), min_size=9, max_size=9)
    )
    points += [tuple(n - 1 for n in shape)]
    points += [
        tuple(i // math.prod(shape[a + 1 :]) % n for a, n in enumerate(shape))
        for i in (2**32 - 1, 2**32)
    ]
    high, low = flat_index(list(jnp.array(np.array(points, np.uint32).T)), shape)
    expected = [sum(i * math.prod(shape[a + 1 :]) for a, i in enumerate(p)) for p in points]
    assert [int(h) << 32 | int(w) for h, w in zip(high, low, strict=True)] == expected


def test_philox_element_i_is_lane_i_mod_4_of_block_i_div_4():
    key = words(jax.random.key_data(PHILOX))
    blocks = [jax.jit(philox)(key, words((i, 2**31, 0, 0))) for i in range(4)]
    expected = np.ravel(blocks)
    np.testing.assert_array_equal(bits(PHILOX, 32, (3, 5)).ravel(), expected[:15])
    with jax.enable_x64():
        pairs = [int(a) << 32 | int(b) for a, b in expected.reshape(-1, 2)]
        assert bits(PHILOX, 64, (8,)).tolist() == pairs


def test_philox_lanes_are_uncorrelated():
    values = jaxinit.trunc_normal()(PHILOX, (2**16, 8))
    assert_fits(values, cut(1))
    for sample in (f64(values), f64(values) ** 2):
        assert abs(np.corrcoef(sample.T) - np.eye(8)).max() < 4 / 2**8


def test_philox_bits_are_not_the_keys_children():
    children = jax.random.key_data(jax.random.split(PHILOX, 8))
    assert not set(np.ravel(children)) & set(np.ravel(bits(PHILOX, 32, (64,))))
