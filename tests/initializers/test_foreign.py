"""A user's function is not a value."""

import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinit
from jaxinit import Rule
from tests import zoo
from tests.helpers import AUTO, EXPLICIT, KEY, compilations, mesh_of, params_of

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = np.ones(64, "f4")
NET = nn.Sequential([nn.Dense(64), nn.Dense(64)])


def kernels(init, model=NET, *extra):
    variables = jaxinit.init(model, KEY, X, *extra, scheme=Rule(init, role="kernel"))
    return [w for path, w in params_of(variables).items() if path.endswith("kernel")]


@pytest.mark.parametrize(
    "use",
    [
        lambda f: lambda: kernels(f)[0],
        lambda f: lambda init=jaxinit.scaled(f, 1): init(KEY, (64, 64)),  # noqa: B008
        lambda f: lambda init=jaxinit.blocks(f, 2): init(KEY, (64, 64)),  # noqa: B008
    ],
    ids=["Rule", "scaled", "blocks"],
)
def test_it_sees_a_changed_global(use):
    settings = {}
    draw = use(lambda key, shape, dtype: settings["std"] * jax.random.normal(key, shape, dtype))
    for settings["std"] in (1, 0.01):
        assert draw().std() == pytest.approx(settings["std"], rel=0.05)


def test_it_runs_once_for_each_layer_gate_and_step_of_a_stack():
    rng, calls = np.random.default_rng(0), []

    def from_numpy(_, shape, dtype):
        calls.append(rng.normal(size=shape).astype(dtype))
        return calls[-1]

    np.testing.assert_array_equal(kernels(from_numpy), calls)
    calls.clear()
    np.testing.assert_array_equal(jaxinit.blocks(from_numpy, 4)(KEY, (2, 8)), np.hstack(calls))
    calls.clear()
    stack = zoo.scanned(zoo.Module, length=3)(lambda _, x: (nn.Dense(64)(x), None))
    np.testing.assert_array_equal(kernels(from_numpy, stack)[0], calls)


def test_blocks_whose_programs_differ():
    counts = iter(range(3))
    init = jaxinit.blocks(lambda _, shape, dtype: jnp.full(shape, next(counts), dtype), 3)
    assert init(KEY, (3,)).tolist() == [0, 1, 2]


def test_equal_traces_share_a_program_and_swapped_operands_do_not():
    def difference(sign):
        def init(key, shape, dtype):
            x, y = jax.random.normal(key, shape, dtype), jnp.arange(shape[0], dtype=dtype)
            return x - y if sign > 0 else y - x

        return jaxinit.scaled(init, 2)

    first = difference(1)(KEY, (5,))
    with compilations() as seen:
        difference(1)(KEY, (5,))
    assert not seen
    np.testing.assert_array_equal(difference(-1)(KEY, (5,)), -first)


@pytest.mark.parametrize("impl", ["rbg", "philox4x32"])
def test_other_kinds_of_key(impl):
    key, init = jax.random.key(0, impl=impl), jax.nn.initializers.uniform(1.0)
    np.testing.assert_allclose(jaxinit.scaled(init, 2)(key, (5,)), 2 * init(key, (5,)), rtol=1e-6)
    layer = jaxinit.with_init(nn.Dense, Rule(init, role="kernel"))(3)
    assert layer.init(key, X)["params"]["kernel"].min() >= 0


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_sharded(axis_type):
    init = jaxinit.scaled(lambda key, shape, dtype: jax.random.gamma(key, 2.0, shape, dtype), 2)
    with jax.set_mesh(mesh_of(axis_type)):
        w = init(jax.random.key(0), (4, 2), out_sharding=jax.P("x"))
    assert w.addressable_shards[0].data.shape == (2, 2)
    np.testing.assert_allclose(w, init(KEY, (4, 2)), rtol=1e-6)


def test_with_init_sees_a_factorys_new_data(tmp_path):
    @jaxinit.register("from_file")
    def from_file(path):
        table = np.load(path)
        return lambda key, shape, dtype: jnp.asarray(table, dtype)

    classes = []
    for value in (1, 2):
        np.save(tmp_path / "w.npy", np.full((64, 3), value))
        rule = Rule(from_file(str(tmp_path / "w.npy")), role="kernel")
        classes.append(jaxinit.with_init(nn.Dense, rule))
        assert (classes[-1](3).init(KEY, X)["params"]["kernel"] == value).all()


@pytest.mark.parametrize("through", ["init", "with_init"])
@pytest.mark.parametrize("inner_jit", [False, True])
def test_a_table_is_freed_with_its_rule(through, inner_jit):
    def use():
        table = np.random.default_rng(0).normal(size=(64, 64)).astype("f4")
        add = (jax.jit if inner_jit else lambda f: f)(lambda x: x + table)
        init = lambda key, shape, dtype: add(jax.random.normal(key, shape, dtype))  # noqa: E731
        if through == "init":
            kernels(init)
        else:
            jaxinit.with_init(nn.Dense, Rule(init, role="kernel"))(64).init(KEY, X)
        return weakref.ref(table), weakref.ref(init)

    held = use()
    for _ in range(3):  # a class, then its entry, then what that held
        gc.collect()
    assert [reference() for reference in held] == [None, None]
