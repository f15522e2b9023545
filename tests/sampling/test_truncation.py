import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxinit
from jaxinit._sampling import quantiles, tails
from tests.helpers import KEY, assert_fits, compilations, f64

INF = math.inf
SHAPE = (512, 512)


def window(a, b, **options):
    return jaxinit.trunc_normal(a=a, b=b, **options)


def exact_quantile(a, b, u):
    with mpmath.workdps(40):
        if b <= 0:
            return -exact_quantile(-b, -a, 1 - mpmath.mpf(u))
        near, far = mpmath.ncdf(-a), mpmath.ncdf(-b)
        target = mpmath.log(near - mpmath.mpf(u) * (near - far))
        start = -special.ndtri_exp(float(target))
        return float(mpmath.findroot(lambda x: mpmath.log(mpmath.ncdf(-x)) - target, start))


@pytest.mark.parametrize(
    ("mean", "std", "a", "b", "low", "high"),
    [(0, 0.02, -2, 2, -0.04, 0.04), (0, 0.01, -1, 1, -0.01, 0.01), (0.5, 0.1, -1, 2, 0.4, 0.7)],
)
def test_lies_in_its_bounds_and_fits_scipy(mean, std, a, b, low, high):
    w = f64(jaxinit.trunc_normal(mean, std, a, b)(KEY, SHAPE))
    assert low <= w.min() < low + std / 500
    assert high - std / 500 < w.max() <= high
    assert_fits(w, stats.truncnorm(a, b, mean, std))


def test_clamping_piles_the_outside_mass_on_the_bounds():
    w = f64(jaxinit.trunc_normal(std=0.02, method="clamp")(KEY, (2048, 1024)))
    assert w.max() == -w.min() == np.float32(0.04)
    assert np.mean(abs(w) == w.max()) == pytest.approx(0.0455, abs=5e-4)
    assert w.std() == pytest.approx(0.02 * 0.9594, rel=2e-3)


def test_tuned_quantiles_on_every_draw():
    draws = jnp.arange(2**23, dtype=np.uint32)
    u = np.arange(2**23) / 2**23
    mass = special.erf(2**0.5)
    exact = 2**0.5 * special.erfinv((2 * u - 1) * mass)
    assert abs(f64(jax.jit(quantiles.two_sigma_quantile)(draws)) - exact).max() < 1e-6
    exact = special.ndtri(u + 2**-25)
    assert abs(f64(jax.jit(quantiles.normal_quantile)(draws)) - exact).max() < 4e-6


@pytest.mark.parametrize(
    ("a", "b"), [(-2, 2), (-1, 1), (-2.5, 0.3), (0, 2), (1, 2), (-2.5, -2), (0.1, 0.2)]
)
def test_same_key_as_jax_random_truncated_normal(a, b):
    expected = jax.random.truncated_normal(KEY, float(a), float(b), SHAPE)
    np.testing.assert_allclose(window(a, b)(KEY, SHAPE), expected, rtol=0, atol=1e-5)


def assert_matches_mpmath(a, b):
    u = f64(jax.random.uniform(KEY, SHAPE)).ravel()
    w = f64(window(a, b)(KEY, SHAPE)).ravel()
    assert a <= w.min() and w.max() <= b
    # The general path rounds its uniform, as JAX does, which moves a draw by up to two steps.
    slack = 2 * 2.0**-23 if a <= 0 <= b else 0
    for i in np.argsort(u)[[3, 30, 3000, 50_000, 131_000, 210_000, -3000, -30, -3]]:
        low, high = exact_quantile(a, b, u[i] - slack), exact_quantile(a, b, u[i] + slack)
        error = 4 * np.spacing(np.float32(abs(high)))
        assert low - error <= w[i] <= high + error


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (3, 5), (4, 6), (6, 8), (-30, -29), (30, INF), (-INF, -12), (0.01, INF), (-INF, 0),
        (-INF, INF), (-1, INF), (-30, 30), (3, 3.001), (29.999, 30), (-30, -29.999),
        (-0.0005, 0.0005), (0.001, 0.002), (100, 101),
    ],
)  # fmt: skip
def test_windows_match_mpmath(a, b):
    assert_matches_mpmath(a, b)


@settings(max_examples=25)
@given(st.floats(-30, 29), st.floats(-3, 1.5))
def test_random_windows_match_mpmath(a, log_width):
    assert_matches_mpmath(a, a + 10**log_width)


@pytest.mark.parametrize("edge", [1e-3, 0.5, 3.0, 30.0])
def test_tail_offsets_are_precise_out_to_the_last_draw(edge):
    u = np.array([2**-23, 1e-3, 0.3, 0.5, 0.9, 1 - 2**-10, 1 - 2**-23], np.float32)
    fit = tails.fit_tail(np.float64(edge), np.float64(1e15), u.dtype)
    offsets = jax.jit(tails.tail_offset)(u, 1 - u, *map(np.float32, fit))
    exact = [exact_quantile(edge, INF, float(p)) - edge for p in u]
    np.testing.assert_allclose(offsets, exact, rtol=2e-6)


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (0.2, INF), (-30, -29.999)])
def test_float64_windows(a, b):
    with jax.enable_x64():
        u, w = jax.random.uniform(KEY, (12,)), window(a, b)(KEY, (12,))
    np.testing.assert_allclose(w, [exact_quantile(a, b, p) for p in u.tolist()], rtol=1e-13)


@pytest.mark.parametrize(("a", "b", "mean"), [(6, 8, 6.1585), (5, 7, 5.1865)])
def test_tail_windows_are_smooth(a, b, mean):
    w = f64(window(a, b)(KEY, SHAPE))
    assert w.mean() == pytest.approx(mean, abs=1.5e-3)
    assert len(np.unique(w)) > 150_000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorchs_default_bounds_leave_no_outlier(dtype):
    init = jaxinit.trunc_normal(0, 0.02, -2, 2, units="absolute")
    keys = [jax.random.key(seed) for seed in range(40)]
    assert any(jax.random.uniform(key, (1024, 1024)).min() == 0 for key in keys)
    assert max(float(abs(init(key, (1024, 1024), dtype)).max()) for key in keys) < 6 * 0.02
    assert f64(init(KEY, (1024, 1024), dtype)).std() == pytest.approx(0.02, rel=3e-3)


def test_absolute_units():
    init = jaxinit.trunc_normal(0.3, 0.1, 0, 0.35, units="Absolute")
    assert_fits(init(KEY, SHAPE), stats.truncnorm(-3, 0.5, 0.3, 0.1))
    tail = jaxinit.trunc_normal(-1, 0.1, 0, INF, units="absolute")(KEY, SHAPE)
    assert_fits(tail, stats.truncnorm(10, INF, -1, 0.1))
    assert tail.min() >= 0


@pytest.mark.parametrize("method", ["exact", "clamp"])
@pytest.mark.parametrize(("a", "b"), [(-2, 2), (0, INF), (-0.0004, 0.0006)])
def test_exact_std(a, b, method):
    init = window(a, b, std=0.02, units="std", method=method, exact_std=True)
    assert f64(init(KEY, (1024, 1024))).std() == pytest.approx(0.02, rel=4e-3)


@pytest.mark.parametrize("options", [{}, {"method": "clamp"}])
def test_a_sweep_under_vmap_equals_a_loop(options):
    table = [(0, 1, -2, 2), (1, 0.1, -1, INF), (0, 2, -INF, -1.5), (-1, 0.5, 1, 1.5)]

    def draw(mean, std, a, b):
        return jaxinit.trunc_normal(mean, std, a, b, units="std", **options)(KEY, (40, 5))

    swept = jax.vmap(draw)(*np.array(table, np.float32).T)
    np.testing.assert_allclose(swept, [draw(*row) for row in table], atol=1e-5)


def test_traced_exact_std_and_absolute_bounds():
    def draw(std, bound):
        exact = jaxinit.trunc_normal(0, std, -bound, 1, units="std", exact_std=True)
        absolute = jaxinit.trunc_normal(1, std, -bound, 1.2, units="absolute")
        return exact(KEY, (99,)), absolute(KEY, (99,))

    np.testing.assert_allclose(jax.jit(draw)(0.5, 3.0), draw(0.5, 3.0), atol=1e-5)


def test_array_arguments_broadcast():
    std, a, b = np.array([[0.1], [3]]), np.array([-1, 4, -9]), np.array([1, 5, -8])
    w = jaxinit.trunc_normal(0, std, a, b, units="std")(KEY, (20_000, 2, 3))
    for i, j in np.ndindex(2, 3):
        assert_fits(w[:, i, j], stats.truncnorm(a[j], b[j], scale=std[i, 0]))


@pytest.mark.parametrize("method", ["exact", "clamp"])
@pytest.mark.parametrize(("a", "b"), [(-2, 2), (-INF, 1), (1, INF)])
def test_gradients_of_mean_and_std(a, b, method):
    def total(mean, std):
        return jaxinit.trunc_normal(mean, std, a, b, method=method)(KEY, (300,)).sum()

    gradients = jax.jit(jax.grad(total, (0, 1)))(0.5, 2.0)
    np.testing.assert_allclose(gradients, [300, total(0, 1)], rtol=1e-4)


def test_a_new_mean_scale_or_window_compiles_nothing():
    for a, b in [(-2, 2), (-1, 3), (4, 5)]:
        window(a, b)(KEY, (3, 11))
    with compilations() as seen:
        for a, b in [(-2, 2), (-3, 1), (-9, -7)]:
            window(a, b, mean=3, std=0.37)(KEY, (3, 11))
    assert not seen


def test_the_gradient_of_a_bound_on_the_mean():
    ours = jax.grad(lambda a: window(a, 3.0)(KEY, (50,)).sum())(0.0)
    theirs = jax.grad(lambda a: jax.random.truncated_normal(KEY, a, 3.0, (50,)).sum())(0.0)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
