import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from scipy import stats

KEY = jax.random.key(0)

try:
    from flax import nnx
except ImportError:  # Flax 0.12.12 on JAX 0.12.2
    nnx = None

needs_nnx = pytest.mark.skipif(nnx is None, reason="nnx does not import on this JAX")
APIS = ["linen", pytest.param("nnx", marks=needs_nnx)]
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def reference(function, **options):
    """`jax.jit` for the side that is not under test, which need only compile soon."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0}, **options)


def f64(x):
    return np.asarray(x).astype(complex if x.dtype.kind == "c" else float)


def assert_fits(values, law):
    """A KS test, and the std within four standard errors."""
    values = f64(values).ravel()
    assert stats.kstest(values, law.cdf).pvalue > 1e-4
    error = np.sqrt((law.stats("k") + 2) / (4 * values.size))
    assert values.std() == pytest.approx(law.std(), rel=4 * error + 2 / values.size)


def assert_same_law(a, b, name):
    a, b = (np.random.default_rng(0).permutation(f64(x).ravel())[:50_000] for x in (a, b))
    assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-5, name
    assert a.std() == pytest.approx(b.std(), rel=0.045 if a.size < 20_000 else 0.02), name


def symmetric(limit):
    return stats.uniform(-limit, 2 * limit)


def cut(std):
    return stats.truncnorm(-2, 2, scale=std)


def mesh_of(*axis_types):
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), (axis_types * 2)[:2])


def assert_shard_local(hlo, shape):
    """No collective, and no array of the whole size in any layout."""
    assert not re.search(r"all-gather|all-reduce|all-to-all|collective-permute", hlo)
    sizes = {np.prod([int(n) for n in s.split(",")]) for s in re.findall(r"\w\[([\d,]+)\]", hlo)}
    assert max(sizes) < np.prod(shape)


@contextlib.contextmanager
def compilations():
    """Collect one entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def lenient():
    """JAX's default promotion, for other libraries' code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def params_of(model):
    """A linen or nnx model's parameters by path."""
    if isinstance(model, dict):
        import flax.linen as nn

        pairs = jax.tree.leaves_with_path(nn.unbox(model["params"]))
        return {jax.tree_util.keystr(p, simple=True, separator="/"): v for p, v in pairs}
    state = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {"/".join(map(str, path)): variable.get_value() for path, variable in state}


def assert_same_trees(got, expected, tolerance=2e-6):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        if not hasattr(b, "dtype"):
            assert a == b
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        size = np.abs(f64(b)).max(initial=0) if b.dtype.kind not in "iub" else 0
        np.testing.assert_allclose(f64(a), f64(b), rtol=0, atol=tolerance * size)
