import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinit
from jaxinit import Rule, with_init
from tests import zoo
from tests.helpers import (
    APIS,
    AUTO,
    KEY,
    assert_fits,
    assert_same_trees,
    compilations,
    f64,
    mesh_of,
    needs_nnx,
    nnx,
    params_of,
    symmetric,
)  # fmt: skip
from tests.zoo import scanned

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = zoo.noise(2, 6)
ZERO_BIAS = Rule("zeros", role="bias")
SEVENS = Rule(jaxinit.constant(7), role="*")


@pytest.mark.parametrize("api", APIS)
def test_bigdl_default(api):
    small = zoo.dense(3, 2).with_init(api, "Default")
    assert all(abs(w).min() > 0 and abs(w).max() <= 3**-0.5 for w in small.values())
    for w in zoo.dense(3, 9000).with_init(api, "Default").values():
        assert_fits(w, symmetric(3**-0.5))
    assert_fits(zoo.embed(200, 100).with_init(api, "Default")["embedding"], stats.norm())
    assert zoo.prelu().with_init(api, "Default")["negative_slope"] == 0.25


@pytest.mark.parametrize("api", APIS)
def test_bigdl_xavier(api):
    small = zoo.dense(3, 2).with_init(api, "Xavier")
    assert 0.3 < abs(small["kernel"]).max() <= 1.2**0.5 and not small["bias"].any()
    grouped = zoo.conv(32, 96, (3, 3), feature_group_count=2, kernel_dilation=2, strides=2)
    assert_fits(grouped.with_init(api, "Xavier")["kernel"], symmetric((6 / 9 / 128) ** 0.5))


@pytest.mark.parametrize("api", APIS)
def test_bigdl_bilinear_filler(api):
    options = {"strides": 2, "padding": "VALID", "bias_init": jaxinit.ones}
    layers = [
        zoo.conv(2, 3, (3, 3), "ConvTranspose", transpose_kernel=t, **options)
        for t in (True, False)
    ]
    params = layers[0].with_init(api, "BilinearFiller")
    taps = np.outer([1, 3, 3], [1, 3, 3]) / 16
    np.testing.assert_array_equal(
        params["kernel"], np.broadcast_to(taps[..., None, None], (3, 3, 3, 2))
    )
    assert not params["bias"].any()
    outputs = [layer.under(api, "BilinearFiller")[1](*layer.inputs) for layer in layers]
    np.testing.assert_allclose(*outputs, atol=1e-5)
    with pytest.raises(ValueError, match="needs a ConvTranspose"):
        zoo.dense(3, 2).with_init(api, "BilinearFiller")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "layer", [zoo.attention(8, 2), *(zoo.cell(f"{n}Cell", 3, 5) for n in ("OptimizedLSTM", "GRU"))]
)
def test_children_are_reached_under_the_same_paths(api, layer):
    params = layer.with_init(api, SEVENS)
    assert {path: w.shape for path, w in params.items()} == {
        p.path: p.shape for p in layer.describe(api)
    }
    assert all((w == 7).all() for w in params.values())


@pytest.mark.parametrize("api", APIS)
def test_unmatched_parameters_keep_their_values(api):
    layer = zoo.dense(3, 5, bias_init=jaxinit.normal())
    plain = layer.make(api)
    plain = params_of(plain.init(KEY, *layer.inputs) if api == "linen" else plain)
    np.testing.assert_allclose(
        layer.with_init(api, Rule("ones", role="kernel"))["bias"], plain["bias"], atol=1e-8
    )


def test_names_boxes_equality_and_pickling():
    Dense = with_init(nn.Dense, "Xavier")
    boxed = nn.with_partitioning(jaxinit.zeros, (None, "x"))

    def net(cls):
        return nn.Sequential([lambda x: cls(6)(cls(6, kernel_init=boxed)(x))])

    variables = net(Dense).init(KEY, X)
    assert jax.tree.structure(variables) == jax.tree.structure(net(nn.Dense).init(KEY, X))
    first, second = (params_of(variables)[f"Dense_{i}/kernel"] for i in range(2))
    assert first.all() and not np.allclose(first, second)
    np.testing.assert_array_equal(net(Dense).apply(variables, X), net(nn.Dense).apply(variables, X))
    assert Dense(3) == with_init(nn.Dense, ["xavier"])(3) != with_init(nn.Dense, "Default")(3)
    assert pickle.loads(pickle.dumps(Dense)) is Dense
    layer = Dense(3, kernel_init=jaxinit.ones, bias_init=jaxinit.ones)
    assert pickle.loads(pickle.dumps(layer)) == layer


def test_the_init_pass_runs_as_if_once_with_the_new_weights():
    class Noisy(nn.Module):
        def setup(self):
            self.table, self.calls = nn.Embed(3, 6), self.variable("state", "calls", lambda: 0)

        def __call__(self, x):
            self.calls.value += 1
            self.sow("log", "x", x)
            noise = jax.random.normal(self.make_rng("noise"), ())
            return self.table(jnp.arange(2)), noise

    keys = {"params": KEY, "noise": jax.random.key(1)}
    (rows, noise), variables = with_init(Noisy, SEVENS)().init_with_output(keys, X)
    (_, plain_noise), plain = Noisy().init_with_output(keys, X)
    assert (rows == 7).all() and noise == plain_noise
    assert_same_trees(variables | {"params": {}}, plain | {"params": {}})


def test_an_embedding_that_is_read_but_never_called():
    class Net(nn.Module):
        @nn.compact
        def __call__(self):
            return with_init(nn.Embed, SEVENS)(3, 2).embedding

    assert (Net().init_with_output(KEY)[0] == 7).all()


def test_a_decoding_cache_starts_empty():
    layer = with_init(nn.MultiHeadAttention, "pytorch")(2, decode=True)
    assert layer.init(KEY, zoo.noise(1, 4, 6))["cache"]["cache_index"] == 0


def test_under_scan_rnn_and_subclassing():
    class Layer(with_init(nn.Dense, Rule(jaxinit.orthogonal(), role="kernel"))):
        @nn.compact
        def __call__(self, x, _):
            return super().__call__(x), None

    q = f64(scanned(Layer)(6).init(KEY, X, None)["params"]["kernel"])
    np.testing.assert_allclose(q @ q.mT, np.broadcast_to(np.eye(6), q.shape), atol=1e-5)
    assert not np.allclose(q[0], q[1])
    rnn = nn.RNN(with_init(nn.SimpleCell, SEVENS)(4))
    assert all(
        (w == 7).all() for w in params_of(jaxinit.init(rnn, KEY, zoo.noise(1, 3, 6))).values()
    )


@needs_nnx
def test_nnx_layers_differ_pickle_and_leave_their_arguments():
    Linear, rngs = with_init(nnx.Linear, "Xavier"), nnx.Rngs(0)
    first, second = Linear(4, 4, rngs=rngs), Linear(4, 4, rngs=rngs)
    assert isinstance(first, nnx.Linear) and not np.allclose(first.kernel[...], second.kernel[...])
    assert pickle.loads(pickle.dumps(Linear)) is Linear
    before = np.array(first.kernel[...])
    lora = with_init(nnx.LoRA, SEVENS)(4, 2, 4, base_module=first, rngs=rngs)
    assert (lora.lora_b[...] == 7).all()
    np.testing.assert_array_equal(first.kernel[...], before)
    random_slope = with_init(nnx.PReLU, Rule(jaxinit.uniform(minval=2, maxval=3)))
    assert 2 <= random_slope(rngs=rngs).negative_slope[...] < 3
    with pytest.raises(TypeError, match="needs rngs="):
        random_slope()


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs a linen or nnx class"):
        with_init(nn.Dense(3), "Xavier")
    with pytest.raises(ValueError, match="Did you mean 'xavier'"):
        with_init(nn.Dense, "Xavir")


def test_schemes_nest():
    Dense = with_init(with_init(nn.Dense, SEVENS), Rule("ones", role="kernel"))
    params = params_of(Dense(3).init(KEY, X))
    assert (params["kernel"] == 1).all() and (params["bias"] == 7).all()


@pytest.mark.parametrize("api", APIS)
def test_a_wrapper_of_given_layers_is_refused(api):
    with pytest.raises(ValueError, match="no parameters of its own"):
        if api == "linen":
            nn.Sequential([lambda x: with_init(nn.RNN, "keras")(nn.GRUCell(3))(x)]).init(KEY, X)
        else:
            with_init(nnx.Sequential, "keras")(nnx.Linear(3, 3, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("nesting", ["modules", "classes"])
def test_deep_nesting_runs_a_layer_once_for_each_level(nesting):
    runs = []

    class Level(nn.Module):
        below: int = 0

        @nn.compact
        def __call__(self, x):
            if self.below:
                return with_init(Level, SEVENS)(self.below - 1)(x)
            runs.append(1)
            return nn.Dense(2)(x)

    cls = Level
    for value in range(8 * (nesting == "classes")):
        cls = with_init(cls, Rule(jaxinit.constant(value), role="*"))
    params = params_of(cls(8 * (nesting == "modules")).init(KEY, X))
    assert len(runs) == 9 and all((w == 7).all() for w in params.values())


def test_another_method_may_make_only_some_of_the_parameters():
    class Coder(nn.Module):
        def setup(self):
            self.encoder, self.decoder = nn.Dense(2), nn.Dense(6)

        def encode(self, x):
            return self.encoder(x)

    scheme = [Rule(jaxinit.ones, path="decoder/*"), SEVENS]
    y, variables = with_init(Coder, scheme)().init_with_output(KEY, X, method="encode")
    assert list(variables["params"]) == ["encoder"]
    np.testing.assert_allclose(y[:, 0], 7 * X.sum(1) + 7, rtol=1e-5)


@pytest.mark.parametrize("way", ["init", "with_init"])
def test_keras_on_a_bfloat16_cell(way):
    cell = zoo.cell("LSTMCell", 3, 8)
    cell.options["param_dtype"] = jnp.bfloat16
    params = cell.under("linen", "keras")[0]
    if way == "with_init":
        layer = cell.make("linen", lambda cls: with_init(cls, "keras"))
        params = params_of(variables := layer.init(KEY, *cell.inputs))
        assert layer.apply(variables, *cell.inputs)[1].any()
    q = np.hstack([f64(params[f"h{gate}/kernel"]) for gate in "ifgo"])
    np.testing.assert_allclose(q @ q.T, np.eye(8), atol=0.02)


@pytest.mark.usefixtures("standard_promotion")
def test_inside_init_a_new_shape_compiles_nothing():
    def network(*widths):
        return nn.Sequential([jaxinit.with_init(nn.Dense, "pytorch")(width) for width in widths])

    x = np.ones(3, "f4")
    jaxinit.init(network(4), KEY, x)
    with compilations() as seen:
        got = jaxinit.init(network(17, 19), KEY, x)
    assert not seen
    assert_same_trees(got, network(17, 19).init(KEY, x))


def directly(layer, api, scheme=None):
    """The layer's variables, with no `jit` around its own start."""
    made = layer.make(api, lambda cls: with_init(cls, scheme) if scheme else cls)
    return made.init(KEY, *layer.inputs) if api == "linen" else nnx.state(made)


@pytest.mark.parametrize("api", APIS)
def test_a_start_that_the_scheme_replaces_is_not_drawn(api):
    directly(zoo.dense(3, 2), api, "Xavier")
    layer = zoo.dense(23, 29)
    zeros = {"kernel": jnp.zeros((23, 29)), "bias": jnp.zeros(29)}
    nn.Dense(29).apply({"params": zeros}, *layer.inputs)  # linen's `init` runs the layer too
    with compilations() as seen:
        got = directly(layer, api, "Xavier")
    assert not seen
    assert_fits(params_of(got)["kernel"], symmetric((6 / 52) ** 0.5))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "layer",
    [zoo.dense(30, 50), zoo.attention(8, 2), zoo.norm("BatchNorm", 4), zoo.prelu()],
    ids=lambda x: x.linen,
)
def test_what_the_scheme_leaves_is_the_layers_own_to_the_last_bit(api, layer):
    got = directly(layer, api, Rule(jaxinit.keep) if layer.linen == "PReLU" else ZERO_BIAS)
    assert {type(leaf) for leaf in jax.tree.leaves(got)} <= {type(jnp.ones(1)), type(KEY)}
    assert_same_trees(got, directly(layer, api), tolerance=0)


@pytest.mark.parametrize("api", APIS)
def test_what_a_users_initializer_keeps_is_an_array(api):
    kept = []

    def keeping(key, shape, dtype):
        kept.append(jax.random.normal(key, shape, dtype))
        return kept[-1]

    directly(zoo.dense(2, 3, kernel_init=keeping), api, "Xavier")
    assert not isinstance(kept[0], jax.core.Tracer)


@pytest.mark.parametrize("way", ["subclass", "transform"])
def test_what_a_users_class_keeps_is_an_array(way):
    kept = []

    class Keeping(with_init(nn.Dense, "Xavier")):
        def setup(self):
            kept.append(jax.random.normal(KEY, (3,)))

    def keeping(variables):
        kept.append(jax.random.normal(KEY, (3, 1, 5)))  # a shape that JAX has not compiled
        return variables

    lifted = nn.map_variables(nn.Dense, "params", trans_out_fn=keeping, mutable=True)
    (Keeping if way == "subclass" else with_init(lifted, "Xavier"))(3).init(KEY, X)
    assert kept and not any(isinstance(x, jax.core.Tracer) for x in kept)


@needs_nnx
def test_nnx_streams_advance_and_a_kernel_keeps_its_sharding():
    rngs = nnx.Rngs(0)
    split = nnx.with_partitioning(nn.initializers.he_normal(), (None, "x"), mesh=mesh_of(AUTO))
    layer = with_init(nnx.Linear, SEVENS)(4, 4, kernel_init=split, rngs=rngs)
    assert layer.kernel[...].sharding.spec == jax.P(None, "x")
    count = rngs.default.count.get_raw_value()
    assert not isinstance(count, jax.core.Tracer) and count == 2
