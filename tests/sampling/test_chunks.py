"""The kernel that all shapes share gives what a shape's own kernel gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinit
from jaxinit._sampling import chunks, keys, running
from tests.helpers import KEY, compilations

INITS = [
    jaxinit.normal(2, mean=1),
    jaxinit.he_normal(fan_in=3),
    jaxinit.uniform(),
    jaxinit.trunc_normal(a=-1),
    jaxinit.trunc_normal(a=3, b=5),
    jaxinit.constant(0.3),
]


@pytest.fixture(autouse=True)
def _no_shape_is_asked_for_often(monkeypatch):
    monkeypatch.setattr(running.DirectCall, "_counts", type(running.DirectCall._counts)())


def in_its_own_kernel(init, key, shape, dtype):
    return running.own_job(init.plan(init.request(shape, dtype)), key).run()


@pytest.mark.parametrize(
    ("init", "dtype", "impl"),
    [
        *((init, "float32", "threefry2x32") for init in INITS),
        (INITS[0], "bfloat16", "threefry2x32"),
        (INITS[0], "complex64", "threefry2x32"),
        (INITS[1], "float64", "threefry2x32"),
        (INITS[1], "float32", "philox4x32"),
    ],
    ids=str,
)
def test_bit_for_bit_and_one_compilation(init, dtype, impl):
    key, fresh = jax.random.key(3, impl=impl), jaxinit.get(init.to_config())
    with jax.enable_x64(dtype == "float64"):
        fresh(key, (), dtype)
        with compilations() as seen:
            got = {shape: fresh(key, shape, dtype) for shape in [(7, 3), (3, 301, 301), (2**17,)]}
        assert not seen
        for shape in list(got)[:2]:
            expected = in_its_own_kernel(init, key, shape, dtype)
            np.testing.assert_array_equal(got[shape], expected, strict=True)
            assert not got[shape].committed


def test_chunks_that_are_joined_on_the_device(monkeypatch):
    expected = in_its_own_kernel(INITS[0], KEY, (500, 301), None)
    INITS[0](KEY, (1,))  # compiled for the real backend
    monkeypatch.setattr(chunks.jax, "default_backend", lambda: "gpu")
    np.testing.assert_array_equal(INITS[0](KEY, (500, 301)), expected)


def test_a_shape_that_is_large_or_often_asked_for_gets_its_own_kernel():
    jaxinit.normal()(KEY, (1,))
    counts = []
    for shape in [(11, 13)] * 10 + [(2**12, 2**12 + 1)]:
        with compilations() as seen:
            jaxinit.normal()(KEY, shape)
        counts.append(len(seen))
    assert counts == [0] * 8 + [1, 0, 1]


def test_a_warm_call_copies_nothing_from_the_host():
    init = jaxinit.trunc_normal(std=0.3)
    for _ in range(10):
        expected = init(KEY, (5, 4))
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        got = init(KEY, (5, 4))
    np.testing.assert_array_equal(got, expected)


def test_placement_and_donation():
    device = jax.devices()[2]
    assert INITS[0](jax.device_put(KEY, device), (3, 5)).devices() == {device}
    with jax.default_device(device):
        assert jaxinit.ones(KEY, (3, 6)).devices() == INITS[0](KEY, (3, 6)).devices() == {device}
    w = INITS[0](KEY, (64, 65))
    expected = -np.array(w)
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(w), expected)


def test_keys_from_numpy_are_jaxs():
    words = keys.words_of(key := jax.random.key(2**31 - 5))
    for ours, theirs in [
        (keys.fold_in(words, np.uint32(2**32 - 1)), jax.random.fold_in(key, np.uint32(2**32 - 1))),
        (keys.split(words, (2, 3)), jax.random.split(key, (2, 3))),
        (
            keys.split(keys.split(words, (2,)), (3,)),
            jax.vmap(lambda k: jax.random.split(k, 3))(jax.random.split(key)),
        ),
    ]:
        np.testing.assert_array_equal(ours, jax.random.key_data(theirs))
