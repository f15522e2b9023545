"""Few programs, whatever the shapes, and never a wrong match."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinit
from jaxinit._base.compat import retraced
from jaxinit._init import loops
from jaxinit._sampling import chunks
from tests import zoo
from tests.helpers import (
    AUTO,
    EXPLICIT,
    KEY,
    assert_same_trees,
    assert_shard_local,
    compilations,
    mesh_of,
    needs_nnx,
    nnx,
    reference,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")
normal = jax.random.normal

ELEMENTWISE = [
    lambda k, s: nn.initializers.lecun_normal()(k, s),
    lambda k, s: nn.initializers.xavier_uniform()(k, s).reshape(-1).astype("bfloat16"),
    lambda k, s: jnp.where((x := normal(k, s)) > 0, jnp.exp(x), s[0]) + jnp.ones(s),
    lambda k, s: normal(k, s) - 2 * normal(jax.random.fold_in(k, 1), s),
    lambda k, s: jaxinit.he_normal()(k, s)[None] * 0.5,
]
NEAR_TWINS = [
    lambda k, s: normal(k, s) + jnp.arange(s[1]),
    lambda k, s: normal(k, s) * np.arange(s[0], dtype="f4")[:, None],
    lambda k, s: normal(k, s) + normal(k, (s[0], 1)),
    lambda k, s: normal(k, s) * normal(k, ()),
    lambda k, s: jnp.broadcast_to(normal(k, s[1:]), s),
    lambda k, s: (x := normal(k, s)) / abs(x).max(),
    lambda k, s: normal(k, s).T,
    lambda k, s: normal(k, s)[::-1],
    lambda k, s: jnp.cumsum(normal(k, s), 1),
    lambda k, s: jax.lax.reshape(normal(k, s), s, (1, 0)),
    lambda k, s: jax.random.bits(k, s).view("uint16"),
    lambda k, s: jax.vmap(lambda k: normal(k, s[1:]))(jax.random.split(k, s[0])),
    lambda k, s: jaxinit.normal(np.arange(1.0, s[1] + 1))(k, s),
    lambda k, s: jaxinit.normal(abs(normal(k, ())))(k, s),
]


@pytest.fixture
def one_device(monkeypatch):
    """A machine with one device. The traces that this leaves must not serve a sharded draw."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    with retraced():
        yield


@pytest.mark.parametrize(("seed", "in_jit"), [(0, False), (1, False), (2, False), (3, True)])
def test_near_twins_in_any_shapes(seed, in_jit, request):
    rng = np.random.default_rng(seed)
    shapes = [tuple(map(int, rng.integers(1, 5, 2))), (3, 3)]
    draws = [*ELEMENTWISE, *(NEAR_TWINS if in_jit else NEAR_TWINS[seed::3])]

    def make(key):
        keys = iter(jax.random.split(key, 2 * len(draws)))
        return [draw(next(keys), shape) for draw in draws for shape in shapes]

    expected, init = reference(make)(KEY), functools.partial(jaxinit.init, make)
    if in_jit:
        request.getfixturevalue("one_device")
    assert_same_trees((jax.jit(init) if in_jit else init)(KEY), expected)


@pytest.mark.parametrize("draw", ELEMENTWISE)
def test_a_new_shape_compiles_nothing_and_has_its_own_kernels_values(draw):
    def make(shape, **options):
        module = zoo.Module(lambda m, _: m.param("w", draw, shape))
        return jaxinit.init(module, KEY, None, **options)

    make((2, 3))
    with compilations() as seen:
        got = make((301, 501))
    assert not seen
    assert_same_trees(got, make((301, 501), out_shardings=jax.device_put(0).sharding), tolerance=0)


def test_shapes_of_one_size_share_a_kernel_and_lend_it(monkeypatch):
    monkeypatch.setattr(chunks, "usual_chunk", lambda: (16,))
    shapes = [(30, 20), (2, 300), (600,), (30, 20), (7, 100), (5, 80)]

    def make(key):
        return [
            jnp.tanh(normal(k, s)) for k, s in zip(jax.random.split(key, 6), shapes, strict=True)
        ]

    assert chunks.chunk_shapes(shapes) == [(30, 20)] * 4 + [(16,)] * 2
    shapes[4] = (11, 100)
    assert chunks.chunk_shapes(shapes) == [(30, 20)] * 6
    with compilations() as seen:
        got = jaxinit.init(make, KEY)
    assert len(seen) == 1
    assert_same_trees(got, make(KEY))


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "legacy"])
def test_a_draw_for_each_of_many_keys(key):
    def make(key):
        return [normal(k, (3, 7)) for k in jax.random.split(key, 600)]

    with compilations() as seen:
        got = jaxinit.init(make, key)
    assert len(seen) <= 1
    assert_same_trees(got[::50], make(key)[::50])


class Deep(nn.Module):
    depth: int
    width: int = 32

    @nn.compact
    def __call__(self, x):
        def block(_, x):
            return nn.Dense(self.width, name="down")(nn.Dense(self.width, name="up")(x))

        for _ in range(self.depth):
            x = zoo.Module(block)(x)
        return x


def deep_nnx(key, depth):
    rngs = nnx.Rngs(key)
    return nnx.List([nnx.Dict(up=nnx.Linear(32, 32, rngs=rngs)) for _ in range(depth)])


@pytest.mark.parametrize("scheme", [None, "pytorch"])
@pytest.mark.parametrize("api", ["linen", pytest.param("nnx", marks=needs_nnx)])
def test_inside_jit_the_samplers_do_not_grow_with_depth(api, scheme):
    def make(key, depth):
        if api == "linen":
            return jaxinit.init(Deep(depth), key, np.ones(32, "f4"), scheme=scheme)
        return nnx.state(jaxinit.init(deep_nnx, key, depth, scheme=scheme))

    programs = [jax.jit(make, static_argnums=1).lower(KEY, depth).compile() for depth in (3, 9)]
    shallow, deep = (program.as_text().count(" xor(") for program in programs)
    assert 0 < deep <= shallow
    assert_same_trees(programs[1](KEY), make(KEY, 9))


@pytest.mark.parametrize("scheme", [None, "pytorch"])
@pytest.mark.parametrize("way", ["jit's", "auto", "explicit"])
def test_inside_jit_draws_stay_in_their_shards(way, scheme):
    mesh = mesh_of(EXPLICIT if way == "explicit" else AUTO)
    specs = {"up": P(None, ("x", "y")), "down": P(("x", "y"), None)}
    block = {
        n: {"kernel": NamedSharding(mesh, s), "bias": NamedSharding(mesh, P())}
        for n, s in specs.items()
    }
    shardings = {"params": {f"Module_{i}": block for i in range(3)}}

    def make(key, **options):
        return jaxinit.init(Deep(3, 64), key, np.ones(64, "f4"), scheme=scheme, **options)

    with jax.set_mesh(None if way == "jit's" else mesh):
        key = jax.random.key(0)
        if way == "jit's":
            program = jax.jit(make, out_shardings=shardings).lower(key).compile()
        else:
            program = jax.jit(lambda key: make(key, out_shardings=shardings)).lower(key).compile()
        got = program(key)
    assert_shard_local(program.as_text(), (64, 64))
    assert_same_trees(jax.device_get(got), make(KEY))


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("scheme", [None, "pytorch"])
@pytest.mark.parametrize("kernel_init", [nn.initializers.he_normal(), jaxinit.he_normal()])
def test_inside_jit_on_one_device_all_shapes_share_a_sampler(kernel_init, scheme):
    def make(key, widths):
        layers = [nn.Dense(width, kernel_init=kernel_init) for width in widths]
        return jaxinit.init(nn.Sequential(layers), key, np.ones(3, "f4"), scheme=scheme)

    few, many = (5, 6), (5, 70, 130, 1, 64, 64)
    programs = [jax.jit(make, static_argnums=1).lower(KEY, w).compile() for w in (few, many)]
    shallow, deep = (program.as_text().count(" xor(") for program in programs)
    assert 0 < deep <= shallow
    assert_same_trees(programs[1](KEY), make(KEY, many))


@pytest.mark.usefixtures("one_device")
def test_draws_that_need_several_turns_under_vmap_and_grad(monkeypatch):
    monkeypatch.setattr(loops, "_LEAST_TEMPORARY_BYTES", 150_000)
    shapes = [(70, 70), (9,), (200, 100), (), (3, 2000), (4096,), (4097,)]

    def make(key, scale):
        keys = jax.random.split(key, len(shapes))
        return [(i + 1) * (scale * normal(keys[i], shape)) for i, shape in enumerate(shapes)]

    def both(function):
        def loss(scale, key):
            drawn = function(key, scale)
            return sum(x.ravel()[-1] for x in drawn), drawn

        keys = jax.random.split(KEY)
        return jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0)))(np.float32(2), keys)

    assert_same_trees(both(functools.partial(jaxinit.init, make)), both(make))


@pytest.mark.parametrize("devices", ["one_device", "standard_promotion"], ids=["one", "several"])
def test_inside_jit_temporaries_are_bounded(devices, request):
    request.getfixturevalue(devices)
    x = jax.ShapeDtypeStruct((2048,), "f4")
    program = jax.jit(lambda key: jaxinit.init(Deep(24, 2048), key, x)).lower(KEY).compile()
    memory = program.memory_analysis()
    assert memory.output_size_in_bytes > 800e6 and memory.temp_size_in_bytes < 256e6


def three_draws(key, x):
    keys = jax.random.split(key, 3)
    return [normal(keys[0], x.shape), normal(keys[1], x.shape), normal(keys[2], (4,))]


@pytest.mark.parametrize("devices", ["one_device", "standard_promotion"], ids=["one", "several"])
@pytest.mark.parametrize("scheme", [None, "pytorch"])
def test_a_key_that_jit_closes_over(scheme, devices, request):
    request.getfixturevalue(devices)
    make, x = functools.partial(jaxinit.init, Deep(2, 5), KEY, scheme=scheme), np.ones(3, "f4")
    assert_same_trees(jax.jit(make)(x), make(x))


@pytest.mark.parametrize("devices", ["one_device", "standard_promotion"], ids=["one", "several"])
def test_draws_of_a_symbolic_shape(devices, request):
    request.getfixturevalue(devices)
    rows, x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "f4"), np.ones(5, "f4")
    exported = jax.export.export(jax.jit(functools.partial(jaxinit.init, three_draws)))(KEY, rows)
    assert_same_trees(exported.call(KEY, x), three_draws(KEY, x))


def test_jaxs_check_for_reused_keys():
    x = np.ones(5, "f4")
    with jax.debug_key_reuse(True):
        got = jax.jit(functools.partial(jaxinit.init, three_draws))(jax.random.key(0), x)
        with pytest.raises(jax.errors.KeyReuseError):
            jaxinit.init(lambda key: [normal(key, (2,)), normal(key, (3,))], jax.random.key(0))
    assert_same_trees(got, three_draws(KEY, x))


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["directly", "in jit"])
@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_device(jax.devices()[0]),
        lambda: jax.enable_x64(True),
    ],
    ids=["other bits", "a device", "x64"],
)
def test_a_draw_under_a_local_setting(setting, around):
    def make(key):
        first, second = jax.random.split(key)
        with setting():
            inside = jaxinit.normal()(first, (5,), "float32")
        return inside, jaxinit.normal()(second, (5,))

    assert_same_trees(around(functools.partial(jaxinit.init, make))(KEY), make(KEY))


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("impl", ["threefry2x32", "philox4x32", "rbg"])
@pytest.mark.parametrize("std", [0.5, np.arange(1.0, 33)], ids=["one std", "one a column"])
def test_inside_jit_on_one_device_an_initializer_gives_the_direct_calls_values(impl, std):
    init, shapes = jaxinit.normal(std), [(3, 32, 32), (96, 32), (5, 32)]

    def make(key):
        return [init(jax.random.fold_in(key, i), shape) for i, shape in enumerate(shapes)]

    key = jax.random.key(3, impl=impl)
    assert_same_trees(jax.jit(make)(key), make(key), tolerance=0)
