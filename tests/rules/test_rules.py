import pickle
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinit
from jaxinit import Rule
from tests import zoo
from tests.helpers import (
    APIS,
    AUTO,
    EXPLICIT,
    KEY,
    assert_fits,
    assert_same_trees,
    compilations,
    cut,
    f64,
    mesh_of,
    needs_nnx,
    nnx,
)  # fmt: skip
from tests.zoo import scanned

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = jnp.ones((2, 8))
OTHER = jax.random.key(1)
KERNELS = Rule(jaxinit.normal(1.0), role="kernel")


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        boxed = nn.with_partitioning(nn.initializers.normal(), (None, "x"))
        x = nn.Dense(8, kernel_init=boxed, param_dtype=jnp.bfloat16, name="body")(x)
        x = nn.BatchNorm(use_running_average=False, name="norm")(x)
        return nn.Dense(4, bias_init=nn.initializers.normal(), name="head")(x)


def nnx_net(first=False):
    rngs = nnx.Rngs(0)
    model = nnx.Dict(first=nnx.Linear(8, 8, rngs=rngs)) if first else nnx.Dict()
    model.embed = nnx.Embed(8, 8, param_dtype=jnp.bfloat16, rngs=rngs)
    model.norm, model.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model.body, model.head = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
    model.head.kernel = model.embed.embedding
    return model


@pytest.fixture(scope="module")
def variables():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return jaxinit.init(Net(), KEY, X)


def test_linen_reinit_changes_only_what_it_matches(variables):
    before = jax.tree.map(np.array, variables)
    scheme = [Rule(jaxinit.zeros, path="head/*"), KERNELS]
    new = jaxinit.reinit(Net(), OTHER, X, variables=variables, scheme=scheme)
    assert_same_trees(variables, before, tolerance=0)
    assert jax.tree.structure(new) == jax.tree.structure(variables)
    assert not any(leaf.any() for leaf in jax.tree.leaves(new["params"]["head"]))
    body = new["params"]["body"]["kernel"]
    assert (body.names, body.value.dtype) == ((None, "x"), jnp.bfloat16)
    assert f64(body.value).std() == pytest.approx(1, rel=0.3)
    assert new["params"]["norm"]["scale"] is variables["params"]["norm"]["scale"]
    assert new["batch_stats"]["norm"]["var"] is variables["batch_stats"]["norm"]["var"]


def test_restored_and_frozen_variables_keep_their_form(variables):
    given = nn.FrozenDict(jax.tree.map(lambda x: np.asarray(x, np.float16), nn.unbox(variables)))
    new = jaxinit.reinit(Net(), OTHER, X, variables=given, scheme="pytorch")
    assert isinstance(new, nn.FrozenDict)
    assert {leaf.dtype for leaf in jax.tree.leaves(new)} == {np.dtype("float16")}


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_shardings_survive(variables, axis_type):
    sharding = NamedSharding(mesh_of(axis_type), P("y"))
    new = jaxinit.reinit(
        Net(), OTHER, X, variables=jax.device_put(variables, sharding), scheme="keras"
    )
    assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in jax.tree.leaves(new))
    assert_same_trees(new, jaxinit.reinit(Net(), OTHER, X, variables=variables, scheme="keras"), 0)


def test_inside_jit(variables):
    def redo(key, variables):
        return jaxinit.reinit(Net(), key, X, variables=variables, scheme="pytorch")

    assert_same_trees(jax.jit(redo)(OTHER, variables), redo(OTHER, variables))


@needs_nnx
def test_nnx_reinit_keeps_ties_and_state():
    model = nnx_net()
    model.drop(model.norm(zoo.noise(4, 8)))
    before = nnx.state(nnx.clone(model))
    new = jaxinit.reinit(model, OTHER, scheme=[Rule(jaxinit.ones, path="head/kernel"), "pytorch"])
    assert new.head.kernel is new.embed.embedding
    assert new.head.kernel.dtype == jnp.bfloat16 and (new.embed.embedding[...] == 1).all()
    rest = nnx.Not(nnx.Param)
    assert_same_trees(nnx.state(new, rest), nnx.state(model, rest), tolerance=0)
    new.drop(new.norm(zoo.noise(4, 8)))
    assert_same_trees(nnx.state(model), before, tolerance=0)


@needs_nnx
def test_a_parameter_that_keeps_its_path_keeps_its_value():
    short, long = (jaxinit.reinit(nnx_net(first), OTHER, scheme=KERNELS) for first in (False, True))
    assert not np.allclose(nnx_net().body.kernel[...], nnx_net(True).body.kernel[...])
    np.testing.assert_array_equal(short.body.kernel[...], long.body.kernel[...])
    assert not np.allclose(long.first.kernel[...], long.body.kernel[...])


@needs_nnx
@pytest.mark.parametrize("scheme", ["pytorch", [KERNELS, Rule(jaxinit.ones, layer="embed")]])
def test_disagreement_on_a_tied_weight(scheme):
    with pytest.raises(ValueError, match="one tied weight"):
        jaxinit.reinit(nnx_net(), KEY, scheme=scheme)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("api", APIS)
def test_an_orbax_checkpoint_restores(api, variables, tmp_path):
    import orbax.checkpoint as ocp

    if api == "linen":
        old, new = variables, jaxinit.reinit(Net(), OTHER, X, variables=variables, scheme="keras")
    else:
        old, new = nnx.state(nnx_net()), nnx.state(jaxinit.reinit(nnx_net(), OTHER, scheme=KERNELS))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", new)
        checkpointer.wait_until_finished()
        assert_same_trees(checkpointer.restore(tmp_path / "model", old), new, tolerance=0)


class Layer(nn.Module):
    use_bias: bool = True

    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(x.shape[-1], self.use_bias, name="dense")(x), None


def stack(api, axis, scheme, width=256, use_bias=True, **options):
    """Eight layers' kernels, layer first."""
    if api == "linen":
        module = scanned(Layer, axis, 8)(use_bias)
        variables = jaxinit.init(module, KEY, jnp.ones(width), None, scheme=scheme, **options)
        return np.moveaxis(f64(variables["params"]["dense"]["kernel"]), axis, 0)
    make = nnx.vmap(
        lambda: nnx.Linear(width, width, use_bias=use_bias, rngs=nnx.Rngs(0)),
        axis_size=8,
        out_axes=axis,
    )
    model = jaxinit.reinit(make(), KEY, scheme=scheme, **options)
    return np.moveaxis(f64(model.kernel[...]), axis, 0)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("library", [jaxinit, jax.nn.initializers])
def test_stacked_layers_differ_and_have_one_layers_std(api, axis, library):
    kernels = stack(api, axis, Rule(library.lecun_normal(), role="kernel"))
    np.testing.assert_allclose(kernels.std((1, 2)), 0.0625, rtol=0.015)
    assert abs(np.corrcoef(kernels.reshape(8, -1)) - np.eye(8)).max() < 0.02


@pytest.mark.parametrize("api", APIS)
def test_an_ambiguous_stack_is_read_or_asks_for_its_axis(api):
    rule = Rule(jaxinit.orthogonal(), role="kernel")
    if api == "nnx":  # with no forward pass
        with pytest.raises(ValueError, match="Pass stack_axis=0 or 1 or 2"):
            stack(api, 1, rule, 8, False)
    q = stack(api, 1, rule, 8, False, stack_axis=1 if api == "nnx" else None)
    np.testing.assert_allclose(q @ q.mT, np.broadcast_to(np.eye(8), q.shape), atol=1e-5)


@needs_nnx
def test_gates_are_drawn_one_by_one_but_blocks_and_arrays_see_them_all():
    scheme = [
        Rule(jax.nn.initializers.orthogonal(), role="recurrent_kernel"),
        Rule(jaxinit.blocks(jaxinit.xavier_normal(), 4), role="kernel"),
        Rule(jaxinit.constant(np.arange(256.0)), role="bias"),
    ]
    params, _ = zoo.cell("OptimizedLSTMCell", 192, 64).under("nnx", scheme)
    for q in np.split(params["dense_h/kernel"], 4, axis=1):
        np.testing.assert_allclose(q.T @ q, np.eye(64), atol=1e-5)
    assert_fits(params["dense_i/kernel"], cut(128**-0.5 / cut(1).std()))
    np.testing.assert_array_equal(params["dense_h/bias"], np.arange(256))


def test_structured_initializers_know_the_layout():
    def output(layer, init):
        return f64(layer.under("linen", Rule(init, role="kernel"))[1](*layer.inputs))

    for layer in [
        zoo.conv(6, 6, (4,), feature_group_count=3),
        zoo.conv(6, 6, (4,), "ConvTranspose"),
        zoo.conv(6, 6, (4,), "ConvTranspose", transpose_kernel=True),
    ]:
        np.testing.assert_array_equal(output(layer, jaxinit.dirac()), layer.inputs[0])
    for layer, init in [
        (zoo.einsum("bhd,khd->bhk", (8, 3, 5), (4, 3, 5)), jaxinit.orthogonal()),
        (zoo.conv(6, 12, (3,), feature_group_count=2), jaxinit.delta_orthogonal()),
        (zoo.conv(6, 9, (2,), "ConvTranspose", transpose_kernel=True), jaxinit.delta_orthogonal()),
    ]:
        norms = [np.linalg.norm(x, axis=-1) for x in (output(layer, init), layer.inputs[0])]
        np.testing.assert_allclose(*norms, rtol=1e-5)
    up = zoo.conv(6, 4, (5,), "ConvTranspose", strides=2, transpose_kernel=True)
    assert np.ptp(output(up, jaxinit.icnr(2)).reshape(4, 12, 2, 4), axis=2).max() < 1e-5


def test_own_fans_and_axes_win_and_a_bias_gets_its_kernels():
    layer = zoo.general((20, 10), (30, 400))
    for init, fan in [
        (jaxinit.lecun_normal(fan_in=9), 9),
        (jaxinit.lecun_normal(in_axis=-2), 6000),
    ]:
        kernel = layer.under("linen", Rule(init, role="kernel"))[0]["kernel"]
        assert f64(kernel).std() == pytest.approx(fan**-0.5, rel=0.01)
    bias = layer.under("linen", Rule(jaxinit.lecun_normal(), role="bias"))[0]["bias"]
    assert f64(bias).std() == pytest.approx(200**-0.5, rel=0.02)


def test_conditions():
    def matched(**conditions):
        described = jaxinit.describe(Net(), X, scheme=Rule("zeros", **conditions))
        return {p.path for p in described if p.initializer}

    assert (
        matched(path="*l")
        == matched(layer="Dense", role="KERNEL")
        == {"body/kernel", "head/kernel"}
    )
    assert matched(layer=nn.BatchNorm, role="*") == {"norm/scale", "norm/bias"}
    assert matched(layer=Net, path=["n*", "h*"], role="bias") == {"norm/bias", "head/bias"}


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (lambda: Rule(jaxinit.zeros, path="haed/*"), "matches no parameter. The nearest: head/"),
        (lambda: Rule(jaxinit.zeros), "would overwrite a norm's scale: norm/scale"),
        (lambda: Rule(jax.nn.initializers.normal(), path="head/*"), "give a bias random values"),
        (lambda: "pytroch", "Did you mean 'pytorch'?"),
        (lambda: Rule(jaxinit.zeros, role="weight"), "Unknown role 'weight'"),
        (lambda: Rule(jaxinit.zeros, layer="linear"), "Unknown layer 'linear'"),
        (lambda: Rule(lambda k, s, d: jnp.ones(3), role="bias"), "of shape (8,), got shape (3,)"),
        (lambda: Rule(jaxinit.he_normal(), role="scale"), "norm/scale: he_normal() needs fan_in"),
        (lambda: jaxinit.zeros, "Write Rule(zeros, role='kernel')"),
        (lambda: "BilinearFiller", "needs a ConvTranspose"),
    ],
)
def test_bad_schemes_are_refused_before_anything_is_drawn(scheme, message, variables):
    late = Rule(jaxinit.uniform(), path="body/kernel")
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=re.escape(message)):
        jaxinit.reinit(Net(), KEY, X, variables=variables, scheme=[late, scheme()])
    assert not seen


def test_bad_arguments(variables):
    with pytest.raises(TypeError, match="example input"):
        jaxinit.reinit(Net(), KEY, variables=variables, scheme="vit")
    with pytest.raises(TypeError, match="needs variables="):
        jaxinit.reinit(Net(), KEY, X, variables=variables["params"], scheme="vit")
    with pytest.raises(ValueError, match=r"do not belong.*body/bias is not the module's"):
        jaxinit.reinit(nn.Dense(4), KEY, X, variables=variables, scheme="vit")
    with pytest.raises(ValueError, match=r"body/kernel has shape \(8, 8\), not \(5, 8\)"):
        jaxinit.reinit(Net(), KEY, X[:, :5], variables=variables, scheme="dcgan")


def test_reinit_compiles_once_for_each_distribution():
    model = nn.Sequential([nn.Dense(13) for _ in range(30)])
    x = np.ones(13, "f4")
    variables = jaxinit.init(model, KEY, x)
    with compilations() as seen:
        jaxinit.reinit(model, KEY, x, variables=variables, scheme="pytorch")
    assert len(seen) <= 1  # one uniform kernel for every shape


def test_schemes_pickle():
    scheme = [KERNELS, jaxinit.schemes.gpt2(residual=["a", "b"])]
    assert pickle.loads(pickle.dumps(scheme)) == scheme
