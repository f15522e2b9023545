"""What a scheme leaves, follows or keeps together, on users' own layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinit
from jaxinit import Rule
from tests import zoo
from tests.helpers import (
    APIS,
    KEY,
    assert_fits,
    assert_same_trees,
    cut,
    f64,
    needs_nnx,
    nnx,
    params_of,
    symmetric,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = zoo.noise(32, 64)
NORMAL = nn.initializers.normal(1.0)
DELIBERATE = {
    "zero kernel": jaxinit.zeros,
    "JAX's zeros": nn.initializers.zeros,
    "identity": jaxinit.identity(),
    "sinusoids": lambda _, shape, dtype: jnp.sin(jnp.arange(np.prod(shape))).reshape(shape),
    "a NumPy table": lambda _, shape, dtype: np.eye(*shape, dtype=dtype),
    "a padding row": lambda *a: NORMAL(*a).at[0].set(0),
    "a mask": lambda key, shape, dtype: NORMAL(key, shape, dtype) * np.tri(*shape),
    "a selection": lambda key, shape, dtype: jnp.tril(NORMAL(key, shape, dtype)),
    "step sizes": lambda *a: jnp.log(jnp.expm1(jnp.exp(NORMAL(*a)))),
}
PLAIN = {
    "orthogonal": nn.initializers.orthogonal(),
    "delta": lambda key, shape, dtype: nn.initializers.delta_orthogonal()(key, (1, *shape))[0],
    "Laplace": lambda key, shape, dtype: jax.random.laplace(key, shape) / jnp.sqrt(shape[0]),
    "a tail": jaxinit.trunc_normal(a=3, b=5),
    "sparse": jaxinit.sparse(0.5),
    "clipped": lambda *a: jnp.clip(NORMAL(*a), -1, 1),
}


def two_layers(api, init, scheme, way=jaxinit.init):
    if api == "linen":
        model = nn.Sequential([nn.Dense(64), nn.Dense(64, kernel_init=init)])
        return way(model, *[KEY] * (way is jaxinit.init), X, scheme=scheme)

    def make(key):
        rngs = nnx.Rngs(key)
        first = nnx.Linear(64, 64, rngs=rngs)
        return nnx.Dict(layers_0=first, layers_1=nnx.Linear(64, 64, kernel_init=init, rngs=rngs))

    return way(make, *[KEY] * (way is jaxinit.init), scheme=scheme)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", DELIBERATE | PLAIN)
def test_a_preset_spares_only_a_deliberate_start(api, name, caplog):
    caplog.set_level("INFO", "jaxinit")
    init, path = (DELIBERATE | PLAIN)[name], "layers_1/kernel"
    params = params_of(two_layers(api, init, "pytorch"))
    note = two_layers(api, init, "pytorch", jaxinit.describe)[path].note
    assert params["layers_1/bias"].all()
    assert ("spared" in note) == (f"{path} is spared" in caplog.text) == (name in DELIBERATE)
    if name in DELIBERATE:
        np.testing.assert_array_equal(params[path], params_of(two_layers(api, init, None))[path])
    else:
        assert_fits(params[path], symmetric(1 / 8))


def test_who_never_spares():
    model = nn.Sequential(
        [nn.Dense(64), nn.Dense(64, kernel_init=jaxinit.zeros, bias_init=jaxinit.ones)]
    )
    spared = jaxinit.init(model, KEY, X, scheme="pytorch")
    assert (spared["params"]["layers_1"]["bias"] == 1).all()
    own = nn.Sequential([nn.Dense(64), jaxinit.with_init(nn.Dense, Rule("zeros"))(64)])
    for variables in [
        jaxinit.reinit(model, KEY, X, variables=spared, scheme="pytorch"),
        jaxinit.init(model, KEY, X, scheme=["pytorch", Rule("Default", path="*1/kernel")][::-1]),
        jaxinit.init(own, KEY, X, scheme="pytorch"),
    ]:
        assert_fits(params_of(variables)["layers_1/kernel"], symmetric(1 / 8))


@pytest.mark.parametrize(
    "kernel", [lambda: jnp.zeros((64, 64)), lambda: NORMAL(jax.random.key(1), (64, 64))]
)
def test_a_model_that_ignores_its_key_has_placeholders(kernel):
    options = {"scheme": "pytorch", "forward": lambda p: X @ p["w"]}
    assert_fits(jaxinit.init(lambda _: {"w": kernel()}, KEY, **options)["w"], symmetric(1 / 8))


def test_keep():
    model, scheme = nn.Dense(3, bias_init=NORMAL), [Rule(jaxinit.keep, path="bias"), "pytorch"]
    own, new = model.init(KEY, X), jaxinit.init(model, KEY, X, scheme=scheme)
    np.testing.assert_allclose(new["params"]["bias"], own["params"]["bias"], rtol=1e-6)
    again = jaxinit.reinit(model, KEY, X, variables=own, scheme=scheme)
    assert again["params"]["bias"] is own["params"]["bias"]
    assert jaxinit.describe(model, X, scheme=scheme)["bias"].note == "kept"


class OnePlus(nn.RMSNorm):
    @nn.compact
    def __call__(self, x):
        scale = self.param("scale", jaxinit.zeros, x.shape[-1:])
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True)) * (1 + scale)


class OnePlusBatchNorm(OnePlus, nn.BatchNorm):
    pass


@pytest.mark.parametrize("way", ["init", "with_init"])
def test_a_scale_of_one_is_the_neutral_value(way):
    layer = OnePlus() if way == "init" else jaxinit.with_init(OnePlus, "vit")()
    variables = jaxinit.init(layer, KEY, X, scheme="vit" if way == "init" else None)
    assert f64(layer.apply(variables, X)).std() == pytest.approx(1, rel=0.01)
    scale = jaxinit.init(OnePlusBatchNorm(), KEY, np.ones(4000, "f4"), scheme="dcgan")["params"][
        "scale"
    ]
    assert (f64(scale).mean(), f64(scale).std()) == pytest.approx((0, 0.02), abs=1e-3)


@pytest.mark.parametrize("api", APIS)
def test_weight_norm_uses_the_draw(api):
    x = zoo.noise(8, 50, 64)

    def output(scheme):
        if api == "linen":
            model = zoo.Module(lambda _, x: nn.WeightNorm(nn.Conv(64, (3,), padding="VALID"))(x))
            return f64(model.apply(jaxinit.init(model, KEY, x, scheme=scheme), x))
        conv = nnx.Conv(64, 64, (3,), padding="VALID", rngs=nnx.Rngs(0))
        return f64(jaxinit.reinit(nnx.WeightNorm(conv, rngs=nnx.Rngs(0)), KEY, scheme=scheme)(x))

    rule = Rule(jaxinit.normal(0.01), role="kernel")
    assert output(rule).std() == pytest.approx(0.139, rel=0.03)
    assert output([rule, Rule(jaxinit.keep, role="scale")]).std() == pytest.approx(1, rel=0.03)


def test_a_zero_kernel_leaves_its_weight_norms_scale():
    model = nn.WeightNorm(nn.Dense(3))
    params = params_of(jaxinit.init(model, KEY, X, scheme=Rule("zeros", role="kernel")))
    assert params["layer_instance/kernel/scale"].tolist() == [1, 1, 1]


class Experts(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = self.param("table", NORMAL, (8000, 32))[ids].repeat(2, -1)[None].repeat(4, 0)
        up, down = self.param("up", NORMAL, (4, 64, 128)), self.param("down", NORMAL, (4, 128, 64))
        return nn.relu(x @ up) @ down


def test_a_users_embedding_and_experts():
    def drawn(scheme):
        return params_of(jaxinit.init(Experts(), KEY, np.arange(3), scheme=scheme))

    params = drawn(Rule("lecun_normal", layer="custom"))
    for name, fan in [("table", 32), ("up", 64), ("down", 128)]:
        assert f64(params[name]).std() == pytest.approx(fan**-0.5, rel=0.02)
    assert_fits(drawn("vit")["down"], cut(0.02))
    q = drawn(Rule("orthogonal", role="kernel"))["up"]
    np.testing.assert_allclose(q @ q.mT, np.broadcast_to(np.eye(64), (4, 64, 64)), atol=1e-5)


@needs_nnx
@pytest.mark.parametrize("axis", [0, 1])
def test_a_stacks_axis_comes_from_the_trace(axis):
    class Layer(nnx.Module):
        def __init__(self):
            self.w, self.gain = nnx.Param(jnp.zeros((8, 8))), nnx.Param(jnp.ones(8))

    def forward(stack):
        step = nnx.scan(
            lambda m, x: x @ m.w[...] * m.gain[...], in_axes=(axis, nnx.Carry), out_axes=nnx.Carry
        )
        return step(stack, jnp.ones(8))

    stack = nnx.vmap(lambda: Layer(), axis_size=8, out_axes=axis)()
    gain = jaxinit.describe(stack, forward=forward)["gain"]
    assert (gain.layer_shape, gain.copies, gain.fan_in) == ((8,), 8, None)
    new = jaxinit.reinit(stack, KEY, forward=forward, scheme=Rule("orthogonal", role="kernel"))
    q = np.moveaxis(new.w[...], axis, 0)
    np.testing.assert_allclose(q @ q.mT, np.broadcast_to(np.eye(8), q.shape), atol=1e-5)
    with pytest.raises(ValueError, match=r"would pass over (gain|w) of shape.*forward="):
        jaxinit.reinit(stack, KEY, scheme="pytorch")


@needs_nnx
def test_through_the_bridge():
    def make(key):
        return nnx.bridge.ToNNX(nn.Dense(4000), nnx.Rngs(key)).lazy_init(X)

    in_nnx = jaxinit.init(make, KEY, scheme="pytorch", forward=lambda model: model(X))
    in_linen = jaxinit.init(nnx.bridge.to_linen(nnx.Linear, 64, 4000), KEY, X, scheme="pytorch")
    for params in map(params_of, (in_nnx, in_linen)):
        assert_fits(params["bias"], symmetric(1 / 8))
        assert_fits(params["kernel"], symmetric(1 / 8))


@needs_nnx
@pytest.mark.parametrize("way", ["init", "reinit"])
@pytest.mark.parametrize("clone", ["clone", "copy"])
def test_copies_stay_copies(way, clone):
    def make(key):
        rngs = nnx.Rngs(key)
        online = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
        copied = (
            jax.tree.map(jnp.copy, online)
            if (clone, way) == ("copy", "init")
            else nnx.clone(online)
        )
        return nnx.Dict(target=copied, online=online)

    def drawn(scheme):
        return getattr(jaxinit, way)(make if way == "init" else make(KEY), KEY, scheme=scheme)

    model = drawn("pytorch")
    assert_same_trees(nnx.state(model.target), nnx.state(model.online), tolerance=0)
    first, second = model.online.layers
    assert (first.bias[...] != second.bias[...]).all()
    apart = drawn([Rule("zeros", path="target/*"), "pytorch"])
    assert not apart.target.layers[0].kernel[...].any() and apart.online.layers[0].kernel[...].all()


def test_a_copy_that_is_never_called_is_read_by_its_twin():
    def make(key):
        params = {"w": NORMAL(key, (64, 9)), "b": jnp.zeros(9)}
        return {"ema": jax.tree.map(jnp.copy, params), "params": params}

    def forward(state):
        return X @ state["params"]["w"] + state["params"]["b"]

    state = jaxinit.init(make, KEY, scheme="pytorch", forward=forward)
    assert_same_trees(state["ema"], state["params"], tolerance=0)
    assert 0 < abs(state["ema"]["b"]).max() <= 1 / 8


@needs_nnx
def test_the_bridge_keeps_a_cells_table():
    carry = (X, X)
    direct = jaxinit.describe(nnx.OptimizedLSTMCell(64, 64, rngs=nnx.Rngs(0)))
    bridged = jaxinit.describe(nnx.bridge.to_linen(nnx.OptimizedLSTMCell, 64, 64), carry, X)
    assert {p.path: (p.role, p.gates) for p in bridged} == {
        p.path: (p.role, p.gates) for p in direct
    }


def test_a_spectral_norms_power_iteration_is_no_layer():
    model = zoo.Module(lambda _, x: nn.SpectralNorm(nn.Dense(4000))(x, update_stats=True))
    params = params_of(jaxinit.init(model, KEY, X, scheme="pytorch"))
    assert_fits(params["Dense_0/kernel"], symmetric(1 / 8))


@needs_nnx
def test_a_norm_with_a_call_of_its_own_must_be_read():
    class OnePlus(nnx.RMSNorm):
        def __call__(self, x):
            return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True)) * (1 + self.scale[...])

    model = OnePlus(64, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="Pass forward="):
        jaxinit.reinit(model, KEY, scheme="pytorch")
    assert not jaxinit.reinit(model, KEY, X, scheme="pytorch").scale[...].any()
