import json
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinit
from tests.helpers import KEY


def round_trip(init):
    return jaxinit.get(json.loads(json.dumps(init.to_config(), allow_nan=False)))


def ramp(step=1.0, base=None):
    return lambda key, shape, dtype: step * jnp.arange(shape[0], dtype=dtype)


def test_bigdl_names_in_any_spelling():
    assert jaxinit.get("DEFAULT") == jaxinit.fan_in_uniform()
    assert jaxinit.get("xavier") == jaxinit.get("Glorot-Uniform") == jaxinit.xavier_uniform()
    assert jaxinit.get("BilinearFiller") == jaxinit.bilinear_filler()


def test_options_as_yaml_delivers_them():
    typed = jaxinit.get(
        "he_normal", gain="1e-2", dtype="BFloat16", in_axis=[0, "1"], mode="FAN-OUT"
    )
    assert typed == jaxinit.he_normal((0, 1), dtype=jnp.bfloat16, gain=0.01, mode="fan_out")
    assert jaxinit.get("trunc_normal", exact_std="false", a="-inf") == jaxinit.trunc_normal(
        a=-np.inf
    )


def test_equality_is_by_value():
    for half in (np.float32(0.5), jnp.array(0.5), "0.5"):
        assert {jaxinit.normal(half)} == {jaxinit.normal(0.5)}
    different = [
        jaxinit.normal(1), jaxinit.uniform(1), jaxinit.normal(1, "float64"), jaxinit.normal([1, 1]),
        jaxinit.normal([1, 2]), jaxinit.orthogonal(), jaxinit.delta_orthogonal(),
        jaxinit.he_normal(), jaxinit.he_normal(in_axis=-2),
    ]  # fmt: skip
    assert len(set(different)) == len(different)


@pytest.mark.parametrize(
    "init",
    [
        jaxinit.constant(np.arange(6, dtype="f4").reshape(2, 3) / 7),
        jaxinit.constant(jnp.array([0.1, np.inf], jnp.bfloat16)),
        jaxinit.constant(1 + 2j, np.complex64),
        jaxinit.constant(float("nan")),
        jaxinit.normal(0.1, float),
        jaxinit.blocks(jaxinit.normal(std) for std in (1, 2)),
        jaxinit.normal(jnp.array([0.1, 0.2]), jnp.bfloat16, mean=[1, 2]),
        jaxinit.he_normal(in_axis=-2, gain="gelu"),
        jaxinit.blocks([jax.nn.initializers.zeros, jaxinit.scaled(jaxinit.orthogonal(), 2)]),
    ],
    ids=repr,
)
def test_round_trips(init):
    assert round_trip(init) == pickle.loads(pickle.dumps(init)) == init


def test_later_changes_to_an_array_do_not_reach_it():
    values = np.ones(2)
    init = jaxinit.constant(values)
    values[:] = 5
    assert init(KEY, (2,)).tolist() == round_trip(init)(KEY, (2,)).tolist() == [1, 1]


def test_a_users_factory(monkeypatch):
    registered = jaxinit.register("my_ramp")(ramp)
    monkeypatch.setitem(globals(), "ramp", registered)
    init = jaxinit.get("MyRamp", step="2e0", base={"name": "zeros"})
    assert init(KEY, (3,)).tolist() == [0, 2, 4]
    assert repr(init) == "my_ramp(step=2.0, base=zeros)"
    assert round_trip(init) == pickle.loads(pickle.dumps(init)) == init != registered(3.0)
    assert "my_ramp" in jaxinit.names()


def test_imports_are_light():
    script = """
import sys, jax, jaxinit
assert not {"flax", "matplotlib", "scipy", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
import flax.linen as nn
layer, key, x = jaxinit.with_init(nn.Dense, "Xavier")(2), jax.random.key(0), jax.numpy.ones(3)
jaxinit.diagnose(layer, x, variables=jaxinit.init(layer, key, x, scheme="pytorch"))
assert "flax.nnx" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_factory_that_reads_new_data_gives_new_weights():
    stored = []

    @jaxinit.register("latest")
    def latest():
        value = stored[-1]
        return lambda key, shape, dtype=jnp.float16: jnp.full(shape, value, dtype)

    for value in (1, 2):
        stored.append(value)
        np.testing.assert_array_equal(latest()(KEY, (1,)), np.float16([value]), strict=True)


def test_a_config_past_a_limit_is_refused():
    deep = wide = {"name": "ones"}
    for _ in range(10_000):
        deep = {"name": "scaled", "init": deep, "factor": 1}
    for _ in range(40):
        wide = {"name": "blocks", "inits": [wide, wide]}
    with pytest.raises(ValueError, match="nested 100 deep"):
        jaxinit.get(deep)
    with pytest.raises(ValueError, match="aliases may repeat 100,000"):
        jaxinit.get(wide)
    large = jaxinit.constant(np.arange(200_000.0))
    assert jaxinit.get(large.to_config()) == large
