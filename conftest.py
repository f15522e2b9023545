"""Settings for the tests and the doctests."""

import os
import sys

import jax
import jax.numpy as jnp
import pytest
from hypothesis import settings

import jaxinit

# nnx does not import on every JAX, and the script is only for type checkers.
collect_ignore = [
    "jaxinit/_frameworks/nnx.py",
    "jaxinit/_frameworks/bridge.py",
    "tests/users_script.py",
]

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=8)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxinit=jaxinit)


@pytest.fixture
def standard_promotion():
    """JAX's default promotion, for tests that run other libraries' layers."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
