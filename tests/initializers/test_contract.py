"""What every registered initializer promises."""

import copy
import json
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinit
from tests.catalogue import MATRIX, NAMES, STRUCTURED, make
from tests.helpers import AUTO, EXPLICIT, KEY, assert_shard_local, f64, mesh_of


def close(a, b):
    chex.assert_trees_all_close(a, b, rtol=0, atol=2e-6)


each = pytest.mark.parametrize("name", NAMES)
# Equal initializers share their programs, so one name stands for its aliases.
distinct = pytest.mark.parametrize("name", list({make(n)[0]: n for n in NAMES}.values()))


@each
def test_is_a_value(name):
    init, _ = make(name)
    config = json.loads(json.dumps(init.to_config(), allow_nan=False))
    twins = [
        make(name)[0],
        pickle.loads(pickle.dumps(init)),
        copy.deepcopy(init),
        jaxinit.get(config),
    ]
    twins.append(eval(repr(init), vars(jaxinit) | {"inf": float("inf")}))
    for twin in twins:
        assert twin == init and hash(twin) == hash(init)
    assert init != jaxinit.normal(0.123)
    with pytest.raises(AttributeError):
        init.dtype = None


@distinct
def test_transformations(name):
    init, shape = make(name)
    keys = jax.random.split(KEY, 2)
    direct = np.stack([init(key, shape) for key in keys])

    @jax.jit
    def transformed(keys):
        scanned = jax.lax.scan(lambda _, key: (None, init(key, shape)), None, keys)[1]
        return jax.vmap(lambda key: init(key, shape))(keys), scanned

    close(transformed(keys), (direct, direct))
    assert jax.eval_shape(lambda: init(KEY, shape)) == jax.ShapeDtypeStruct(shape, "float32")
    np.testing.assert_array_equal(init(keys[0], [np.int8(n) for n in shape]), direct[0])
    np.testing.assert_array_equal(init(jax.random.key_data(keys[0]), shape), direct[0])


@distinct
def test_every_dtype(name):
    init, shape = make(name)
    wide = f64(init(KEY, shape))
    for dtype in map(jnp.dtype, ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")):
        narrow, info = init(KEY, shape, dtype), jnp.finfo(dtype)
        assert narrow.dtype == dtype
        step = float(info.eps) * abs(wide) + float(info.smallest_subnormal)
        assert (abs(f64(narrow) - wide) <= step).all()
        assert np.mean(f64(narrow) == f64(wide.astype(dtype))) > 0.8
    with jax.enable_x64():
        double = init(KEY, shape)
        assert double.dtype == np.float64
        assert f64(double).std() == pytest.approx(wide.std(), rel=0.25)


@each
def test_empty_shapes(name):
    init, shape = make(name)
    for empty in [(0, *shape[1:]), (*shape[:-1], 0)]:
        chex.assert_shape(init(KEY, empty), empty)


@distinct
@pytest.mark.parametrize("how", ["auto", "explicit", "jit"])
def test_sharded_equals_unsharded(name, how):
    init, shape = make(name)
    mesh = mesh_of(EXPLICIT if how == "explicit" else AUTO)
    sharding = NamedSharding(mesh, P(*[None] * (len(shape) - 2), "x", "y"))
    expected = np.asarray(init(KEY, shape))
    with jax.set_mesh(mesh):
        if how == "jit":
            draw = jax.jit(lambda key: init(key, shape), out_shardings=sharding)
        else:
            draw = jax.jit(lambda key: init(key, shape, out_sharding=sharding.spec))
        key = jax.random.key(0)
        compiled = draw.lower(key).compile()
        result = compiled(key)
    assert result.sharding.is_equivalent_to(sharding, len(shape))
    close(np.asarray(result), expected)
    if name not in STRUCTURED:
        assert_shard_local(compiled.as_text(), shape)


@distinct
def test_exports_for_every_platform(name):
    init, shape = make(name)
    draw = jax.jit(lambda key: init(key, shape))
    exported = jax.export.export(draw, platforms=["cpu", "cuda", "tpu"])(KEY)
    close(exported.call(KEY), init(KEY, shape))


@pytest.mark.parametrize("types", [(AUTO,), (EXPLICIT,), (EXPLICIT, AUTO)])
@pytest.mark.parametrize("impl", ["threefry2x32", "philox4x32"])
def test_direct_calls_with_out_sharding(types, impl):
    mesh, init = mesh_of(*types), jaxinit.lecun_normal()
    sharding = NamedSharding(mesh, P("x", "y"))
    key = jax.device_put(jax.random.key(0, impl=impl), jax.devices("cpu")[1])
    expected = init(key, MATRIX)
    results = [init(key, MATRIX, out_sharding=sharding)]
    free = jax.random.key(0, impl=impl)  # before 0.12, JAX cannot seed Philox under a mesh
    with jax.set_mesh(mesh):
        results.append(init(free, MATRIX, out_sharding=sharding.spec))
    for result in results:
        assert result.sharding.is_equivalent_to(sharding, 2)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("name", ["normal", "uniform", "truncated_normal"])
def test_a_sharded_sweep_on_an_explicit_mesh(name):
    def draw(scale):
        return getattr(jaxinit, name)(scale)(jax.random.key(0), (3, 2))

    scales = np.array([1, 2], "f4")
    with jax.set_mesh(mesh_of(EXPLICIT)):
        swept = jax.jit(jax.vmap(draw))(jax.device_put(scales, P("x")))
    close(np.asarray(swept), np.stack([draw(scale) for scale in scales]))


def test_sparse_in_shard_map():
    with jax.set_mesh(mesh_of(EXPLICIT)):
        keys = jax.device_put(jax.random.split(jax.random.key(0), 2), P("x"))
        w = jax.jit(jax.shard_map(lambda k: jaxinit.sparse(0.5)(k[0], (1, 6)), out_specs=P("x")))(
            keys
        )
    assert (np.asarray(w) == 0).sum(1).tolist() == [3, 3]


def test_sharded_keys_under_vmap_and_shard_map():
    init = jaxinit.truncated_normal(lower=-1)
    expected = jax.vmap(lambda key: init(key, (6,)))(jax.random.split(KEY, 2))
    with jax.set_mesh(mesh_of(EXPLICIT)):
        keys = jax.device_put(jax.random.split(jax.random.key(0), 2), P("x"))
        mapped = jax.vmap(lambda key: init(key, (6,)))(keys)
        manual = jax.shard_map(lambda k: init(k[0], (1, 6)), out_specs=P("x"))(keys)
    for result in (mapped, manual):
        np.testing.assert_array_equal(result, expected)
        assert result.sharding.spec[0] == "x"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["lecun_normal", "xavier_uniform", "normal", "truncated_normal"])
def test_no_temporary_memory(name, dtype):
    init, _ = make(name)
    compiled = jax.jit(lambda key: init(key, (4096, 4096), dtype)).lower(KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 1024
