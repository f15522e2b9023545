"""Presets that read the residual stream, the first layer and the head."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxinit
from benchmarks.linen_networks import NETWORKS
from jaxinit import schemes
from tests import zoo
from tests.helpers import KEY, assert_fits, cut, f64, needs_nnx, nnx, params_of

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.filterwarnings("ignore")]
IDS, WIDTH, DEPTH = np.arange(12).reshape(2, 6), 16, 4


def dense(x, name, width=WIDTH):
    return nn.Dense(width, name=name)(x)


def attention(x):
    q, k, v = jnp.split(dense(x, "qkv", 3 * WIDTH), 3, -1)
    return dense(nn.softmax(q @ k.mT + np.tri(6) - 1) @ v, "last_attention")


def mlp(x, name=""):
    return dense(nn.gelu(dense(x, f"up{name}", 64)), f"last_mlp{name}")


def gated(x):
    return dense(nn.silu(dense(x, "gate", 64)) * dense(x, "up", 64), "last_mlp")


def vmapped_experts(x):
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "axis_size": 7}
    outputs = nn.vmap(zoo.Module, in_axes=None, **axes)(lambda _, x: mlp(x))(x)
    return jnp.einsum("bte,ebtd->btd", nn.softmax(dense(x, "router", 7)), outputs)


def looped_experts(x):
    gates = nn.softmax(dense(x, "router", 3))
    return mlp(x, "shared") + sum(gates[..., e, None] * mlp(x, e) for e in range(3))


def pre_norm(feed):
    return lambda x: (y := x + attention(nn.LayerNorm()(x))) + feed(nn.RMSNorm()(y))


BLOCKS = {
    "pre-norm": pre_norm(mlp),
    "gated": pre_norm(gated),
    "vmapped experts": pre_norm(vmapped_experts),
    "looped experts": pre_norm(looped_experts),
    "post-norm": lambda x: nn.LayerNorm()((y := nn.LayerNorm()(x + attention(x))) + mlp(y)),
    "parallel": lambda x: x + attention(h := nn.LayerNorm()(x)) + mlp(h),
    "parallel, stream last": lambda x: attention(h := nn.LayerNorm()(x)) + mlp(h) + x,
    "dropped and scaled": lambda x: pre_norm(
        lambda h: 0.1 * nn.Dropout(0.1, deterministic=False)(mlp(h))
    )(x),
}


def transformer(block, scanned=False):
    def body(m, ids):
        x = nn.Embed(12, WIDTH)(ids) + m.param("table", jaxinit.zeros, (6, WIDTH))
        if scanned:
            x, _ = zoo.scanned(zoo.Module, length=DEPTH)(lambda _, x: (block(x), None))(x)
        for _ in range(DEPTH * (not scanned)):
            x = zoo.Module(lambda _, x: block(x))(x)
        return dense(nn.LayerNorm()(x), "head", 12)

    return zoo.Module(body)


def assert_depth_scaled(described, is_last, depth):
    for p in (p for p in described if p.role in ("kernel", "embedding", "position")):
        std = 0.02 / (2 * depth) ** 0.5 if is_last(p.path) else 0.02
        assert p.initializer == jaxinit.normal(std), p
        assert p.residual == is_last(p.path), p
    assert {block for p in described for block in p.blocks} == set(range(2 * depth))


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_gpt2_finds_the_projections_and_the_depth(name, scanned):
    model = transformer(BLOCKS[name], scanned)
    if scanned and "dropped" in name:
        model = transformer(pre_norm(lambda h: 0.1 * mlp(h)), True)
    described = jaxinit.describe(model, IDS, scheme="gpt2")
    assert_depth_scaled(described, lambda path: "last" in path, DEPTH)
    assert [p.path for p in described if p.head] == ["head/kernel"]
    assert described["table"].block is described["head/bias"].block is None
    assert described["ScanModule_0/qkv/bias" if scanned else "Module_1/qkv/bias"].blocks == (
        (0, 2, 4, 6) if scanned else (2,)
    )


@pytest.mark.parametrize(
    ("name", "last"),
    [("GPT2", ("c_proj",)), ("Llama", ("o_proj", "down_proj")), ("Bert", ("output/dense",))],
)
def test_gpt2_on_hugging_face(name, last):
    module, inputs = zoo.hugging_face(name, 3)
    described = jaxinit.describe(module, *inputs, scheme="gpt2")
    assert_depth_scaled(described, lambda path: any(part in path for part in last), 3)
    if name == "Llama":
        partly = jaxinit.describe(module, *inputs, scheme=schemes.gpt2("*/down_proj"))
        assert partly["model/layers/0/mlp/down_proj/kernel"].initializer == jaxinit.normal(
            0.02 / 6**0.5
        )


def test_given_projections_with_experts():
    scheme = schemes.gpt2(residual="*last*")
    described = jaxinit.describe(transformer(BLOCKS["vmapped experts"]), IDS, scheme=scheme)
    assert_depth_scaled(described, lambda path: "last" in path, DEPTH)


@needs_nnx
def test_without_a_forward_pass_it_asks():
    rngs = nnx.Rngs(0)
    model = nnx.List([nnx.Dict(down=nnx.Linear(4, 4, rngs=rngs)) for _ in range(4)])
    for scheme, message in [
        ("gpt2", "forward=.*residual="),
        (schemes.gpt2("*/down"), "depth="),
        ("fixup", "forward="),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxinit.describe(model, scheme=scheme)
    with pytest.raises(ValueError, match="Pass forward="):
        _ = jaxinit.describe(model)[0].block


@pytest.mark.parametrize("scheme", ["gpt2", "neox", "fixup", schemes.resnet(True)], ids=str)
def test_a_bias_a_table_and_an_adapter_are_no_branches(scheme):
    def body(m, x):
        x = dense(x, "a") + m.param("table", jaxinit.zeros, (6, WIDTH))
        return dense(x, "b") + dense(dense(x, "lora_a", 2), "lora_b")

    with pytest.raises(ValueError, match="no residual sum"):
        jaxinit.describe(zoo.Module(body), np.ones((6, 3), "f4"), scheme=scheme)


def test_gpt2_inside_a_rule_for_the_head():
    rule = jaxinit.Rule(schemes.gpt2(), path="head/*")
    described = jaxinit.describe(transformer(BLOCKS["pre-norm"]), IDS, scheme=rule)
    assert described["head/kernel"].initializer == jaxinit.normal(0.02)


def test_neox():
    params = params_of(jaxinit.init(transformer(BLOCKS["parallel"], True), KEY, IDS, scheme="neox"))
    assert_fits(params["ScanModule_0/up/kernel"], stats.norm(0, (2 / (5 * WIDTH)) ** 0.5))
    assert_fits(params["ScanModule_0/last_mlp/kernel"], stats.norm(0, 2 / (DEPTH * WIDTH**0.5)))


def test_resnet50s_last_norms_and_not_its_shortcuts():
    model, x = NETWORKS["ResNet-50"]
    described = jaxinit.describe(model, x, scheme=schemes.resnet(zero_scale=True))
    zero = [p.path for p in described if p.role == "scale" and p.initializer == jaxinit.zeros]
    numbers, start = [], 1
    for count in (3, 4, 6, 3):
        for block in range(count):
            numbers.append(start + 2)
            start += 3 + (not block)
    assert zero == [f"BatchNorm_{n}/scale" for n in numbers]
    assert [p.path for p in described if p.first or p.head] == ["Conv_0/kernel", "Dense_0/kernel"]


def test_fixup_keeps_the_signal_where_he_explodes():
    def body(_, x):
        x = nn.Dense(64)(x)
        for _ in range(50):
            x = nn.relu(x + nn.Dense(64)(nn.relu(nn.Dense(64)(x))))
        return nn.Dense(10, name="head")(x), x

    model, x = zoo.Module(body), zoo.noise(32, 64)
    fixed, he = (
        jaxinit.init(model, KEY, x, scheme=s)
        for s in ("fixup", jaxinit.Rule("he_normal", role="kernel"))
    )
    logits, stream = jax.jit(model.apply)(fixed, x)
    assert (
        not logits.any()
        and 0.5 < f64(stream).std() < 2
        and f64(jax.jit(model.apply)(he, x)[1]).std() > 1e6
    )
    params = params_of(fixed)
    assert_fits(params["Dense_2/kernel"], cut((2 / 64 / 50) ** 0.5 / cut(1).std()))
    assert_fits(params["Dense_0/kernel"], cut((2 / 64) ** 0.5 / cut(1).std()))
    assert not params["Dense_1/kernel"].any()


def coordinate_mlp(width):
    def body(_, ids):
        first = nn.Dense(width)(jax.nn.one_hot(ids, 12) * 12**0.5)
        second = nn.Dense(width)(nn.relu(first))
        return first, second, nn.Dense(12)(nn.relu(second))

    return zoo.Module(body)


def coordinate_transformer(width):
    def over_d(query, key, value, **_):
        return nn.dot_product_attention(query / query.shape[-1] ** 0.5, key, value)

    def body(_, ids):
        x = nn.Embed(12, width)(ids)
        attended = nn.MultiHeadAttention(2, attention_fn=over_d)(nn.LayerNorm()(x))
        hidden = nn.Dense(2 * width)(nn.LayerNorm()(x + attended))
        fed = nn.Dense(width)(nn.relu(hidden))
        return x, attended, hidden, fed, nn.Dense(12)(nn.LayerNorm()(x + attended + fed))

    return zoo.Module(body)


# With each class equally often, a wide model's first gradients cancel over the batch.
LABELS = IDS % 3


def changes(model, scheme, rates, optimizer):
    """How far three steps move each layer's output."""
    optimizer = {"adam": optax.adam(1e-3), "sgd": optax.sgd(0.02)}[optimizer]
    start = jaxinit.init(model, KEY, IDS, scheme=scheme)["params"]

    def outputs(params):
        return model.apply({"params": params}, IDS)

    def step(_, pair):
        params, state = pair
        grads = jax.grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(outputs(p)[-1], LABELS).mean()
        )(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, jax.tree.map(jnp.multiply, updates, rates)), state

    @jax.jit
    def train(start):
        end, _ = jax.lax.fori_loop(0, 3, step, (start, optimizer.init(start)))
        return [jnp.abs(a - b).mean() for a, b in zip(outputs(end), outputs(start), strict=True)]

    return np.array(train(start))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("network", [coordinate_mlp, coordinate_transformer])
def test_mups_coordinate_check(network, optimizer):
    base, wide = (jaxinit.describe(network(width), IDS) for width in (64, 1024))
    rate = schemes.mup_learning_rate(base, optimizer)
    narrow = changes(network(64), schemes.mup(base), base.tree(rate), optimizer)
    with_mup = changes(network(1024), schemes.mup(base), wide.tree(rate), optimizer)
    without = changes(network(1024), schemes.mup(wide), wide.tree(lambda _: 1.0), optimizer)
    assert abs(np.log2(with_mup / narrow)).max() < 1 < abs(np.log2(without / narrow)).max()


def test_mup_with_a_tied_readout_or_another_base():
    def tied(width):
        return zoo.Module(
            lambda _, ids: (embed := nn.Embed(400, width)).attend(nn.Dense(width)(embed(ids)))
        )

    base = jaxinit.describe(tied(16), IDS)
    with pytest.raises(ValueError, match="logits_divided=True"):
        jaxinit.describe(tied(64), IDS, scheme=schemes.mup(base))
    params = params_of(
        jaxinit.init(tied(64), KEY, IDS, scheme=schemes.mup(base, logits_divided=True))
    )
    assert_fits(params["Embed_0/embedding"], stats.norm(0, 1 / 4))
    assert_fits(params["Dense_0/kernel"], stats.norm(0, 1 / 8))
    with pytest.raises(ValueError, match="The base model has"):
        jaxinit.describe(coordinate_mlp(64), IDS, scheme=schemes.mup(base))
