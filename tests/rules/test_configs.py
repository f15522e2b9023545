"""Schemes as data, presets inside rules, and trees for optimizers."""

import json

import equinox as eqx
import flax.linen as nn
import jax
import ml_collections
import numpy as np
import optax
import pytest
import yaml
from omegaconf import OmegaConf

import jaxinit
from jaxinit import Rule, schemes
from jaxinit._rules.rules import as_steps
from tests import zoo
from tests.helpers import (
    KEY,
    assert_fits,
    assert_same_trees,
    cut,
    needs_nnx,
    nnx,
    params_of,
    symmetric,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = np.ones((1, 4, 64), "f4")


def body(_, x):
    x = nn.BatchNorm(True, name="norm")(nn.ConvTranspose(64, (4,), 2, name="up")(x))
    for i in range(2):
        x = x + nn.Dense(64, name=f"proj{i}")(nn.relu(nn.Dense(64, name=f"fc{i}")(x)))
    return nn.Dense(64, name="head")(x)


NET = zoo.Module(body)
OPTIONS = {
    "gpt2": {"residual": ["proj*"], "std": 0.1},
    "siren": {"first": "fc0"},
    "keras": {"depthwise": True},
}
STEPS = [
    Rule(jaxinit.trunc_normal(a=-np.inf), path=["head/*", "up/*"], role="kernel"),
    Rule("ones", layer=["norm", "dense"], role="*"),
    Rule(jaxinit.keep, path="head/*"),
    Rule(schemes.vit(0.5), path="head/*"),
    Rule("xavier", role="kernel"),
    Rule(schemes.xavier, role="kernel"),
]


@pytest.mark.parametrize("step", [*STEPS, *schemes.names()], ids=str)
def test_through_json_and_back(step):
    if step == "mup":
        step = schemes.mup(jaxinit.describe(NET, X[..., :8]))
    elif isinstance(step, str):
        step = schemes.get(step, **OPTIONS.get(step, {}))
    config = json.loads(json.dumps(step.to_config(), allow_nan=False))
    assert as_steps(config) == (step,)
    assert_same_trees(*(jaxinit.init(NET, KEY, X, scheme=s) for s in (config, step)), tolerance=0)


YAML = """
- {Init: Zeros, path: [head/*], role: KERNEL}
- {init: {name: Normal, STDDEV: 1e-2}, path: fc0/kernel}
- {preset: PyTorch, path: up/*}
- {name: ViT, std: 1e-2}
"""


@pytest.mark.parametrize(
    "load",
    [
        lambda: yaml.safe_load(YAML),
        lambda: OmegaConf.create(YAML),
        lambda: [ml_collections.ConfigDict(c) for c in yaml.safe_load(YAML)],
    ],
    ids=["YAML", "OmegaConf", "ml_collections"],
)
def test_as_people_type_it(load):
    clean = [
        Rule(jaxinit.zeros, path="head/*", role="kernel"),
        Rule(jaxinit.normal(0.01), path="fc0/kernel"),
        Rule(schemes.pytorch(), path="up/*"),
        schemes.vit(std=0.01),
    ]
    got, expected = (jaxinit.describe(NET, X, scheme=s) for s in (load(), clean))
    assert [p.initializer for p in got] == [p.initializer for p in expected]
    assert (
        jaxinit.get(load()[1]["init"]) == jaxinit.normal(0.01)
        and schemes.get(load()[3]) == clean[3]
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"init": "zeros", "pth": "head/*"}, "Did you mean 'path'"),
        ({"name": "vit", "sigma": 1}, "It takes std"),
        ({"path": "head/*"}, "needs one of"),
        ({"init": "pytorch"}, "Unknown initializer"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxinit.describe(NET, X, scheme=config)


@pytest.mark.parametrize(
    "step", [Rule("zeros", layer=nn.Dense), schemes.pretrained({"w": 1.0}), Rule(lambda *_: 0)]
)
def test_what_has_no_config(step):
    with pytest.raises(TypeError, match="no config"):
        step.to_config()


def test_a_confined_preset():
    params = params_of(
        jaxinit.init(NET, KEY, X, scheme=[Rule(schemes.siren(), path="head/*"), "vit"])
    )
    assert_fits(params["head/kernel"], symmetric(1 / 64))
    assert_fits(params["fc0/kernel"], cut(0.02))
    with pytest.raises(ValueError, match="matches no parameter"):
        jaxinit.describe(NET, X, scheme=[Rule(schemes.dcgan(), path="head/*"), "vit"])


@pytest.mark.parametrize("api", ["linen", pytest.param("nnx", marks=needs_nnx), "equinox"])
def test_a_tree_masks_weight_decay(api):
    if api == "linen":
        model = nn.Dense(2, kernel_init=nn.with_partitioning(jaxinit.ones, (None, "x")))
        params, described = model.init(KEY, X)["params"], jaxinit.describe(model, X)
    elif api == "nnx":
        model = nnx.Sequential(
            nnx.Linear(64, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        )
        params, described = nnx.state(model, nnx.Param), jaxinit.describe(model)
    else:
        model = eqx.nn.MLP(64, 2, 3, 0, key=KEY)
        params, described = eqx.filter(model, eqx.is_array), jaxinit.describe(model, X[0, 0])
    mask = described.tree(lambda p: p.role == "kernel")
    assert jax.tree.structure(mask) == jax.tree.structure(params)
    decay, ones = optax.add_decayed_weights(1.0, lambda _: mask), jax.tree.map(np.ones_like, params)
    updates = jax.tree.leaves(decay.update(ones, decay.init(ones), ones)[0])
    assert all((update == (2 if update.ndim == 2 else 1)).all() for update in updates)


def test_stored_axes():
    stack = zoo.scanned(zoo.Module, 1, 5)(lambda _, x: (x, nn.DenseGeneral((2, 3))(x)))
    p = jaxinit.describe(stack, X)["DenseGeneral_0/kernel"]
    assert (p.shape, p.in_axis, p.out_axis, p.batch_axis) == ((64, 5, 2, 3), (0,), (2, 3), (1,))


def test_a_tree_of_unread_roles_is_refused():
    with pytest.raises(ValueError, match="not known without a forward pass"):
        jaxinit.describe(eqx.nn.Linear(3, 4, key=KEY)).tree(lambda p: p.role == "kernel")
