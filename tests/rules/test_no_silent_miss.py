"""A scheme that would do nothing, or the wrong thing, is an error."""

import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinit
from jaxinit import Layout, Rule
from tests import zoo
from tests.helpers import KEY, needs_nnx, nnx, params_of

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = np.ones((1, 4, 2), "f4")
ESCAPE = "\x1b[2J"


def body(_, x):
    return nn.Dense(3, name="head")(nn.ConvTranspose(2, (4,), 2, name="up")(x))


NET = zoo.Module(body)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (["pytorch", Rule(jaxinit.zeros, path="head/*")], "never applies"),
        (["Xavier", "bilinear"], "so put it first"),
        (["Xavier", "BilinearFiller"], "so put it first"),
        (Rule(jaxinit.zeros, path=["haed/*", "up/*"]), "The glob 'haed/*'"),
        (Rule(jaxinit.normal(), path="head/bias"), "Add role='*' if"),
        (Rule(jaxinit.normal(), path="head/*"), "Add role='kernel' to spare it"),
    ],
)
def test_refused(scheme, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jaxinit.describe(NET, X, scheme=scheme)


def test_a_preset_may_be_a_fallback_but_a_scheme_must_do_something():
    described = jaxinit.describe(NET, X, scheme=["pytorch", "keras", "dcgan"])
    assert "head/kernel" in described and "head" not in described and described[0] in described
    assert described["head/kernel"].initializer == jaxinit.fan_in_uniform(fan_in=2)
    with pytest.raises(ValueError, match="would change nothing"):
        jaxinit.describe(nn.Dense(3), X, scheme="dcgan")


@needs_nnx
def test_an_adapters_zero_factor_is_not_drawn_by_accident():
    with pytest.raises(ValueError, match=r"has no role.*lora_b.*role='lora_a'"):
        jaxinit.describe(
            nnx.LoRA(4, 2, 4, rngs=nnx.Rngs(0)), scheme=Rule("he_uniform", layer="lora")
        )


def test_two_parameters_with_one_path():
    def make(_):
        return {"a/b": jnp.zeros(2), "a": {"b": jnp.zeros(2)}}

    with pytest.raises(ValueError, match="Two parameters have the path 'a/b'"):
        jaxinit.init(make, KEY, scheme=Rule(jaxinit.normal()))


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (6, 3), (7, 4)])
def test_bilinear_is_centred_or_refused(size, stride):
    with pytest.raises(ValueError, match="padding puts the output half a pixel off"):
        jaxinit.describe(nn.ConvTranspose(2, (size,), stride), X, scheme="bilinear")
    layer = nn.ConvTranspose(2, (size,), stride, padding="VALID")
    y = layer.apply(jaxinit.init(layer, KEY, X, scheme="bilinear"), X)
    np.testing.assert_allclose(y, y[:, ::-1], atol=1e-6)


def test_a_registered_layouts_axes_are_used():
    class Gated(nn.Module):
        shape: tuple

        @nn.compact
        def __call__(self):
            self.param("w", jaxinit.zeros, self.shape)

    class Up(Gated):
        pass

    jaxinit.register_layer(Gated, "dense")(
        lambda _: {"w": Layout("kernel", in_axis=1, out_axis=0, gates=4)}
    )
    jaxinit.register_layer(Up, "conv_transpose")(
        lambda _: {"w": Layout("kernel", in_axis=1, out_axis=0)}
    )

    def drawn(layer, init):
        return params_of(jaxinit.init(layer, KEY, scheme=Rule(init)))["w"]

    for q in np.split(drawn(Gated((12, 3)), jaxinit.orthogonal()), 4):
        np.testing.assert_allclose(q @ q.T, np.eye(3), atol=1e-5)
    forget = drawn(Gated((4, 4)), jaxinit.blocks(["zeros", "ones", "zeros", "zeros"]))
    assert forget.sum(1).tolist() == [0, 4, 0, 0]
    taps = drawn(Up((2, 3, 4)), jaxinit.bilinear_filler())
    np.testing.assert_array_equal(taps, np.broadcast_to([0.25, 0.75, 0.75, 0.25], (2, 3, 4)))


def test_a_misspelt_kind():
    with pytest.raises(ValueError, match="Did you mean 'dense'"):
        jaxinit.register_layer(nn.Dense, "dens")


@pytest.mark.parametrize(
    "scheme",
    [
        Rule(jaxinit.zeros, path="nothing"),
        Rule(jaxinit.normal()),
        Rule(jaxinit.dirac(), role="kernel"),
        ["pytorch", Rule(jaxinit.zeros)],
        "dcgan",
    ],
    ids=str,
)
def test_names_in_errors_stay_text(scheme):
    with pytest.raises(ValueError, match=re.escape(repr(ESCAPE)[1:-1])) as caught:
        jaxinit.describe(zoo.Module(lambda _, x: nn.Dense(2, name=ESCAPE)(x)), X, scheme=scheme)
    assert ESCAPE not in str(caught.value)
