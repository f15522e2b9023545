"""Models that we did not write, with no registration."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinit
from jaxinit import Rule
from tests import zoo
from tests.helpers import KEY, assert_fits, assert_same_law, f64, params_of, symmetric

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.filterwarnings("ignore")]
E, K, ones = eqx.nn, {"key": KEY}, jnp.ones


def called(*inputs):
    return lambda layer: layer(*inputs)


def with_state(make, x):
    layer, state = E.make_with_state(make)()
    return layer, lambda m: jax.vmap(m, (0, None), (0, None), "batch")(x, state)


def dense(fan_in, fan_out, kind="dense", prefix=""):
    return {
        prefix + n: (kind, r, fan_in, fan_out) for n, r in (("weight", "kernel"), ("bias", "bias"))
    }


NORM = {"weight": ("norm", "scale", None, None), "bias": ("norm", "bias", None, None)}
CELL = {
    "weight_ih": ("recurrent", "kernel", 20, 128),
    "weight_hh": ("recurrent", "recurrent_kernel", 128, 128),
    "bias": ("recurrent", "bias", 20, 128),
}
# Equinox's layer and its call, what its parameters are, and PyTorch's layer.
EQUINOX = {
    "Linear": (
        lambda: (E.Linear(30, 200, **K), called(ones(30))),
        dense(30, 200),
        lambda t: t.Linear(30, 200),
    ),
    "Conv": (
        lambda: (E.Conv2d(12, 200, (3, 2), 2, groups=2, **K), called(ones((12, 6, 6)))),
        dense(36, 150, "conv"),
        lambda t: t.Conv2d(12, 200, (3, 2), 2, groups=2),
    ),
    "ConvTranspose": (
        lambda: (E.ConvTranspose1d(8, 200, 4, 2, groups=2, **K), called(ones((8, 6)))),
        dense(8, 400, "conv_transpose"),
        lambda t: t.ConvTranspose1d(8, 200, 4, 2, groups=2),
    ),
    "ConvTranspose, stride 1": (
        lambda: (E.ConvTranspose3d(2, 200, 2, **K), called(ones((2, 3, 3, 3)))),
        dense(16, 1600, "conv_transpose"),
        lambda t: t.ConvTranspose3d(2, 200, 2),
    ),
    "Embedding": (
        lambda: (E.Embedding(50, 20, **K), lambda m: jax.vmap(m)(jnp.arange(3))),
        {"weight": ("embed", "embedding", 20, 20)},
        lambda t: t.Embedding(50, 20),
    ),
    "LayerNorm": (
        lambda: (E.LayerNorm((3, 4)), called(ones((3, 4)))),
        NORM,
        lambda t: t.LayerNorm((3, 4)),
    ),
    "RMSNorm": (lambda: (E.RMSNorm(4), called(ones(4))), NORM, lambda t: t.LayerNorm(4)),
    "GroupNorm": (
        lambda: (E.GroupNorm(2, 4), called(ones((4, 3)))),
        NORM,
        lambda t: t.GroupNorm(2, 4),
    ),
    "BatchNorm": (
        lambda: with_state(lambda: E.BatchNorm(4, "batch", mode="batch"), ones((2, 4, 3))),
        NORM,
        lambda t: t.BatchNorm1d(4),
    ),
    "PReLU": (
        lambda: (E.PReLU(0.7), called(ones(4))),
        {"negative_slope": ("prelu", "negative_slope", None, None)},
        lambda t: t.PReLU(),
    ),
    "LSTMCell": (
        lambda: (E.LSTMCell(20, 128, **K), called(ones(20), (ones(128),) * 2)),
        CELL,
        lambda t: t.LSTMCell(20, 128),
    ),
    "GRUCell": (
        lambda: (E.GRUCell(20, 128, **K), called(ones(20), ones(128))),
        CELL | {"bias_n": ("recurrent", "bias", 128, 128)},
        lambda t: t.GRUCell(20, 128),
    ),
    "MultiheadAttention": (
        lambda: (E.MultiheadAttention(4, 32, **K), called(*[ones((5, 32))] * 3)),
        {
            f"{n}_proj/weight": ("attention", "kernel", 32, 32)
            for n in ("query", "key", "value", "output")
        },
        lambda t: t.MultiheadAttention(32, 4),
    ),
    "MLP": (
        lambda: (E.MLP(30, 200, 30, 1, **K), called(ones(30))),
        dense(30, 30, prefix="layers/0/") | dense(30, 200, prefix="layers/1/"),
        lambda t: t.Linear(30, 200),
    ),
    "WeightNorm": (
        lambda: (E.WeightNorm(E.Linear(30, 200, **K)), called(ones(30))),
        dense(30, 200, prefix="layer/") | {"g": ("weight_norm", "scale", None, None)},
        lambda t: t.utils.weight_norm(t.Linear(30, 200)),
    ),
    "SpectralNorm": (
        lambda: with_state(
            lambda: E.SpectralNorm(E.Linear(30, 200, **K), "weight", **K), ones((2, 30))
        ),
        dense(30, 200, prefix="layer/"),
        lambda t: t.Linear(30, 200),
    ),
}


@pytest.mark.parametrize("name", EQUINOX)
def test_equinoxs_roles_and_fans(name):
    (layer, forward), expected = EQUINOX[name][0](), EQUINOX[name][1]
    described = jaxinit.describe(layer, forward=forward)
    assert {p.path: (p.layer, p.role, p.fan_in, p.fan_out) for p in described} == expected


def in_torch(layer, path):
    name = path.rpartition("/")[2]
    if "_proj" in path:
        return layer.out_proj.weight if "output" in path else layer.in_proj_weight
    if hasattr(layer, "bias_ih") and name.startswith("bias"):
        summed = len(layer.bias_ih) if "LSTM" in type(layer).__name__ else 256
        both = layer.bias_ih.detach().clone()
        both[:summed] += layer.bias_hh[:summed]
        return layer.bias_hh if name == "bias_n" else both
    return getattr(layer, {"negative_slope": "weight", "g": "weight_g"}.get(name, name))


@pytest.mark.parametrize("name", EQUINOX)
def test_equinox_under_pytorch(name):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, forward = EQUINOX[name][0]()
    theirs = [EQUINOX[name][2](torch.nn) for _ in range(24)]

    def draw(key):
        new = jaxinit.reinit(layer, key, scheme="pytorch", forward=forward)
        pairs = jax.tree.leaves_with_path(eqx.filter(new, eqx.is_array))
        return {jax.tree_util.keystr(path, simple=True, separator="/"): w for path, w in pairs}

    for path, ours in jax.vmap(draw)(jax.random.split(KEY, 24)).items():
        assert_same_law(ours, np.stack([in_torch(m, path).detach().numpy() for m in theirs]), path)


def test_structure_follows_equinoxs_axes():
    conv, linear = E.Conv2d(4, 8, 3, **K), E.Linear(512, 32, **K)
    orthogonal, he = (Rule(name, path="weight") for name in ("orthogonal", "he_normal"))
    w = jaxinit.reinit(conv, KEY, ones((4, 5, 5)), scheme=orthogonal).weight
    np.testing.assert_allclose(np.linalg.svdvals(w.reshape(8, -1)), 1, atol=1e-5)
    w = jaxinit.init(
        lambda key: E.Linear(512, 32, key=key), KEY, scheme=he, forward=called(ones(512))
    ).weight
    assert f64(w).std() == pytest.approx(0.0625, rel=0.02)
    for layer, rule in [(conv, orthogonal), (linear, he)]:
        with pytest.raises(ValueError, match="Pass forward="):
            jaxinit.reinit(layer, KEY, scheme=rule)


def test_without_a_forward_pass_only_what_both_readings_share():
    def drawn(shape, init):
        return f64(jaxinit.reinit({"w": ones(shape)}, KEY, scheme=Rule(init))["w"])

    assert drawn((100, 100), "he_normal").std() == pytest.approx(0.02**0.5, rel=0.03)
    assert_fits(drawn((50, 250), "xavier_uniform"), symmetric(0.02**0.5))
    np.testing.assert_allclose(np.linalg.svdvals(drawn((3, 5), "orthogonal")), 1, atol=1e-5)
    with pytest.raises(ValueError, match="needs to know the axes"):
        drawn((3, 5), jaxinit.sparse(0.2))


def test_registering_an_equinox_layer_takes_effect_or_is_refused():
    class Mine(E.Linear):
        pass

    layer = Mine(5, 3, **K)
    jaxinit.register_layer(Mine, "dense")(lambda _: {"weights": jaxinit.Layout("kernel")})
    with pytest.raises(ValueError, match=r"describes \['weights'\].*\['bias', 'weight'\]"):
        jaxinit.describe(layer)
    jaxinit.register_layer(Mine, "dense")(
        lambda _: {"weight": jaxinit.Layout("kernel", in_axis=1, out_axis=0)}
    )
    assert jaxinit.describe(layer)["weight"].fan_in == 5
    with pytest.raises(TypeError, match="no model would show it"):
        jaxinit.register_layer(type("Plain", (), {}), "dense")


def test_haiku():
    hk = pytest.importorskip("haiku")

    @hk.transform
    def net(ids):
        x = hk.Conv1DTranspose(16, 4, 2)(hk.Embed(9, 8)(ids))
        x = hk.LayerNorm(-1, True, True)(x)
        return hk.Linear(4000)(hk.MultiHeadAttention(2, 4, w_init=jnp.zeros)(x, x, x))

    ids = np.zeros((1, 3), int)
    options = {"forward": lambda params: net.apply(params, None, ids), "scheme": "pytorch"}
    described = jaxinit.describe(net.init, ids, **options)
    assert [(described[path].layer, described[path].fan_in) for path in (
        "embed/embeddings", "conv1_d_transpose/w", "layer_norm/offset", "multi_head_attention/key/b"
    )] == [("embed", 8), ("conv_transpose", 16), ("norm", None), ("dense", 16)]  # fmt: skip
    assert_fits(jaxinit.init(net.init, KEY, ids, **options)["linear"]["b"], symmetric(8**-0.5))


def expected_in_hugging_face(p):
    """By each name's meaning in transformers, where only GPT-2 stores (outputs, inputs)."""
    *_, module, name = p.path.split("/")
    if name in ("cls_token", "position_embeddings"):
        return "other" if name == "cls_token" else "position", None, None
    if name == "embedding":
        return name, 64, 64
    if "norm" in module.lower() or module.startswith("ln_"):
        return "bias" if name == "bias" else "scale", None, None
    if module == "projection":
        return name, 4 * 4 * 3, 64
    wide = module in ("c_fc", "gate_proj", "up_proj") or "intermediate" in p.path
    narrow = (
        "mlp/c_proj" in p.path
        or module == "down_proj"
        or ("/output/" in p.path and "attention" not in p.path)
    )
    outputs = {"c_attn": 192, "lm_head": 100}.get(module, 256 if wide else 64)
    return name, 256 if narrow else 64, outputs


@pytest.mark.parametrize("name", ["GPT2", "Llama", "Bert", "ViT"])
def test_hugging_face(name):
    module, inputs = zoo.hugging_face(name)
    described = jaxinit.describe(module, *inputs)
    assert {p.path: (p.role, p.fan_in, p.fan_out) for p in described} == {
        p.path: expected_in_hugging_face(p) for p in described
    }
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    params = params_of(jaxinit.init(module, KEY, *inputs, scheme="pytorch"))
    for p in described:
        if p.role in ("kernel", "embedding"):
            twin = (
                torch.nn.Embedding(200, 200)
                if p.layer == "embed"
                else torch.nn.Linear(p.fan_in, 400)
            )
            assert_same_law(params[p.path], twin.weight.detach().numpy(), p.path)
        elif p.role == "bias" and p.layer != "norm":
            twin = torch.nn.Linear(p.fan_in, 4000).bias.detach().numpy()
            assert stats.ks_2samp(params[p.path], twin).pvalue > 1e-4


def test_gpt2s_kernels_and_llamas_norms():
    module, inputs = zoo.hugging_face("GPT2")
    params = params_of(jaxinit.init(module, KEY, *inputs, scheme=Rule("he_normal", role="kernel")))
    for name, std in [("c_fc", 0.177), ("c_proj", 0.088)]:
        assert f64(params[f"transformer/h/0/mlp/{name}/kernel"]).std() == pytest.approx(
            std, rel=0.02
        )
    for scheme in ("pytorch", "vit", "keras", "Xavier"):
        described = jaxinit.describe(module, *inputs, scheme=scheme)
        assert sum(p.initializer is not None for p in described if p.role == "kernel") == 8
    module, inputs = zoo.hugging_face("Llama")
    with pytest.raises(ValueError, match="overwrite a norm's scale"):
        jaxinit.describe(module, *inputs, scheme=Rule(jaxinit.normal(0.02), path="model/layers/*"))
