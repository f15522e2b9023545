"""A rebuilt nnx model is the same model."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinit
from jaxinit import Rule
from tests.helpers import AUTO, EXPLICIT, KEY, assert_same_trees, mesh_of, needs_nnx, nnx

pytestmark = [needs_nnx, pytest.mark.usefixtures("standard_promotion")]
ONES = Rule(jaxinit.ones, role=["kernel", "embedding"])
X = np.ones(4, "f4")
WAYS = {
    "init": lambda make, scheme: jaxinit.init(make, KEY, scheme=scheme),
    "reinit": lambda make, scheme: jaxinit.reinit(make(KEY), KEY, scheme=scheme),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def linear(key, **options):
    return nnx.Linear(4, 4, rngs=nnx.Rngs(key), **options)


@ways
def test_order_methods_closures_and_static_objects(way):
    lock = threading.Lock()

    class Net(nnx.Module):
        def __init__(self, key):
            self.layers = nnx.Dict({f"layer{i}": linear(key) for i in range(12)})
            self.plain = nnx.data({"z": linear(key), "a": linear(key)})
            self.embed, self.lock = nnx.Embed(5, 4, rngs=nnx.Rngs(key)), lock
            self.heads = (
                self.embed.attend,
                lambda x: self.embed.attend(x),
                lambda x, embed=self.embed: embed.attend(x),
                functools.partial(nnx.Embed.attend, self.embed),
                jax.checkpoint(self.embed.attend),
            )

    got, direct = way(lambda key: Net(key), ONES), Net(KEY)
    assert list(got.layers) == list(direct.layers) and list(got.plain) == ["z", "a"]
    assert list(vars(got)) == list(vars(direct)) and got.lock is lock
    assert got.heads[0].__self__ is got.embed
    for head in got.heads:
        np.testing.assert_array_equal(head(X), [4] * 5)


def test_a_new_model_shares_nothing_that_can_change():
    old = nnx.Sequential(linear(KEY), nnx.Dropout(0.5), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    new = jaxinit.reinit(old, KEY, scheme=ONES)
    new.eval()
    new.layers[0].bias[...] += 1
    new.layers[0].bias.set_metadata(tag=1)
    new.extra = nnx.Param(1.0)
    assert not old.layers[1].deterministic and not old.layers[0].bias[...].any()
    assert "tag" not in old.layers[0].bias.get_metadata() and len(jax.tree.leaves(old)) == 6


def test_a_model_made_inside_jit_can_be_changed_there():
    old = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    @jax.jit
    def step(key):
        new = jaxinit.reinit(old, key, scheme="dcgan")
        new.train()
        return new(jnp.ones((2, 4))), new.mean[...]

    np.testing.assert_allclose(step(KEY)[1], 0.01, rtol=1e-5)


def test_init_keeps_the_modules_that_it_was_given():
    backbone = linear(KEY)
    before = backbone.kernel[...]

    def make(key):
        return nnx.Dict(backbone=backbone, head=linear(key))

    assert jaxinit.init(make, KEY).backbone is backbone
    assert (jaxinit.init(make, KEY, scheme=ONES).backbone.kernel[...] == 1).all()
    assert backbone.kernel[...] is before


@pytest.mark.parametrize("kind", ["hijax", "ref"])
@pytest.mark.parametrize("way", [*WAYS, "with_init", "no scheme"])
def test_hijax_and_ref_variables(way, kind):
    with nnx.var_defaults(**{kind: True}):
        direct = linear(KEY)
        assert [p.path for p in jaxinit.describe(direct)] == ["kernel", "bias"]
        if way == "with_init":
            got = jaxinit.with_init(nnx.Linear, ONES)(4, 4, rngs=nnx.Rngs(0))
        else:
            got = WAYS[way](linear, ONES) if way in WAYS else jaxinit.init(linear, KEY)
    expected = direct.kernel[...] if way == "no scheme" else np.ones((4, 4))
    np.testing.assert_allclose(got.kernel[...], expected, atol=1e-6)
    assert type(got.kernel) is type(direct.kernel)
    assert type(got.kernel.get_raw_value()) is type(direct.kernel.get_raw_value())


@pytest.mark.filterwarnings("ignore:Variable hooks")
def test_hooks_survive_and_do_not_run_on_a_draw():
    class Hooked(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.zeros(2), on_set_value=lambda _, value: 2 * value)

    rule = Rule(jaxinit.ones)
    for got in (jaxinit.with_init(Hooked, rule)(), jaxinit.reinit(Hooked(), KEY, scheme=rule)):
        assert got.w[...].tolist() == [1, 1]
        got.w[...] = jnp.ones(2)
        assert got.w[...].tolist() == [2, 2]


def test_an_abstract_model_needs_a_value_for_everything():
    abstract = nnx.eval_shape(lambda: linear(0))
    with pytest.raises(ValueError, match=r"no value to bias\. Use jaxinit\.init"):
        jaxinit.reinit(abstract, KEY, scheme=ONES)


@pytest.mark.parametrize("scheme", [None, "pytorch"])
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("how", ["named", "mesh", "mesh only", "logical"])
def test_sharding_metadata_as_flax_reads_it(how, axis_type, scheme):
    mesh = mesh_of(axis_type)
    metadata = {
        "named": {"out_sharding": NamedSharding(mesh, P(None, "x"))},
        "logical": {"out_sharding": ("embed", "mlp"), "eager_sharding": False},
    }.get(how, {"out_sharding": (None, "x"), "mesh": mesh})
    make = functools.partial(linear, kernel_metadata=metadata)
    with jax.set_mesh(None if how in ("named", "mesh only") else mesh):
        got, expected = jaxinit.init(make, jax.random.key(0), scheme=scheme), make(0)
    assert got.kernel[...].sharding.is_equivalent_to(expected.kernel[...].sharding, 2)
    assert got.kernel[...].is_fully_replicated == (how == "logical")


@needs_nnx
@pytest.mark.parametrize("sharded", [False, True])
def test_nnxs_counters_stay_real(sharded):
    def make(key):
        layer = nnx.Linear(2, 2, rngs=(rngs := nnx.Rngs(key)))
        assert not isinstance(rngs.default.count[...], jax.core.Tracer)
        return layer

    device = jax.device_put(0).sharding
    got = jaxinit.init(make, KEY, out_shardings=device if sharded else None)
    assert_same_trees(nnx.state(got), nnx.state(make(KEY)))
