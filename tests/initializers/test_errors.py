"""Bad input is refused early, with the cause and the fix."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinit as ji
from tests.helpers import KEY

NAN = float("nan")
E4M3 = jnp.float8_e4m3fn

IN_THE_FACTORY = [
    (lambda: ji.trunc_normal(std=-1), "std must be 0 or more, got -1"),
    (lambda: ji.normal(NAN), "stddev must be a finite number, got nan"),
    (lambda: ji.normal([1, -1]), "stddev must be 0 or more"),
    (lambda: ji.normal("wide"), "stddev must be a real number, got 'wide'"),
    (lambda: ji.normal(None), "stddev must be a real number"),
    (lambda: ji.trunc_normal(a=2, b=-2), "a must be less than b"),
    (lambda: ji.trunc_normal(a=NAN), "a must be a number"),
    (lambda: ji.truncated_normal(lower=1, upper=1), "lower must be less than upper"),
    (lambda: ji.trunc_normal(0, 0.02, -0.04, 0.04), '-0.04, 0.04, units="absolute")'),
    (lambda: ji.trunc_normal(method="clip"), "Unknown method 'clip'"),
    (lambda: ji.trunc_normal(a=1, b=4, exact_std=True), "a ≤ 0 ≤ b"),
    (lambda: ji.trunc_normal(units="absolute", exact_std=True), 'needs units="std"'),
    (lambda: ji.uniform(-0.1, 0.1), "uniform(minval=-0.1, maxval=0.1)"),
    (lambda: ji.uniform(-0.1), "minval="),
    (lambda: ji.uniform(2, maxval=3), "either scale or a range"),
    (lambda: ji.uniform(minval=1, maxval=1), "minval must be less than maxval"),
    (lambda: ji.normal(0.0, 0.02), "normal(0.02, mean=0.0)"),
    (lambda: ji.variance_scaling(1, "fanin_", "gauss"), "Unknown distribution 'gauss'"),
    (lambda: ji.he_normal(mode="fan_inn"), "Did you mean 'fan_in'?"),
    (lambda: ji.he_normal(fan_in=0), "fan_in must be more than 0"),
    (lambda: ji.xavier_uniform(1.0), "in_axis must be an integer"),
    (lambda: ji.gain(jax.nn.softmax), "must work elementwise"),
    (lambda: ji.normal(dtype=int), "dtype must be floating point"),
    (lambda: ji.get("he_nromal"), "Did you mean 'he_normal'?"),
    (lambda: ji.get("normal", std=1), "It takes stddev, dtype, mean"),
    (lambda: ji.get({"stddev": 1}), "needs a 'name'"),
    (lambda: ji.zeros(), "kernel_init=zeros,"),
    (lambda: ji.sparse(1.5), "from 0 to 1"),
    (lambda: ji.blocks(ji.zeros), "needs a count"),
    (lambda: ji.blocks([ji.zeros], 2), "one initializer for each block"),
    (lambda: ji.scaled(ji.he_normal, 2), "Write he_normal()"),
    (lambda: ji.scaled(jax.nn.initializers.he_normal, 2), "Write he_normal()"),
    (lambda: ji.scaled(3, 2), "use jaxinit.constant"),
    (lambda: ji.gain("gleu"), "Did you mean 'gelu'?"),
    (lambda: ji.gain("gelu", convention="pytorch"), "PyTorch's table"),
    (lambda: ji.bilinear_upsampling(0), "factor must be 1 or more"),
    (lambda: ji.bilinear_upsampling((2, 2), 3), "each of the 3 spatial axes"),
    (lambda: ji.register("He-Normal")(lambda: ji.zeros), "is taken by 'he_normal'"),
    (lambda: ji.scaled(jax.nn.initializers.normal(), 2).to_config(), "cannot write init="),
    (
        lambda: nn.Dense(2, kernel_init=ji.he_normal).init(KEY, np.ones(2)),
        "kernel_init=he_normal()",
    ),
]
IN_THE_CALL = [
    (ji.normal(), KEY, (2,), np.int32, "dtype must be floating point, got int32"),
    (ji.uniform(), KEY, (2,), np.complex64, "needs a real dtype"),
    (ji.he_normal(), KEY, (5,), None, "For a bias, pass fan_in=, or use a scheme"),
    (ji.he_normal(in_axis=3), KEY, (5, 5), None, "in_axis=3 is not an axis"),
    (ji.normal(), jax.random.split(KEY), (2,), None, "a batch of shape (2,). Use jax.vmap"),
    (ji.normal(), jax.random.split(jax.random.PRNGKey(0), 3), (2,), None, "a batch of shape (3,)"),
    (ji.normal(), 0, (2,), None, "Use jax.random.key(seed)"),
    (ji.normal(), KEY, (2.5,), None, "shape must be a tuple of fixed integers"),
    (ji.normal(), KEY, (-1,), None, "negative size"),
    (ji.normal([1, 2]), KEY, (3,), None, "must broadcast to the shape (3,)"),
    (ji.bilinear(2), KEY, (7, 7, 1, 1), None, "a kernel size of 3 or 4 on axis 0, got 7"),
    (ji.bilinear(), KEY, (4, 4), None, "(*taps, inputs, outputs)"),
    (ji.orthogonal(), KEY, (4,), None, "at least 2 axes"),
    (ji.delta_orthogonal(), KEY, (3, 8, 4), None, "more inputs than outputs"),
    (ji.identity(), KEY, (3, 4, 4), None, "use dirac()"),
    (ji.dirac(3), KEY, (3, 4, 4), None, "its groups divide"),
    (ji.icnr(2), KEY, (3, 3, 4, 6), None, "outputs that 4 divides"),
    (ji.blocks(ji.ones, 4), KEY, (6,), None, "a size that 4 divides"),
    (ji.sparse(0.9), KEY, (4, 2), None, "would zero all"),
    (ji.trunc_normal(a=3.001, b=3.002), KEY, (2,), jnp.bfloat16, "too fine for bfloat16"),
    (ji.trunc_normal(a=6, b=8, method="clamp"), KEY, (2,), None, "would be constant"),
    (ji.normal(1e-3, mean=1), KEY, (2,), jnp.bfloat16, "too fine for bfloat16"),
    (ji.normal(1e-3, mean=100), KEY, (2,), jnp.float16, "too fine for float16"),
    (ji.normal(5e-4), KEY, (2,), E4M3, "too fine for float8_e4m3fn"),
    (ji.normal(1e-40), KEY, (2,), None, "too fine for float32"),
    (ji.scaled(ji.normal(1), 5e-4), KEY, (2,), E4M3, "too fine for float8_e4m3fn"),
    (ji.normal(200), KEY, (2,), E4M3, "overflows float8_e4m3fn"),
    (ji.normal(2e4), KEY, (2,), np.float16, "overflows float16"),
    (ji.constant(1e5), KEY, (2,), np.float16, "float16 cannot hold"),
    (ji.constant(1e-9), KEY, (2,), np.float16, "float16 cannot hold"),
    (ji.constant(1e6), KEY, (2,), jnp.float4_e2m1fn, "float4_e2m1fn cannot hold"),
    (ji.constant(0.5), KEY, (2,), np.int32, "int32 cannot hold"),
]


@pytest.mark.parametrize(("make", "message"), IN_THE_FACTORY, ids=[m for _, m in IN_THE_FACTORY])
def test_in_the_factory(make, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        make()


@pytest.mark.parametrize(("init", "key", "shape", "dtype", "message"), IN_THE_CALL)
def test_in_the_call(init, key, shape, dtype, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        init(key, shape, dtype)


def test_a_spec_needs_a_mesh():
    with pytest.raises(ValueError, match="needs a mesh"):
        ji.normal()(KEY, (4,), out_sharding=jax.P("x"))
