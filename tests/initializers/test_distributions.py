import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxinit
from tests.helpers import KEY, assert_fits, cut, f64, symmetric

CUT = cut(1).std()
CONV = (3, 3, 40, 160)  # fans 360 and 1440


@pytest.mark.parametrize(
    ("init", "law"),
    [
        (jaxinit.normal(0.3, mean=-2), stats.norm(-2, 0.3)),
        (jaxinit.uniform(3), stats.uniform(0, 3)),
        (jaxinit.uniform(minval=-1, maxval=4), stats.uniform(-1, 5)),
        (jaxinit.get("Default"), symmetric(360**-0.5)),
        (jaxinit.get("Xavier"), symmetric((6 / 1800) ** 0.5)),
        (jaxinit.xavier_normal(gain=3), cut(3 / 30 / CUT)),
        (jaxinit.he_normal(mode="fan_out", distribution="normal"), stats.norm(0, 720**-0.5)),
        (jaxinit.lecun_normal(gain="relu"), cut(180**-0.5 / CUT)),
        (jaxinit.xavier_uniform(fan_in=60), symmetric((6 / 1500) ** 0.5)),
        (jaxinit.siren(), symmetric((6 / 360) ** 0.5 / 30)),
        (jaxinit.siren(first=True), symmetric(1 / 360)),
        (jaxinit.scaled(jaxinit.uniform(2), -3), stats.uniform(-6, 6)),
        (jaxinit.scaled(jax.nn.initializers.normal(2), 3), stats.norm(0, 6)),
    ],
)
def test_fits(init, law):
    assert_fits(init(KEY, CONV), law)


def test_a_given_fan_makes_a_bias_work():
    assert_fits(jaxinit.fan_in_uniform(fan_in=25)(KEY, (50_000,)), symmetric(0.2))


@pytest.mark.parametrize("name", ["normal", "lecun_normal", "truncated_normal", "xavier_uniform"])
def test_bfloat16_has_many_values_and_no_bias(name):
    w = f64(jaxinit.get(name)(KEY, (2048, 2048), jnp.bfloat16))
    assert len(np.unique(w)) > 2000
    assert abs(w.mean()) < 3 * w.std() / 2048


def test_float8_is_finite_with_the_right_std():
    w = f64(jaxinit.lecun_normal()(KEY, (1024, 1024), jnp.float8_e4m3fn))
    assert w.std() == pytest.approx(1 / 32, rel=5e-3)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
def test_bounds_hold_after_rounding(dtype, traced):
    def draw(std, top):
        clamped = jaxinit.trunc_normal(std=std, method="clamp")(KEY, (2**21,), dtype)
        return clamped, jaxinit.uniform(minval=top - 4, maxval=top)(KEY, (2**21,), dtype)

    clamped, uniform = map(f64, (jax.jit(draw) if traced else draw)(0.05, 11.0))
    bound = float(np.float32(0.1)) if traced else 0.1
    assert bound * (1 - float(jnp.finfo(dtype).eps)) < abs(clamped).max() <= bound
    assert uniform.min() >= 7 and uniform.max() < 11


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_std_of_zero_asks_for_a_constant(dtype):
    for init in (
        jaxinit.normal(0, mean=0.1),
        jaxinit.trunc_normal(0.1, 0),
        jaxinit.trunc_normal(0.1, 0, -1, 1, units="absolute"),
    ):
        np.testing.assert_array_equal(init(KEY, (9,), dtype), jnp.full(9, 0.1, dtype))
    for init in (jaxinit.uniform(0), jaxinit.he_uniform(gain=0), jaxinit.orthogonal(0)):
        assert not f64(init(KEY, (3, 3), dtype)).any()


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("GELU", 1.5335), ("silu", 1.6765), ("relu", 2**0.5), (jax.nn.relu, 2**0.5), ("selu", 1)],
)
def test_gain(activation, expected):
    assert jaxinit.gain(activation) == pytest.approx(expected, abs=5e-5)


def test_gain_of_any_function_even_inside_jit():
    power = integrate.quad(lambda z: math.tanh(z) ** 2 * stats.norm.pdf(z), -12, 12)[0]
    assert jax.jit(lambda: jaxinit.gain(jnp.tanh))() == pytest.approx(power**-0.5, rel=1e-6)
    leaky = jaxinit.gain(lambda z: jax.nn.leaky_relu(z, 0.2))
    assert jaxinit.gain("leaky-relu", negative_slope=0.2) == pytest.approx(leaky, rel=1e-6)


def test_log_uniform():
    w = jaxinit.log_uniform(1e-3, 0.1)(KEY, (300, 300))
    assert_fits(w, stats.loguniform(1e-3, 0.1))
    narrow = f64(jaxinit.log_uniform(1e-3, 0.1)(KEY, (300, 300), "bfloat16"))
    assert narrow.min() >= 1e-3 and narrow.max() < 0.1
