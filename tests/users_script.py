"""A user's script, for mypy and pyright. Each line marked as ignored must be an error."""

from typing import assert_type

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxinit
from jaxinit import schemes

key, x = jax.random.key(0), jnp.ones(3)
init = jaxinit.he_normal(mode="fan_out", gain="gelu", dtype=jnp.bfloat16)
assert_type(init, jaxinit.NamedInitializer)
assert_type(init(key, (3, 4), "float32"), jax.Array)
assert_type(jaxinit.kaiming_normal(fan_in=np.float32(3)), jaxinit.NamedInitializer)
as_jaxs: jaxinit.Initializer = init
name: str = init.to_config()["name"]
version: str = jaxinit.__version__

layer = nn.Dense(4, kernel_init=init)
scheme: jaxinit.Scheme = [
    jaxinit.Rule(jaxinit.zeros, role=["bias"]),
    schemes.vit(std=0.01),
    "keras",
]
assert_type(jaxinit.describe(layer, x, scheme=scheme)["kernel"], jaxinit.Parameter)
assert_type(jaxinit.reinit(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), key, scheme=scheme), nnx.Linear)
variables: dict[str, dict[str, jax.Array]] = jaxinit.init(layer, key, x)
assert_type(
    jaxinit.reinit(layer, key, x, variables=variables, scheme="vit"),
    dict[str, dict[str, jax.Array]],
)
assert_type(jaxinit.diagnose(layer, x, variables=variables).rows[0], jaxinit.LayerStats)

jaxinit.he_normal(mode="fan_inn")  # type: ignore[arg-type]
jaxinit.glorot_normal(distribution="gauss")  # type: ignore[arg-type]
jaxinit.Rule(init, role="kernal")  # type: ignore[arg-type]
jaxinit.Layout("kernal")  # type: ignore[arg-type]
jaxinit.normal("wide")  # type: ignore[arg-type]
schemes.vit(units="sigma")  # type: ignore[arg-type]
jaxinit.he_nromal()  # type: ignore[attr-defined]
