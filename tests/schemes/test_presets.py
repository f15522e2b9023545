import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinit
from jaxinit import schemes
from tests import zoo
from tests.helpers import APIS, KEY, assert_fits, assert_same_trees, cut, f64, params_of, symmetric
from tests.zoo import scanned

pytestmark = pytest.mark.usefixtures("standard_promotion")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadAttention(4, name="attn")(nn.LayerNorm(scale_init=jaxinit.zeros)(x))
        hidden = nn.Dense(128, bias_init=jaxinit.ones, name="fc")(x)
        return x + nn.Dense(128, name="proj")(hidden), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(100, 128, name="wte")(tokens) + self.param(
            "pos_embed", jaxinit.zeros, (1, 99, 128)
        )
        return scanned(Block, length=8)(name="blocks")(x, None)


def transformer(scheme):
    tokens = np.zeros((1, 99), int)
    variables = jaxinit.init(Transformer(), KEY, tokens)
    return params_of(jaxinit.reinit(Transformer(), KEY, tokens, variables=variables, scheme=scheme))


def test_vit():
    params = transformer("ViT")
    for path in ("pos_embed", "blocks/fc/kernel", "blocks/attn/out/kernel"):
        assert_fits(params[path], cut(0.02))
    assert not params["blocks/fc/bias"].any() and (params["blocks/LayerNorm_0/scale"] == 1).all()
    assert f64(params["wte/embedding"]).std() == pytest.approx(128**-0.5, rel=0.03)
    assert_fits(transformer(schemes.vit(units="absolute"))["blocks/fc/kernel"], stats.norm(0, 0.02))


def test_gpt2():
    params = transformer(schemes.gpt2(residual="*/proj"))
    for path in ("wte/embedding", "pos_embed", "blocks/fc/kernel", "blocks/attn/query/kernel"):
        assert_fits(params[path], stats.norm(0, 0.02))
    for path in ("blocks/proj/kernel", "blocks/attn/out/kernel"):
        assert_fits(params[path], stats.norm(0, 0.02 / 4))
    assert_same_trees(transformer("gpt2"), params, tolerance=0)
    with pytest.raises(ValueError, match="not two for each block"):
        transformer(schemes.gpt2(residual=["*/proj", "*/fc"]))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(True, name="bn1")(nn.Conv(4000, (3, 1), (2, 1), name="conv")(x))
        x = nn.BatchNorm(True, name="bn2")(nn.ConvTranspose(8, (4, 4), 2, name="up")(x))
        return nn.Dense(3000, name="head")(x)


def convnet(scheme):
    return params_of(jaxinit.init(ConvNet(), KEY, jnp.ones((1, 4, 4, 3)), scheme=scheme))


def test_resnet():
    params = convnet(schemes.resnet(zero_scale="bn2"))
    assert_fits(params["conv/kernel"], stats.norm(0, (2 / 12_000) ** 0.5))
    assert_fits(params["head/bias"], symmetric(8**-0.5))
    assert (params["bn1/scale"] == 1).all() and not params["bn2/scale"].any()
    with pytest.raises(ValueError, match="zero_scale='bn3' matches no parameter"):
        convnet(schemes.resnet(zero_scale="bn3"))


def test_dcgan():
    params = convnet("dcgan")
    assert_fits(params["conv/kernel"], stats.norm(0, 0.02))
    assert_fits(params["up/kernel"], stats.norm(0, 0.02))
    assert_fits(params["bn1/scale"], stats.norm(1, 0.02))


def test_bigdl_beyond_dense_layers():
    params = convnet("BilinearFiller")
    assert_fits(params["bn1/scale"], stats.uniform())
    assert_fits(params["conv/bias"], symmetric(1 / 3))
    grouped = zoo.conv(40, 200, (3,), feature_group_count=4).under("linen", "Default")[0]
    assert_fits(grouped["kernel"], symmetric(120**-0.5))
    rnn = zoo.cell("SimpleCell", 4, 2500).under("linen", "Default")[0]
    assert_fits(rnn["h/kernel"][:50], symmetric(0.02))
    assert_fits(rnn["i/bias"], stats.trapezoid(0.04 / 1.04, 1 / 1.04, -0.52, 1.04))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("mirrored", [False, True])
def test_bilinear_uses_the_layers_strides(api, mirrored):
    layer = zoo.conv(2, 4, (4, 5), "ConvTranspose", 5, strides=(2, 3), transpose_kernel=mirrored)
    (x,) = layer.inputs
    expected = np.tile(jax.image.resize(x, (4, 10, 15, 2), "linear"), 2)
    y = layer.under(api, "bilinear")[1](x)
    np.testing.assert_allclose(y[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1], atol=1e-5)
    with pytest.raises(ValueError, match="kernel size of 5 or 6"):
        zoo.conv(2, 2, (4,), "ConvTranspose", strides=3).under(api, "bilinear")


def test_siren():
    model, x = nn.Sequential([nn.Dense(4000), nn.Dense(8)]), jnp.ones(2)
    params = params_of(jaxinit.init(model, KEY, x, scheme=schemes.siren("layers_0", omega=20)))
    assert_fits(params["layers_0/kernel"], symmetric(1 / 2))
    assert_fits(params["layers_1/kernel"], symmetric((6 / 4000) ** 0.5 / 20))
    with pytest.raises(ValueError, match=r"schemes.siren\(first="):
        jaxinit.describe(
            zoo.Module(lambda _, x: nn.Dense(2)(x) + nn.Dense(2)(x)), x, scheme="siren"
        )
    assert_same_trees(
        params_of(jaxinit.init(model, KEY, x, scheme=schemes.siren(omega=20))), params, 0
    )


def test_keras_asks_about_depthwise_only_where_it_matters():
    zoo.conv(4, 4, (3,), feature_group_count=4).describe("linen", scheme="keras")
    with pytest.raises(ValueError, match="depthwise=True"):
        zoo.conv(4, 8, (3,), feature_group_count=4).describe("linen", scheme="keras")


def test_sirens_biases():
    params = zoo.dense(4, 4000).under("linen", "siren")[0]
    assert_fits(params["bias"], symmetric(1 / 2))


def test_gpt2s_given_depth():
    params = transformer(schemes.gpt2(residual="*/proj", depth=50))
    assert_fits(params["blocks/proj/kernel"], stats.norm(0, 0.002))


def test_pytorch_counts_a_transposed_layers_outputs():
    params = zoo.conv(6, 200, (3, 3), "ConvTranspose", 2).under("linen", "pytorch")[0]
    assert_fits(params["kernel"], symmetric(1800**-0.5))


@pytest.mark.parametrize("api", APIS)
def test_kerass_forget_bias(api):
    params = zoo.cell("OptimizedLSTMCell", 2, 1).under(api, "keras")[0]
    names = ["dense_h"] if api == "nnx" else ["hi", "hf", "hg", "ho"]
    assert np.hstack([params[f"{name}/bias"] for name in names]).tolist() == [0, 1, 0, 0]


def test_keras_counts_an_einsums_batch_axis_as_outputs():
    params = zoo.einsum("bed,edh->beh", (8, 30, 40), (1, 8, 30)).under("linen", "keras")[0]
    assert_fits(params["kernel"], symmetric((6 / (30 + 8 * 40)) ** 0.5))
