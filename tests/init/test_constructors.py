"""`init` of a function of a key against the direct call."""

import collections
import functools
import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinit
from tests.helpers import AUTO, EXPLICIT, KEY, assert_same_trees, mesh_of, needs_nnx, nnx

pytestmark = pytest.mark.usefixtures("standard_promotion")
SPLIT = NamedSharding(mesh_of(AUTO), P("x"))


def draw(key, shape=(4,)):
    return jax.random.normal(key, shape)


# Each habit takes a key and the constructor's own Python state, and gives something to keep.


def pops_its_config(key, state):
    return draw(key) * state["config"].pop("std", 1.0) * float(jnp.linspace(1, 2, 3)[1])


def uses_numpys_generator(key, state):
    return draw(key) + state["rng"].normal(size=4).astype("f4")


def shuffles_in_place(key, state):
    order, arrays = np.arange(4, dtype="f4"), []
    for _ in range(3):
        state["rng"].shuffle(order)
        arrays += [jnp.array(order), draw(key) * order.copy()]
    return arrays


def branches_on_a_draw(key, state):
    state["log"].append(bool(draw(key, ()) > 0))
    return jnp.zeros(3 + state["log"][-1]), np.asarray(draw(key)).tolist()


def sizes_by_a_draw(key, _):
    return jnp.arange(jax.random.randint(key, (), 2, 6)), draw(key)[draw(key) > 0]


def places_a_draw(key, _):
    return jax.device_put(draw(key), SPLIT), jax.device_put(draw(key), jax.devices()[2]) * 2


def places_a_constant(*_):
    return jnp.zeros(4, device=SPLIT), jnp.arange(4, device=jax.devices()[1])


def follows_a_sharding(key, _):
    return jax.device_put(jnp.ones(4), (jax.device_put(draw(key), SPLIT) + 1).sharding)


def sets_a_default_device(key, _):
    with jax.default_device(jax.devices()[3]):
        return jax.random.uniform(jax.random.fold_in(key, 1), (4,))


def uses_float64(key, _):
    with jax.enable_x64():
        return draw(key), jnp.ones(2)


def jits_a_part(key, _):
    table = np.arange(4, dtype="f4")
    part = jax.jit(lambda key: dict.fromkeys(["params", "ema"], draw(key) * table))(key)
    return part, jax.jit(draw, out_shardings=SPLIT)(key)


def orders_its_layers(key, _):
    keys = jax.random.split(key, 12)
    return collections.defaultdict(list, {f"layer{i}": draw(k) for i, k in enumerate(keys)})


def transforms(key, _):
    stack = jax.vmap(draw)(jax.random.split(key, 3))
    return jax.grad(lambda x: jax.nn.relu(x).sum())(stack), jax.lax.map(jnp.tanh, stack)


def takes_jaxinits(key, _):
    return jaxinit.he_normal()(key, (4, 3)), jaxinit.orthogonal()(key, (3, 3)).at[0].set(0)


HABITS = [
    pops_its_config, uses_numpys_generator, shuffles_in_place, branches_on_a_draw, sizes_by_a_draw,
    places_a_draw, places_a_constant, follows_a_sharding, sets_a_default_device, uses_float64,
    jits_a_part, orders_its_layers, transforms, takes_jaxinits,
]  # fmt: skip


def built(way, habits):
    state = {"config": {"std": 0.02}, "rng": np.random.default_rng(0), "log": [], "runs": 0}

    def make(key):
        state["runs"] += 1
        keys = jax.random.split(key, len(habits))
        return {f"{99 - i}": habit(keys[i], state) for i, habit in enumerate(habits)}

    return way(make), state


def assert_as_direct(habits):
    got, ours = built(lambda make: jaxinit.init(make, KEY), habits)
    expected, theirs = built(lambda make: make(KEY), habits)
    assert ours["runs"] == 1 and ours["log"] == theirs["log"]
    assert_same_trees(got, expected)
    assert list(got) == list(expected)
    for name, part in expected.items():
        assert not isinstance(part, dict) or list(got[name]) == list(part)
    pairs = [(a, b) for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True)]
    for a, b in pairs:
        assert type(a) is type(b)
        if isinstance(b, jax.Array):
            assert a.committed == b.committed and a.sharding.is_equivalent_to(b.sharding, b.ndim)
    assert len({id(a) for a, _ in pairs}) == len({id(b) for _, b in pairs})


@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_each_habit(habit):
    assert_as_direct([habit])


@pytest.mark.parametrize("seed", range(6))
def test_random_constructors(seed):
    assert_as_direct(list(np.random.default_rng(seed).choice(HABITS, 5)))


@needs_nnx
@pytest.mark.parametrize("seed", range(3))
def test_random_nnx_constructors_give_the_same_function(seed):
    class Net(nnx.Module):
        def __init__(self, key, rng):
            rngs = nnx.Rngs(key)
            names = rng.permutation([f"layer{i}" for i in range(12)])
            self.layers = nnx.Dict({str(n): nnx.Linear(4, 4, rngs=rngs) for n in names})
            self.layers[names[0]].kernel[...] *= rng.uniform()
            self.layers[names[1]].kernel = self.layers[names[2]].kernel
            self.embed = nnx.Embed(5, 4, rngs=rngs)
            self.head = [self.embed.attend, lambda x: self.embed.attend(x)][rng.integers(2)]

        def __call__(self, x):
            for layer in self.layers.values():
                x = jnp.tanh(layer(x)) + x
            return self.head(x)

    got = jaxinit.init(lambda key: Net(key, np.random.default_rng(seed)), KEY)
    expected = Net(KEY, np.random.default_rng(seed))
    np.testing.assert_allclose(got(jnp.ones(4)), expected(jnp.ones(4)), rtol=1e-4)


def test_what_does_not_depend_on_the_key_is_real_at_once():
    @functools.lru_cache
    def table(size):
        return jnp.sin(jnp.arange(size))

    jaxinit.init(lambda key: draw(key) + table(4), KEY)
    assert not isinstance(table(4), jax.core.Tracer)


def test_a_draw_that_is_kept_elsewhere_still_works():
    kept = []

    class Plain:
        __slots__ = ("w",)

    def make(key):
        kept.append(draw(key))
        plain = Plain()
        plain.w = (draw(key, (2,)),)
        return plain, functools.partial(jnp.add, draw(key, (3,)))

    plain, add = jaxinit.init(make, KEY)
    assert type(plain.w[0]) is type(add.args[0]) is type(draw(KEY))
    assert_same_trees([jax.jit(jnp.negative)(kept[0]), kept[0] + 0], [-draw(KEY), draw(KEY)])


def test_an_array_that_an_inner_jit_holds_is_not_remembered():
    def model(table):
        inner = jax.jit(lambda key: jnp.cumsum(draw(key)) * table)
        return nn.Dense(4, bias_init=lambda key, *_: inner(key))

    first, x = np.ones(4, "f4"), np.ones(2, "f4")
    before = jaxinit.init(model(first), KEY, x)
    first[:] = 5
    jax.clear_caches()
    assert_same_trees(jaxinit.init(model(np.ones(4, "f4")), KEY, x), before, tolerance=0)


def test_every_linen_variable_can_be_donated():
    class Averaged(nn.Module):
        @nn.compact
        def __call__(self):
            self.variable("ema", "w", lambda w=self.param("w", draw): w)  # noqa: B008

    variables = jaxinit.init(Averaged(), KEY)
    jax.jit(lambda v: jax.tree.map(jnp.negative, v), donate_argnums=0)(variables)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(variables))


def test_the_constructors_own_error_comes_from_its_only_run():
    runs = []

    def make(_):
        runs.append(1)
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        jaxinit.init(make, KEY)
    assert len(runs) == 1


def test_the_log_names_the_route(caplog):
    def sets_a_mesh(key):
        with jax.set_mesh(SPLIT.mesh):
            return jax.device_put(draw(key), P("x"))

    caplog.set_level(logging.INFO, "jaxinit")
    jaxinit.init(draw, KEY)
    assert jaxinit.init(sets_a_mesh, KEY).sharding == SPLIT
    deferred, direct = caplog.messages
    assert "ran once" in deferred and "called directly" in direct and "set_mesh" in direct


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_under_a_mesh_it_runs_once_and_placements_hold(axis_type):
    mesh, runs = mesh_of(axis_type), []
    split = NamedSharding(mesh, P("x"))

    def make(key):
        runs.append(float(jnp.linspace(0, 1, 3)[1]))
        assert isinstance(jnp.ones(4), jax.core.Tracer)
        return jax.device_put(draw(key), split), jnp.zeros(4, device=split), draw(key)

    with jax.set_mesh(mesh):
        *placed, free = jaxinit.init(make, jax.random.key(0))
    assert runs == [0.5] and free.is_fully_replicated
    assert all(x.sharding.is_equivalent_to(split, 1) for x in placed)
    np.testing.assert_allclose(placed[0], draw(KEY), atol=1e-6)


@pytest.mark.parametrize("derived", [False, True])
def test_a_schemes_draw_lies_where_the_original_would(derived):
    def make(key):
        w = jax.device_put(draw(key), SPLIT)
        return {"w": w * 2 if derived else w}

    w = jaxinit.init(make, KEY, scheme=jaxinit.Rule(jaxinit.uniform()))["w"]
    assert w.sharding.is_equivalent_to(SPLIT, 1) and w.min() >= 0


def test_a_sharded_parameter_that_had_to_be_whole_is_reported(caplog):
    def make(key):
        return draw(key) / float(draw(key).std())

    with jax.set_mesh(SPLIT.mesh):
        assert jaxinit.init(make, jax.random.key(0), out_shardings=P("x")).sharding == SPLIT
    assert "whole on every device" in caplog.text


def test_with_jit_disabled():
    layer, x = jaxinit.with_init(nn.Dense, "Xavier")(3), np.ones(2, "f4")

    def everything():
        variables = jaxinit.init(layer, KEY, jax.ShapeDtypeStruct((2,), "f4"))
        again = jaxinit.reinit(layer, KEY, x, variables=variables, scheme="pytorch")
        return variables, again, layer.init(KEY, x), jaxinit.init(layer, KEY, x, scheme="keras")

    with jax.disable_jit():
        got = everything()
    assert_same_trees(got, everything())


def test_a_chain_of_dependent_parameters_takes_linear_work(monkeypatch):
    from jaxinit._init.accelerator.cut import Piece

    def chain(key, length):
        weights = [draw(key)]
        for _ in range(length):
            weights.append(weights[-1] + 1)
        return weights

    looks = collections.Counter()
    monkeypatch.setattr(
        Piece,
        "__getattribute__",
        lambda self, name: (looks.update([length]), object.__getattribute__(self, name))[1],
    )
    for length in (30, 300):
        np.testing.assert_allclose(
            jaxinit.init(chain, KEY, length)[-1], draw(KEY) + length, atol=1e-3
        )
    assert looks[300] < 11 * looks[30]


def test_a_constructor_may_delete_what_it_has_used():
    def make(key):
        scale = jax.device_put(np.full(4, 3.0, "f4"))
        weights = jax.random.normal(key, (4,)) * scale
        scale.delete()
        return weights

    np.testing.assert_allclose(jaxinit.init(make, KEY), make(KEY), rtol=1e-6)


def test_a_constructor_that_differentiates_a_custom_rule():
    @jax.custom_vjp
    def halved_gradient(x):
        return x

    halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def make(key):
        x = jax.random.normal(key, (3,))
        return jax.grad(lambda x: (halved_gradient(x) ** 2).sum())(x)

    assert_same_trees(jaxinit.init(make, KEY), make(KEY))


def test_an_input_that_the_constructor_does_not_take():
    with pytest.raises(TypeError, match="forward=lambda model"):
        jaxinit.init(lambda key: {"w": jax.random.normal(key, (3,))}, KEY, np.ones(3))
    with pytest.raises(TypeError) as caught:
        jaxinit.init(lambda key, width: len(width), KEY, 3)
    assert "forward=" not in "".join(getattr(caught.value, "__notes__", ()))
