import functools
import io
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinit
from jaxinit._init import runner
from tests import zoo
from tests.helpers import KEY, assert_same_trees, compilations, needs_nnx, nnx
from tests.zoo import Block, Module, scanned

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = zoo.noise(2, 6)
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


def ordinary(m, x, train=False):
    x = nn.BatchNorm(not train)(nn.Dense(6, param_dtype=jnp.bfloat16)(x))
    return nn.Dropout(0.5, deterministic=not train)(nn.Conv(3, (2,))(x))


def data_dependent(m, x):
    y = nn.Dense(4)(x)
    return y * m.param("scale", lambda _: 1 / nn.relu(y + 9).std(0))


def derived(m, x):
    w = m.param("w", nn.initializers.normal(), (6, 6))
    a, b = m.param("pair", lambda key: tuple(jnp.split(jax.random.uniform(key, (4,)), 2)))
    return x @ m.param("tied", lambda _: w.T) @ m.param("same", lambda _: w) + a.sum() + b.sum()


def custom(m, x):
    m.param("poisson", lambda key: jax.random.poisson(key, 3.0, (5,)))
    m.param("gamma", lambda key: jax.random.gamma(key, 2.0, (5,)))
    m.param("mixed", lambda key: jax.random.normal(jax.random.split(key, 3)[1], (4,), jnp.float16))
    m.param("seeded", lambda _: jax.random.normal(jax.random.key(5), (3,)))
    m.param("numpy", lambda _: np.arange(3.0))
    m.param("weak", lambda _: jnp.full(3, 2.0))
    m.param("python", lambda _: 1.5)
    m.param("ours", jaxinit.blocks(["orthogonal", "zeros"]), (4, 4))
    m.variable("state", "key", lambda: m.make_rng("params"))
    m.variable("state", "input", lambda: x)


def with_callback(m, x):
    double = lambda v: jax.pure_callback(lambda a: 2 * np.asarray(a), jax.typeof(v), v)  # noqa: E731
    m.param("w", lambda key: double(jax.random.normal(key, (3,))))


def sown(m, x):
    for _ in range(3):
        x = x + nn.gelu(nn.Dense(6)(x))
        m.sow("log", "x", x)


def drop_path(m, x):
    for rate in [float(r) for r in jnp.linspace(0, 0.1, 2)]:
        x = nn.Dense(6)(x) * (1 - rate)


def untraceable(m, x):
    x = nn.Dense(6)(x)
    return nn.Dense(3 if float(x.sum()) > 0 else 4)(x)


BODIES = {
    "scan": lambda m, x: scanned(nn.remat(Block), 1)()(x, None),
    "remat_and_jit": lambda m, x: nn.jit(Block)()(nn.remat(Block)()(x)[0]),
    "rnn": lambda m, x: nn.RNN(nn.GRUCell(4))(x[None]),
    "spectral": lambda m, x: nn.SpectralNorm(nn.Dense(3))(x, update_stats=True),
} | {
    f.__name__: f
    for f in (
        ordinary,
        data_dependent,
        derived,
        custom,
        with_callback,
        sown,
        drop_path,
        untraceable,
    )
}


@pytest.mark.parametrize("name", BODIES)
def test_equals_module_init(name):
    module = Module(BODIES[name])
    got, expected = jaxinit.init(module, KEY, X), module.init(KEY, X)
    assert_same_trees(got, expected)
    weak = [[getattr(x, "weak_type", None) for x in jax.tree.leaves(t)] for t in (got, expected)]
    assert weak[0] == weak[1]


@pytest.mark.parametrize("name", ["scan", "data_dependent", "derived", "untraceable"])
def test_with_a_scheme_equals_reinit(name):
    module = Module(BODIES[name])
    scheme = jaxinit.Rule(jaxinit.normal(), path="w" if name == "derived" else "*kernel")
    expected = jaxinit.reinit(module, KEY, X, variables=jaxinit.init(module, KEY, X), scheme=scheme)
    assert_same_trees(jaxinit.init(module, KEY, X, scheme=scheme), expected)


def test_a_replaced_original_is_not_computed():
    calls = []

    def counted(key, shape, dtype):
        like = jax.ShapeDtypeStruct(shape, dtype)
        return jax.pure_callback(lambda: calls.append(1) or np.ones(shape, dtype), like)

    layer = nn.Dense(3, kernel_init=counted)
    jax.block_until_ready(jaxinit.init(layer, KEY, X, scheme="Xavier"))
    assert not calls
    jax.block_until_ready(jaxinit.init(layer, KEY, X))
    assert calls


@pytest.mark.parametrize(
    "key",
    [
        jax.random.PRNGKey(3),
        jax.random.key(3, impl="rbg"),
        jax.random.key(3, impl="philox4x32"),
        {"params": KEY, "dropout": jax.random.key(1)},
    ],
    ids=["legacy", "rbg", "philox", "dict"],
)
def test_keys_and_keywords(key):
    module, options = Module(ordinary), {"train": True, "mutable": ["params", "batch_stats"]}
    assert_same_trees(jaxinit.init(module, key, X, **options), module.init(key, X, **options))


@pytest.mark.parametrize("setting", [jax.enable_x64(True), jax.threefry_partitionable(False)])
def test_settings_reach_every_program(setting):
    module = Module(lambda m, x: m.param("w", nn.initializers.normal(), (3, 5)))
    default = jaxinit.init(module, KEY, X)
    with setting:
        got = jaxinit.init(module, KEY, X)
        assert_same_trees(got, module.init(KEY, X))
    assert not np.allclose(got["params"]["w"], default["params"]["w"])


def test_method_and_shapes_for_inputs():
    layer = nn.Embed(5, 6)
    assert_same_trees(
        jaxinit.init(layer, KEY, SHAPE, method="attend"), layer.init(KEY, X, method="attend")
    )
    assert_same_trees(jaxinit.init(Module(drop_path), KEY, SHAPE), Module(drop_path).init(KEY, X))
    with pytest.raises(ValueError, match="depend on the values of an input"):
        jaxinit.init(Module(data_dependent), KEY, SHAPE)


def test_side_effects_happen_once_and_in_order():
    seen = []

    def body(m, x):
        for i in range(3):
            x = nn.Dense(6)(x)
            jax.debug.callback(lambda _, i=i: seen.append(i), x, ordered=True)

    got = jaxinit.init(Module(body), KEY, X)
    jax.effects_barrier()
    assert seen == [0, 1, 2]
    assert_same_trees(got, Module(body).init(KEY, X))


def test_inside_jit_and_vmap():
    module, keys = Module(data_dependent), jax.random.split(KEY, 2)
    expected = jax.vmap(module.init, (0, None))(keys, X)
    assert_same_trees(jax.vmap(lambda key: jaxinit.init(module, key, X))(keys), expected)
    first = jax.jit(lambda x: jaxinit.init(module, keys[0], x))(X)
    assert_same_trees(first, jax.tree.map(lambda x: x[0], expected))


def test_the_users_error_arrives_as_it_is():
    class Mine(Exception):
        pass

    def body(m, x):
        raise Mine("my message")

    for x in (X, SHAPE):
        with pytest.raises(Mine, match="my message") as caught:
            jaxinit.init(Module(body), KEY, x)
        assert caught.value.__context__ is None


def twin(constant, axis, table, nested):
    """A program that differs from its twins in just one of these."""

    def make(key):
        x = jax.random.normal(key, (3, 3))
        return jnp.cumsum(x, axis) * table + jnp.copysign(1.0, constant) + constant

    def in_a_loop(key):
        return jax.lax.fori_loop(0, 1, lambda *_: make(key), jnp.zeros((3, 3)))

    return {"plain": make, "jit": jax.jit(make), "loop": in_a_loop}[nested]


@pytest.mark.parametrize("nested", ["plain", "jit", "loop"])
@settings(max_examples=6)
@given(st.sampled_from([(0.0, -0.0), (1.0, 2.0), (3.0, 3.001)]), st.integers(0, 8), st.booleans())
def test_near_twins_never_share_a_program(nested, constants, entry, on_device):
    table = np.ones((3, 3), "f4")
    other = table.copy()
    other.flat[entry] = 2
    table, other = (jnp.asarray(t) if on_device else t for t in (table, other))
    a, b = constants
    twins = [twin(*o, nested) for o in [(a, 0, table), (b, 0, table), (a, 1, table), (a, 0, other)]]
    expected = [make(KEY) for make in twins]
    assert_same_trees(jaxinit.init(lambda key: [make(key) for make in twins], KEY), expected)
    assert_same_trees([jaxinit.init(make, KEY) for make in twins], expected)


def deep_linen(depth, width):
    block = nn.remat(Module)
    layers = [
        block(lambda m, x, i=i: nn.Dense(width, kernel_init=nn.initializers.normal(1 / (i + 1)))(x))
        for i in range(depth)
    ]
    return functools.partial(jaxinit.init, nn.Sequential(layers)), (np.ones(width, "f4"),)


def deep_nnx(depth, width):
    def make(key):
        rngs = nnx.Rngs(key)
        return nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(depth)])

    return functools.partial(jaxinit.init, make), ()


def deep_equinox(depth, width):
    return functools.partial(
        jaxinit.init, lambda key: eqx.nn.MLP(width, width, width, depth, key=key)
    ), ()


@pytest.mark.parametrize(
    "deep", [deep_linen, pytest.param(deep_nnx, marks=needs_nnx), deep_equinox]
)
def test_compilations_do_not_grow_with_depth_or_come_again(deep):
    jax.clear_caches()
    counts, other = [], jax.random.key(1)
    for depth, width, key in [(3, 17, KEY), (24, 19, KEY), (24, 19, other)]:
        init, inputs = deep(depth, width)
        with compilations() as seen:
            init(key, *inputs)
        counts.append(len(seen))
    assert counts[0] > 0 == counts[1] == counts[2]


def test_any_pytree():
    def make(key, width):
        return {"mlp": eqx.nn.MLP(3, 2, width, 2, key=key), "name": "net", "n": width}

    assert_same_trees(jaxinit.init(make, KEY, 5), make(KEY, 5))
    rule = jaxinit.Rule(jaxinit.ones, path="*/weight")
    assert (jaxinit.init(make, KEY, width=5, scheme=rule)["mlp"].layers[1].weight == 1).all()
    with pytest.raises(ValueError, match="Pass fan_in="):
        jaxinit.init(make, KEY, 5, scheme=jaxinit.Rule("he_normal", path="*/weight"))


def test_an_array_outside_the_leaves_is_no_tracer():
    def make(key):
        shift = jax.random.normal(key, (2,))
        return {"w": jnp.ones(2), "f": lambda x: x + shift}

    np.testing.assert_array_equal(jaxinit.init(make, KEY)["f"](1.0), make(KEY)["f"](1.0))


def nnx_model(key):
    rngs = nnx.Rngs(key)
    stack = nnx.vmap(lambda rngs: nnx.Linear(6, 6, rngs=rngs))(
        nnx.Rngs(jax.random.split(rngs(), 3))
    )
    model = nnx.Dict(a=nnx.Linear(6, 6, rngs=rngs), b=nnx.Linear(6, 6, rngs=rngs), stack=stack)
    model.b.kernel = model.a.kernel
    model.norm, model.drop, model.rngs = (
        nnx.BatchNorm(6, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        rngs,
    )
    return model


@needs_nnx
def test_nnx_as_if_called_directly(caplog):
    caplog.set_level("INFO", "jaxinit")
    got, expected = jaxinit.init(nnx_model, KEY), nnx_model(KEY)
    assert got.a.kernel is got.b.kernel
    assert "its draws were deferred" in caplog.text
    assert nnx.graphdef(got) == nnx.graphdef(expected)
    np.testing.assert_array_equal(got.drop(X), expected.drop(X))
    assert_same_trees(nnx.state(got), nnx.state(expected))
    schemed = jaxinit.init(nnx_model, KEY, scheme="pytorch")
    assert_same_trees(
        nnx.state(schemed), nnx.state(jaxinit.reinit(nnx_model(KEY), KEY, scheme="pytorch"))
    )
    with pytest.raises(TypeError, match=r"jaxinit\.reinit"):
        jaxinit.init(expected, KEY)


@needs_nnx
def test_a_closed_over_rngs_advances():
    ours, theirs = nnx.Rngs(3), nnx.Rngs(3)
    got = jaxinit.init(lambda _: nnx.Linear(2, 2, rngs=ours), KEY)
    assert_same_trees(nnx.state((got, ours)), nnx.state((nnx.Linear(2, 2, rngs=theirs), theirs)))


@pytest.mark.parametrize(
    ("terminal", "delay", "shown"), [(True, 1e-9, True), (True, 60, False), (False, 1e-9, False)]
)
def test_progress_shows_only_late_and_only_to_a_person(terminal, delay, shown, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(runner, "PROGRESS_DELAY", delay)
    monkeypatch.setattr(runner, "PROGRESS_INTERVAL", 0)
    jaxinit.init(nn.Dense(3), KEY, X)
    assert ("jaxinit" in stream.getvalue()) == shown


def test_two_hosts_give_one_hosts_weights():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.init.two_hosts", str(port)]
    options = {
        "cwd": Path(__file__).parents[2],
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    hosts = [subprocess.Popen([*command, str(i)], text=True, **options) for i in range(2)]
    try:
        outputs = [host.communicate(timeout=180)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert all("shards match" in output for output in outputs), outputs


def test_a_dict_of_inputs_keeps_its_order():
    module = Module(lambda m, x: [nn.Dense(3)(value) for value in x.values()])
    expected = module.init(KEY, {"text": X, "image": X.T})
    for text in (X, SHAPE):
        assert_same_trees(jaxinit.init(module, KEY, {"text": text, "image": X.T}), expected)


@needs_nnx
def test_an_rngs_argument_advances():
    rngs = nnx.Rngs(0)
    first, second = (jaxinit.init(lambda _, r: nnx.Linear(3, 3, rngs=r), KEY, rngs) for _ in "ab")
    assert not np.allclose(first.kernel[...], second.kernel[...])


def test_the_users_jit_caches_stay_as_they_are():
    script = """
import flax.linen as nn, jax, jaxinit
traces = []
mine = jax.jit(lambda x: traces.append(1) or x)
mine(1.0)
Jitted = nn.jit(nn.Dense)
twins = nn.Sequential([Jitted(2), Jitted(2), Jitted(2)])
assert {p.layer for p in jaxinit.describe(twins, jax.numpy.ones(2))} == {"dense"}
mine(1.0)
assert len(traces) == 1
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_swapped_operands_never_share_a_program():
    def make(key, swap):
        x = jax.random.normal(key, (3,))
        y = jnp.cumsum(x)
        return y - x if swap else x - y

    got = jaxinit.init(lambda key: [make(key, False), make(key, True)], KEY)
    assert_same_trees(got, [make(KEY, False), make(KEY, True)])
