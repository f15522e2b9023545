"""Settings for the tests and the doctests."""

import gc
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
os.environ.setdefault("KERAS_BACKEND", "numpy")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

# The tests keep much alive, and the collector would search it again and again.
gc.set_threshold(100_000, 20, 100)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=8)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxinit=jaxinit)


# These test what a kernel computes, so they compile as a user's program does. The others test what
# is read, chosen and judged, and their models compile in half the time unoptimized.
_ABOUT_KERNELS = {"initializers", "sampling", "test_accelerator.py", "test_golden.py"}
_FLAG = "jax_disable_most_optimizations"


@pytest.fixture(autouse=True)
def _optimization(request):
    is_plain = _ABOUT_KERNELS.isdisjoint(request.path.parts[-2:])
    if jax.config.values[_FLAG] and not is_plain:
        jax.clear_caches()
    jax.config.update(_FLAG, is_plain)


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
