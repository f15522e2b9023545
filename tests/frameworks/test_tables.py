import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinit
from jaxinit import Rule
from tests import zoo
from tests.helpers import APIS, KEY, f64, lenient, needs_nnx, nnx
from tests.zoo import Block, scanned

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = jnp.ones((2, 6))


def summary(p):
    return p.layer, p.role, p.fan_in, p.fan_out


# A layer, then one of its parameters in linen and in nnx, and what it is.
TABLE = [
    (zoo.dense(3, 5), "bias", "bias", ("dense", "bias", 3, 5)),
    (zoo.general((2, 3), (4, 5)), "kernel", "kernel", ("dense", "kernel", 6, 20)),
    (zoo.einsum("bd,dhk->bhk", (6, 2, 4), (1, 6)), "kernel", "kernel", ("dense", "kernel", 6, 8)),
    (
        zoo.einsum("b...d,...dk->b...k", (2, 6, 4), (1, 2, 6)),
        "kernel",
        "kernel",
        ("dense", "kernel", 6, 4),
    ),
    (
        zoo.einsum("bsd,dk->bk", (6, 4), (1, 3, 6)),
        "kernel",
        "kernel",
        ("dense", "kernel", None, None),
    ),
    (
        zoo.conv(6, 8, (3, 3), strides=2, feature_group_count=2),
        "bias",
        "bias",
        ("conv", "bias", 27, 9),
    ),
    (zoo.conv(6, 8, (3,), "ConvLocal"), "kernel", None, ("conv", "kernel", 18, 24)),
    (
        zoo.conv(6, 8, (3,), "ConvTranspose", strides=4, transpose_kernel=True),
        "kernel",
        "kernel",
        ("conv_transpose", "kernel", 4.5, 24),
    ),
    (zoo.embed(9, 4), "embedding", "embedding", ("embed", "embedding", 4, 4)),
    (zoo.attention(8, 2, 6), "key/bias", "key/bias", ("attention", "bias", 6, 8)),
    (zoo.cell("LSTMCell", 3, 5), "if/kernel", "if_/kernel", ("recurrent", "kernel", 3, 5)),
    (
        zoo.cell("OptimizedLSTMCell", 3, 5),
        "hg/kernel",
        "dense_h/kernel",
        ("recurrent", "recurrent_kernel", 5, 5),
    ),
    (zoo.cell("GRUCell", 3, 5), "in/bias", "dense_i/bias", ("recurrent", "bias", 3, 5)),
    (zoo.cell("MGUCell", 3, 5), "hn/kernel", None, ("recurrent", "recurrent_kernel", 5, 5)),
    (
        zoo.cell("SimpleCell", 3, 5),
        "h/kernel",
        "dense_h/kernel",
        ("recurrent", "recurrent_kernel", 5, 5),
    ),
    (zoo.conv_lstm(3, 5), "ih/kernel", None, ("recurrent", "kernel", 27, 45)),
    (zoo.prelu(), "negative_slope", "negative_slope", ("prelu", "negative_slope", None, None)),
    *(
        (zoo.norm(f"{name}Norm", 4), "scale", "scale", ("norm", "scale", None, None))
        for name in ("Batch", "Layer", "RMS", "Group", "Instance")
    ),
]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("layer", "linen_path", "nnx_path", "expected"), TABLE)
def test_every_layer(api, layer, linen_path, nnx_path, expected):
    if api == "linen":
        described, path = layer.describe(api), linen_path
    elif path := nnx_path:
        stack = nnx.eval_shape(lambda: nnx.vmap(lambda: layer.make(api), axis_size=7)())
        described = jaxinit.describe(stack)
        assert {p.copies for p in described} == {7}
    else:
        pytest.skip("nnx has no such layer")
    assert summary(described[path]) == expected
    assert {p.layer for p in described} == {expected[0]}


@pytest.mark.parametrize("api", APIS)
def test_flax_has_no_layer_with_parameters_that_we_lack(api):
    library = nn if api == "linen" else nnx
    known = {getattr(layer, api) for layer, *_ in TABLE} | {"WeightNorm", "LoRA"}
    bases = tuple(getattr(library, name) for name in known if name and hasattr(library, name))
    for name, cls in vars(library).items():
        if inspect.isclass(cls) and issubclass(cls, library.Module) and cls is not library.Module:
            source = inspect.getsource(cls).split('"""')[::2]
            if any("self.param(" in code or "Param(" in code for code in source):
                assert issubclass(cls, bases), name


@st.composite
def layers(draw):
    width = st.sampled_from([48, 96, 144])
    i, o = draw(width), draw(width)
    rank = draw(st.integers(1, 2))
    each = lambda low, high: tuple(draw(st.integers(low, high)) for _ in range(rank))  # noqa: E731
    size, step = each(2, 4), each(1, 3)
    grouped = {
        "feature_group_count": draw(st.sampled_from([1, 2, 4])),
        "side": 36,
        "batch": 64 // rank,
    }
    return {
        "dense": zoo.dense(i, o),
        "general": zoo.general((i // 8, 8), (4, o // 4)),
        "einsum": zoo.einsum("bhd,khd->bhk", (o, 3, i), (64, 3, i)),
        "strided": zoo.conv(i, o, size, strides=step, kernel_dilation=each(1, 2), **grouped),
        "input_dilated": zoo.conv(i, o, size, input_dilation=step, padding=3, **grouped),
        "transposed": zoo.conv(
            i,
            o,
            size,
            "ConvTranspose",
            18,
            64 // rank**3,
            strides=step,
            transpose_kernel=draw(st.booleans()),
        ),
        "local": zoo.conv(i // 2, o // 2, size[:1], "ConvLocal", 36, 128, strides=step[:1]),
    }


def inner_variance(x):
    """Away from the borders, over a whole number of every stride's periods."""
    if x.ndim < 3 or x.shape[1] < 6:
        return f64(x).var()
    middle = tuple(slice(n // 2 - 3, n // 2 + 3) for n in x.shape[1:-1])
    return f64(x)[(slice(None), *middle)].var()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "kind", ["dense", "general", "einsum", "strided", "input_dilated", "transposed", "local"]
)
@settings(max_examples=3)
@given(layers())
def test_fans_by_experiment(api, kind, options):
    layer = options[kind]
    if getattr(layer, api) is None:
        return
    (x,), no_bias = layer.inputs, [Rule(jaxinit.zeros, role="bias")] * (kind != "einsum")
    _, forward = layer.under(api, [Rule(jaxinit.lecun_normal(), role="kernel"), *no_bias])
    y = jax.jit(lambda x: forward(x))(x)
    assert inner_variance(y) == pytest.approx(1, rel=0.06)
    _, forward = layer.under(
        api, [Rule(jaxinit.lecun_normal(mode="fan_out"), role="kernel"), *no_bias]
    )
    gradient = jax.jit(lambda x, y: jax.vjp(lambda x: forward(x), x)[1](y)[0])(
        x, zoo.noise(*y.shape)
    )
    assert inner_variance(gradient) == pytest.approx(1, rel=0.06)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "layer",
    [
        zoo.attention(96, 4, 48),
        *(zoo.cell(f"{n}Cell", 48, 96) for n in ("LSTM", "OptimizedLSTM", "GRU", "Simple")),
    ],
)
def test_each_projection_and_gate_keeps_variance(api, layer):
    for mode in ("fan_in", "fan_out"):
        rule = Rule(jaxinit.lecun_normal(mode=mode), role=["kernel", "recurrent_kernel"])
        params, _ = layer.under(api, rule)
        for path in (path for path in params if path.endswith("kernel")):
            w = f64(params[path])
            w = w.reshape(-1, 96) if path.startswith("out") else w.reshape(len(w), -1)
            gate = w[:, :96] if mode == "fan_in" else w[:, :96].T
            assert (zoo.noise(200, len(gate)) @ gate).var() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    "layer",
    [
        zoo.einsum("bd,dhk->bhk", (256, 8, 32), (64, 256)),
        zoo.conv(256, 16, (4, 4), "ConvTranspose", strides=2),
        zoo.conv(256, 16, (4, 4), "ConvTranspose", strides=2, transpose_kernel=True),
    ],
)
def test_layers_where_a_shape_misleads(layer):
    _, forward = layer.under("linen", Rule(jaxinit.lecun_normal(), role="kernel"))
    assert inner_variance(forward(*layer.inputs)) == pytest.approx(1, rel=0.05)


Jitted = nn.jit(Block)


@pytest.mark.parametrize(
    ("cls", "shape"),
    [
        (scanned(Block), (4, 6, 9)),
        (scanned(nn.remat(Block), 1), (6, 4, 9)),
        (nn.vmap(Block, variable_axes={"params": -1}, split_rngs={"params": True}), (6, 9, 2)),
        (Jitted, (6, 9)),
    ],
)
def test_through_linens_transforms(cls, shape):
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            return cls(name="b")(cls(name="a")(x, None)[0], None)

    for _ in range(2):  # the second time, nn.jit has its trace already
        described = jaxinit.describe(Twice(), jax.ShapeDtypeStruct((2, 6), "float32"))
        for name in "ab":
            assert described[f"{name}/up/kernel"].shape == shape
            assert summary(described[f"{name}/up/kernel"]) == ("dense", "kernel", 6, 9)
            assert summary(described[f"{name}/gain"]) == ("custom", "other", None, None)


def test_subclasses_setup_shared_scopes_and_weight_norm():
    class Mine(nn.Dense):
        pass

    class Adapter(nn.Module):
        base: nn.Module

        def setup(self):
            nn.share_scope(self, self.base)

        @nn.compact
        def __call__(self, x):
            return self.base(x) + x @ self.param("delta", nn.initializers.zeros, (6, 4))

    class Net(nn.Module):
        def setup(self):
            self.table = nn.Embed(5, 6)

        @nn.compact
        def __call__(self, x):
            x = nn.WeightNorm(Mine(6, name="mine"), name="wn")(x + self.table.embedding[0])
            x = nn.Einsum((6, 2, 3), name="late")(x, "bd,dhk->bhk").reshape(2, 6)
            return Adapter(nn.Dense(4, name="base"))(x)

    described = jaxinit.describe(Net(), X)
    assert summary(described["table/embedding"]) == ("embed", "embedding", 6, 6)
    assert (
        summary(described["mine/kernel"])
        == summary(described["late/kernel"])
        == ("dense", "kernel", 6, 6)
    )
    assert summary(described["wn/mine/kernel/scale"])[:2] == ("weight_norm", "scale")
    assert summary(described["base/bias"]) == ("dense", "bias", 6, 4)
    assert summary(described["base/delta"]) == ("dense", "kernel", 6, 4)


@needs_nnx
def test_nnx_lora_and_a_taught_layer():
    class Gated(nnx.Module):
        def __init__(self, width):
            self.width, self.w = width, nnx.Param(jnp.zeros((width, 2 * width)))

    @jaxinit.register_layer(Gated, "gated")
    def _(layer):
        shape = (layer.width, 2 * layer.width)
        return {"w": jaxinit.Layout("kernel", in_axis=0, out_axis=1, shape=shape, gates=2)}

    model = nnx.Dict(
        a=nnx.LoRALinear(6, 8, lora_rank=2, rngs=nnx.Rngs(0)),
        b=nnx.vmap(lambda: Gated(4), axis_size=3)(),
    )
    described = jaxinit.describe(model)
    assert summary(described["a/kernel"]) == ("dense", "kernel", 6, 8)
    assert summary(described["a/lora/lora_b"]) == ("lora", "lora_b", 2, 8)
    assert summary(described["b/w"]) == ("gated", "kernel", 4, 4)
    w = jaxinit.reinit(model, KEY, scheme=Rule(jaxinit.orthogonal(), layer="gated")).b.w[...]
    np.testing.assert_allclose(w[2, :, 4:].T @ w[2, :, 4:], np.eye(4), atol=1e-5)


def test_allocates_nothing_and_shows_the_scheme():
    with lenient():
        huge = jaxinit.describe(
            nn.Dense(10**6), jax.ShapeDtypeStruct((1, 10**6), "f4"), scheme="vit"
        )
    assert huge["kernel"].initializer == jaxinit.trunc_normal(std=0.02, units="std")
    assert "(1000000, 1000000)" in repr(huge)


def test_names_stay_text():
    described = jaxinit.describe(nn.Sequential([lambda x: nn.Dense(2, name="<b>\x1b[2J")(x)]), X)
    assert "&lt;b&gt;" in described._repr_html_() and "<b>" not in described._repr_html_()
    assert "\\x1b[2J" in repr(described) and "\x1b" not in repr(described)


@needs_nnx
def test_nnx_fans_after_surgery_and_beside_a_stack():
    def block():
        return nnx.Dict(dense=nnx.Linear(4, 4, rngs=nnx.Rngs(0)), gain=nnx.Param(jnp.ones(4)))

    assert jaxinit.describe(nnx.vmap(block, axis_size=3)())["gain"].fan_in is None
    model = block()
    model.dense.kernel = nnx.Param(jnp.ones((4, 9)))
    assert summary(jaxinit.describe(model)["dense/kernel"]) == ("dense", "kernel", 4, 9)
    with pytest.raises(ValueError, match="would change nothing"):
        jaxinit.describe(nnx.Dict(gain=model.gain), scheme="pytorch")
