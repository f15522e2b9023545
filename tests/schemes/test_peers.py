"""The framework presets and the porting table, against PyTorch and Keras themselves."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxinit
from tests import zoo
from tests.helpers import APIS, KEY, assert_same_law, f64, nnx, params_of

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.filterwarnings("ignore")]
COPIES = 24  # pooled, so that a bias is a sample large enough to show a std that is 5% off

LAYERS = {
    "dense": zoo.dense(30, 200),
    "conv": zoo.conv(12, 200, (3, 2), side=4, feature_group_count=2, kernel_dilation=2, strides=2),
    "depthwise": zoo.conv(50, 200, (3, 3), side=4, feature_group_count=50),
    "up": zoo.conv(6, 200, (3, 3), "ConvTranspose", 2, strides=2),
    "embed": zoo.embed(50, 20),
    "attention": zoo.attention(32, 4),
    "cross": zoo.attention(32, 4, 12),
    "lstm": zoo.cell("LSTMCell", 20, 128),
    "fused": zoo.cell("OptimizedLSTMCell", 20, 128),
    "gru": zoo.cell("GRUCell", 20, 128),
    "rnn": zoo.cell("SimpleCell", 20, 128),
    "prelu": zoo.prelu(),
    "batch_norm": zoo.norm("BatchNorm", 4),
    "layer_norm": zoo.norm("LayerNorm", 4),
}


class Everything(nn.Module):
    @nn.compact
    def __call__(self):
        for name, layer in LAYERS.items():
            getattr(nn, layer.linen)(*layer.linen_args, **layer.options, name=name)(*layer.inputs)


def ours(api, scheme):
    """Each parameter of one model with every layer, over many keys."""
    keys = jax.random.split(KEY, COPIES)
    if api == "linen":
        shapes = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(Everything().init, KEY))
        batched = jax.vmap(
            lambda k: jaxinit.reinit(Everything(), k, variables=shapes, scheme=scheme)
        )
        return params_of(batched(keys))
    model = nnx.eval_shape(lambda: nnx.Dict({n: layer.make(api) for n, layer in LAYERS.items()}))
    model = jax.tree.map(jax.numpy.zeros_like, model)
    return jax.vmap(lambda k: params_of(jaxinit.reinit(model, k, scheme=scheme)))(keys)


def compare(params, theirs):
    """`theirs` maps (layer, part, name) to one array of a fresh model for each copy."""
    for path, values in params.items():
        layer, *part, name = path.split("/")
        expected = np.stack(theirs(layer, "".join(part).rstrip("_"), name))
        if layer == "gru" and part == ["dense_i"] and name == "bias":
            assert_same_law(values[:, 256:], expected[:, 256:], f"{path}, gate n")
        assert_same_law(values, expected, path)


@pytest.mark.parametrize("api", APIS)
def test_pytorch_preset(api):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    t = torch.nn
    models = [
        {
            "dense": t.Linear(30, 200),
            "conv": t.Conv2d(12, 200, (3, 2), 2, dilation=2, groups=2),
            "depthwise": t.Conv2d(50, 200, 3, groups=50),
            "up": t.ConvTranspose2d(6, 200, 3, 2),
            "embed": t.Embedding(50, 20),
            "attention": t.MultiheadAttention(32, 4),
            "cross": t.MultiheadAttention(32, 4, kdim=12, vdim=12),
            "lstm": t.LSTMCell(20, 128),
            "fused": t.LSTMCell(20, 128),
            "gru": t.GRUCell(20, 128),
            "rnn": t.RNNCell(20, 128),
            "prelu": t.PReLU(),
            "batch_norm": t.BatchNorm1d(4),
            "layer_norm": t.LayerNorm(4),
        }
        for _ in range(COPIES)
    ]

    def pick(m, part, name):
        if isinstance(m, t.MultiheadAttention):
            if part != "out":
                fused = m.in_proj_bias if name == "bias" else m.in_proj_weight
                return getattr(m, f"{part[0]}_proj_weight") if fused is None else fused
            m = m.out_proj
        if isinstance(m, t.RNNCellBase):
            if name == "kernel":
                return m.weight_hh if part.removeprefix("dense_")[0] == "h" else m.weight_ih
            both = m.bias_ih + m.bias_hh
            if isinstance(m, t.GRUCell):
                fused = torch.cat([both[:256], m.bias_ih[256:]])
                return {"in": m.bias_ih, "hn": m.bias_hh, "dense_i": fused}.get(part, both)
            return both
        return m.bias if name == "bias" else m.weight

    def theirs(layer, part, name):
        return [pick(model[layer], part, name).detach().numpy() for model in models]

    compare(ours(api, "pytorch"), theirs)


@pytest.mark.parametrize("api", APIS)
def test_keras_preset(api):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    k = keras.layers

    def built(layer, *shapes):
        layer.build(*shapes)
        return layer

    models = [
        {
            "dense": built(k.Dense(200), (1, 30)),
            "conv": built(k.Conv2D(200, (3, 2), 2, groups=2), (1, 4, 4, 12)),
            "depthwise": built(k.DepthwiseConv2D(3, depth_multiplier=4), (1, 4, 4, 50)),
            "up": built(k.Conv2DTranspose(200, 3, 2), (1, 2, 2, 6)),
            "embed": built(k.Embedding(50, 20)),
            "attention": built(k.MultiHeadAttention(4, 8), (1, 5, 32), (1, 5, 32)),
            "cross": built(k.MultiHeadAttention(4, 8), (1, 5, 32), (1, 5, 12)),
            "lstm": (lstm := built(k.LSTMCell(128), (1, 20))),
            "fused": lstm,
            "gru": built(k.GRUCell(128), (1, 20)),
            "rnn": built(k.SimpleRNNCell(128), (1, 20)),
            "prelu": built(k.PReLU(), (1, 3)),
            "batch_norm": built(k.BatchNormalization(), (1, 4)),
            "layer_norm": built(k.LayerNormalization(), (1, 4)),
        }
        for _ in range(COPIES)
    ]

    def pick(m, part, name):
        if isinstance(m, k.MultiHeadAttention):
            return getattr(getattr(m, f"{part.replace('out', 'output')}_dense"), name)
        if name == "kernel" and part.removeprefix("dense_")[:1] == "h":
            return m.recurrent_kernel
        if isinstance(m, k.LSTMCell) and name == "bias" and len(part) == 2:
            return np.split(np.array(m.bias), 4)["ifgo".index(part[1])]
        names = {"scale": "gamma", "embedding": "embeddings", "negative_slope": "alpha"}
        return (
            m.beta if name == "bias" and hasattr(m, "beta") else getattr(m, names.get(name, name))
        )

    def theirs(layer, part, name):
        arrays = [np.array(pick(model[layer], part, name)) for model in models]
        return [a.ravel() for a in arrays] if name == "bias" else arrays

    params = ours(api, jaxinit.schemes.keras(depthwise=True))
    compare(params, theirs)
    gates = [w[0] for path, w in params.items() if re.match(r"fused/(h.|dense_h)/kernel", path)]
    fused = f64(np.concatenate(gates, axis=1))
    np.testing.assert_allclose(fused @ fused.T, np.eye(128), atol=1e-5)


def porting_rows(library="torch.nn.init"):
    text = (Path(__file__).parents[2] / "docs/porting.md").read_text()
    section = text.split(f"## From {library}")[1].split("\n## ")[0]
    return re.findall(r"^\| `(.+?\))` \| `(.+?)` \|", section, re.MULTILINE)


def test_the_porting_table_covers_torch_nn_init():
    torch = pytest.importorskip("torch")
    functions = {n for n in torch.nn.init.__all__ if n.endswith("_")} | {"calculate_gain"}
    assert {theirs.split("(")[0] for theirs, _ in porting_rows()} == functions


@pytest.mark.parametrize(("theirs", "mine"), porting_rows())
def test_each_pytorch_row_of_the_porting_table(theirs, mine):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    values = {
        "mean": 0.5,
        "std": 0.3,
        "a": 0.2,
        "b": 0.9,
        "val": 3,
        "g": 1.7,
        "s": 0.3,
        "groups": 2,
    }
    w = torch.empty((240, 120) if theirs.startswith(("eye", "sparse")) else (240, 40, 3))
    expected = eval(theirs, vars(torch.nn.init) | values | {"w": w})
    init = eval(mine, vars(jaxinit) | values)
    if not callable(init):
        assert init == pytest.approx(expected)
        return
    expected = expected.numpy().T  # (outputs, inputs, taps) becomes (taps, inputs, outputs)
    got = f64(init(KEY, expected.shape))
    if np.array_equal(got, init(jax.random.key(1), expected.shape)):
        np.testing.assert_array_equal(got, expected)
    assert_same_law(got, expected, theirs)
    np.testing.assert_array_equal((got == 0).sum(-1), (expected == 0).sum(-1))


ARGUMENTS = {"mean": 0.5, "std": 0.3, "stddev": 0.3, "a": 0.2, "b": 0.9, "g": 1.7, "val": 3}
ARGUMENTS |= {"minval": -1, "maxval": 3, "scale": 1.7, "mode": "fan_out"}


@pytest.mark.parametrize(("theirs", "mine"), porting_rows("Keras"))
def test_each_keras_row_of_the_porting_table(theirs, mine):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    expected = f64(eval(theirs, vars(keras.initializers) | ARGUMENTS)((120, 300)))
    assert_same_law(f64(eval(mine, vars(jaxinit) | ARGUMENTS)(KEY, (120, 300))), expected, theirs)


@pytest.mark.parametrize(("theirs", "mine"), porting_rows("timm"))
def test_each_timm_row_of_the_porting_table(theirs, mine):
    torch, timm = pytest.importorskip("torch"), find_spec("timm") or pytest.skip("needs timm")
    # Only this file, since the package imports torchvision.
    layers = runpy.run_path(str(Path(timm.origin).parent / "layers/weight_init.py"))
    torch.manual_seed(0)
    eval(theirs, layers | ARGUMENTS | {"w": (w := torch.empty(300, 120))})
    assert_same_law(
        f64(eval(mine, vars(jaxinit) | ARGUMENTS)(KEY, (120, 300))), w.numpy().T, theirs
    )


def test_kerass_einsum():
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layer = keras.layers.EinsumDense("bed,edh->beh", (8, 40))
    layer.build((1, 8, 30))
    params = zoo.einsum("bed,edh->beh", (8, 30, 40), (1, 8, 30)).under("linen", "keras")[0]
    assert_same_law(params["kernel"], np.array(layer.kernel), "kernel")
