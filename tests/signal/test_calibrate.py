"""`calibrate`, checked by running the model itself."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxinit
from tests import zoo
from tests.helpers import AUTO, EXPLICIT, assert_same_trees, f64, mesh_of, needs_nnx, nnx
from tests.signal.patients import IDS, IMAGES, ZEROS, Patient, X, dense, head, mlp, stack

pytestmark = pytest.mark.usefixtures("standard_promotion")
BIASED = {"bias_init": jaxinit.normal(0.1)}


def stds(model, variables, x):
    """The std of each dense layer's and convolution's output, for each step of a scan."""
    kinds = nn.Dense | nn.DenseGeneral | nn.Conv
    options = {"capture_intermediates": lambda m, _: isinstance(m, kinds), "mutable": True}
    seen = jax.jit(lambda v: model.apply(v, x, **options)[1]["intermediates"])(variables)
    return [
        f64(step).std()
        for path, y in jax.tree.leaves_with_path(seen)
        for step in (y if "Scan" in str(path) else [y])
    ]


def resnet(_, x):
    x = nn.Conv(8, (3, 3), **BIASED)(x)
    for width in (8, 16, 16):
        y = nn.relu(nn.BatchNorm(False)(nn.Conv(width, (3, 3), use_bias=False)(x)))
        skip = x if x.shape[-1] == width else nn.Conv(width, (1, 1))(x)
        x = nn.relu(skip + nn.Conv(width, (3, 3), **BIASED)(y))
    return head(x.mean((1, 2)))


def transformer(_, ids):
    def block(_, x):
        x = x + nn.MultiHeadAttention(4, **BIASED)(nn.LayerNorm()(x))
        return x + nn.Dense(32)(nn.gelu(nn.Dense(64, **BIASED)(nn.LayerNorm()(x)))), None

    axes = {"variable_axes": {"params": 1, "intermediates": 0}, "split_rngs": {"params": True}}
    embed = nn.Embed(50, 32)
    return embed.attend(nn.scan(zoo.Module, **axes, length=5)(block)(embed(ids))[0])


@pytest.mark.parametrize(
    ("body", "x", "count"),
    [
        (mlp(50, init=jaxinit.normal(0.02), bias=0.01), X, 51),
        (resnet, IMAGES, 9),
        (transformer, IDS, 30),
    ],
    ids=["plain", "ResNet", "scanned"],
)
def test_every_layer_has_the_std(body, x, count):
    model, variables = Patient(None, body, x).start()
    before = jax.tree.map(np.array, variables)
    calibrated = jaxinit.calibrate(model, x, variables=variables, std="0.5")
    np.testing.assert_allclose(stds(model, calibrated, x), [0.5] * count, rtol=0.01)
    assert_same_trees(variables, before, tolerance=0)
    for name in {"Embed_0", "BatchNorm_0"} & before["params"].keys():
        assert_same_trees(calibrated["params"][name], before["params"][name], tolerance=0)


def test_a_shared_kernel_is_set_at_its_first_use_and_a_zero_stays():
    def body(_, x):
        twice = nn.Dense(32, name="twice")
        return nn.Dense(9, kernel_init=ZEROS, **BIASED, name="head")(
            dense(nn.relu(twice(3 * nn.relu(twice(5 * x)))))
        )

    model, variables = Patient(None, body).start()
    calibrated = jaxinit.calibrate(model, X, variables=variables)
    after, _, first, second = stds(model, calibrated, X)
    assert [first, after] == pytest.approx([1, 1], abs=1e-3) and second < 0.5
    assert_same_trees(calibrated["params"]["head"], variables["params"]["head"], tolerance=0)


def test_slices_of_a_stack_and_a_weight_norm():
    def forward(p):
        first = X @ p["stack"][0] + p["biases"][0]
        second = (9 * jnp.tanh(first)) @ p["stack"][1] + p["biases"][1]
        return first, second, second @ (p["g"] * p["v"] / jnp.linalg.norm(p["v"], axis=0))

    weights = {"stack": zoo.noise(2, 32, 32), "biases": zoo.noise(2, 32), "v": zoo.noise(32, 8)}
    calibrated = jaxinit.calibrate(weights | {"g": np.full(8, 7, "f4")}, forward=forward)
    np.testing.assert_allclose([y.std() for y in forward(calibrated)], 1, rtol=1e-3)
    np.testing.assert_array_equal(calibrated["v"], weights["v"])


def through(stack, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(y := x @ w), y), x, stack)


STACKS = {
    "sliced": lambda w: jnp.vstack([(a := through(w[:2], X))[1], through(w[2:], a[0])[1]]),
    "nested": lambda w: jax.lax.scan(lambda x, w: through(w, x), X, w.reshape(2, 2, 32, 32))[1],
    "in a loop of its length": lambda w: jax.lax.map(lambda x: through(w, x)[1], np.stack([X] * 4))[
        0
    ],
    "tied": lambda w: jnp.stack([(y := X @ w[0, :, :8]), y + 0 * (y @ w[0, :, :8].T)[:, :8]] * 2),
}


@pytest.mark.parametrize("name", STACKS)
def test_each_layer_of_a_stack_gets_its_own_factor(name):
    stack = zoo.noise(4, 32, 32) * np.float32([1, 3, 0.1, 9])[:, None, None]
    outputs = STACKS[name](
        jaxinit.calibrate({"w": stack}, forward=lambda p: STACKS[name](p["w"]))["w"]
    )
    np.testing.assert_allclose(outputs.reshape(4, -1).std(1), 1, rtol=1e-3)


def test_a_stack_that_is_read_by_a_computed_index_is_refused():
    def forward(p):
        return jax.lax.fori_loop(0, 4, lambda i, x: x @ p["w"][i], X)

    with pytest.raises(ValueError, match="which part of w"):
        jaxinit.calibrate({"w": zoo.noise(4, 32, 32)}, forward=forward)


def test_a_shared_bias_stays():
    weights = {"v": zoo.noise(32, 32), "w": 3 * zoo.noise(32, 32), "b": zoo.noise(32)}
    new = jaxinit.calibrate(
        weights, forward=lambda p: jnp.tanh(X @ p["v"] + p["b"]) @ p["w"] + p["b"]
    )
    assert (jnp.tanh(X @ new["v"] + new["b"]) @ new["w"]).std() == pytest.approx(1, rel=1e-3)
    np.testing.assert_array_equal(new["b"], weights["b"])


@needs_nnx
def test_ties_and_dtypes_survive():
    layer = nnx.Linear(32, 32, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, nnx.relu, layer)
    calibrated = jaxinit.calibrate(model, 7 * X)
    assert calibrated.layers[0] is calibrated.layers[2] is not layer
    assert calibrated.layers[0].kernel.dtype == jnp.bfloat16
    assert (
        calibrated.layers[0](7 * X).std() == pytest.approx(1, rel=0.01) and layer(7 * X).std() > 6
    )


@pytest.mark.parametrize("axes", [AUTO, EXPLICIT])
def test_shardings_survive(axes):
    mesh = mesh_of(axes)
    sharding = NamedSharding(mesh, PartitionSpec(None, "y"))
    with jax.set_mesh(mesh):
        weights = {"w": jax.device_put(zoo.noise(32, 8), sharding)}
        calibrated = jaxinit.calibrate(weights, forward=lambda p: X @ p["w"])["w"]
    assert calibrated.sharding.is_equivalent_to(sharding, 2)
    assert (X @ np.asarray(calibrated)).std() == pytest.approx(1, rel=1e-3)


def in_cond(_, x):
    return nn.cond(x.sum() > 0, lambda d, x: d(x), lambda d, x: -d(x), nn.Dense(4), x)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda _, x: head(stack(x, 1, init=ZEROS), bias=3.0), "head/kernel is constant"),
        (lambda _, x: head(jnp.log(dense(x))), "head/kernel is not finite"),
        (in_cond, "cannot observe Dense_0/kernel"),
        (lambda _, x: nn.LayerNorm()(x), "no layer with a kernel"),
    ],
)
def test_errors(body, message):
    model, variables = Patient(None, body).start()
    with pytest.raises(ValueError, match=message):
        jaxinit.calibrate(model, X, variables=variables)


def test_a_product_that_is_also_read_before_its_bias():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(64, 16)).astype("f4")
    layers = [
        {"w": rng.normal(0, 0.02, (16, 16)).astype("f4"), "b": rng.normal(0, 0.01, 16).astype("f4")}
        for _ in range(6)
    ]

    def outputs(layers):
        h, seen = x, []
        for layer in layers:
            product = h @ layer["w"]
            seen.append(product + layer["b"])
            h = product + nn.relu(seen[-1])
        return seen

    got = outputs(jaxinit.calibrate(layers, forward=outputs))
    np.testing.assert_allclose([f64(y).std() for y in got], 1, rtol=0.01)


def test_rounding_that_a_deep_bfloat16_network_amplifies():
    layers = [f for _ in range(30) for f in (nn.Dense(32, dtype=jnp.bfloat16), nn.relu)]
    model = nn.Sequential([*layers, nn.Dense(1, dtype=jnp.bfloat16)])
    x = jax.random.normal(jax.random.key(0), (16, 32))
    variables = jaxinit.calibrate(model, x, variables=jaxinit.init(model, jax.random.key(9), x))
    np.testing.assert_allclose(stds(model, variables, x), 1, rtol=0.01)
