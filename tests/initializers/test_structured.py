import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinit
from jaxinit._sampling import haar
from tests.helpers import APIS, KEY, assert_fits, f64, lenient, nnx, symmetric


def assert_orthonormal(q, atol=3e-6):
    q = f64(q) if q.shape[0] >= q.shape[1] else f64(q).T
    np.testing.assert_allclose(q.conj().T @ q, np.eye(q.shape[1]), atol=atol)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def run(layer, x):
    return jax.jit(layer.init_with_output)(KEY, x)[0]


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(1, 1), (40, 7), (7, 40), (33, 33)])
def test_orthogonal(shape, dtype):
    assert_orthonormal(jaxinit.orthogonal()(KEY, shape, dtype))


def test_a_large_orthogonal():
    assert_orthonormal(jaxinit.orthogonal()(KEY, (2050, 2001)))


def test_orthogonal_scale_axis_and_float64():
    w = jaxinit.orthogonal(2.0, 1)(KEY, (3, 5, 4))
    assert_orthonormal(np.moveaxis(w, 1, -1).reshape(-1, 5) / 2)
    with jax.enable_x64():
        assert_orthonormal(jaxinit.orthogonal()(KEY, (30, 30)), atol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_blocked_reflectors_equal_lapacks_and_export(dtype, monkeypatch):
    def draw():
        return jax.jit(lambda key: haar.haar(key, (140, 131), np.dtype(dtype)))

    expected = draw()(KEY)
    monkeypatch.setattr(haar, "_FEWEST_BLOCKED_COLUMNS", 1)
    exported = jax.export.export(draw(), platforms=["cpu", "cuda", "tpu"])(KEY)
    assert "dot_general" in exported.mlir_module()
    np.testing.assert_allclose(exported.call(KEY), expected, atol=3e-6)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_orthogonal_is_haar(dtype):
    n, count = 5, 20_000
    keys = jax.random.split(KEY, count)
    q = f64(jax.vmap(lambda key: jaxinit.orthogonal()(key, (n, n), dtype))(keys))
    real, error = dtype == "float32", 4 / count**0.5
    trace = np.trace(q, axis1=1, axis2=2)
    assert abs(np.linalg.det(q).mean()) < error
    assert abs(trace.mean()) < error
    assert np.mean(abs(trace) ** 2) == pytest.approx(1, abs=1.5 * error)
    assert np.mean(abs(trace) ** 4) == pytest.approx(3 if real else 2, abs=10 * error)
    assert abs(q.mean(0)).max() < error / n**0.5
    law = stats.beta(0.5, (n - 1) / 2) if real else stats.beta(1, n - 1)
    for row, column in [(0, 0), (0, 4), (4, 0), (4, 4), (2, 3)]:
        assert_fits(abs(q[:, row, column]) ** 2, law)


def test_an_lstm_in_bfloat16():
    cell = nn.LSTMCell(64, recurrent_kernel_init=jaxinit.orthogonal(), param_dtype=jnp.bfloat16)
    x = jnp.ones((1, 64), jnp.bfloat16)
    kernel = jax.jit(cell.init)(KEY, (x, x), x)["params"]["hf"]["kernel"]
    assert kernel.dtype == jnp.bfloat16
    assert_orthonormal(kernel, atol=2**-8)


@pytest.mark.parametrize("size", [(3,), (4, 2), (3, 3, 3)])
def test_delta_orthogonal_keeps_norms_at_jaxs_tap(size):
    x = noise(2, *[5] * len(size), 6)
    y = run(nn.Conv(8, size, kernel_init=jaxinit.delta_orthogonal()), x)
    np.testing.assert_allclose(np.linalg.norm(y, axis=-1), np.linalg.norm(x, axis=-1), rtol=1e-5)
    theirs = jax.nn.initializers.delta_orthogonal()(KEY, (*size, 6, 8))
    np.testing.assert_array_equal(jaxinit.delta_orthogonal()(KEY, (*size, 6, 8)) != 0, theirs != 0)


@pytest.mark.parametrize(("size", "groups"), [((3,), 1), ((4, 2), 2), ((2, 3, 4), 6)])
def test_dirac_returns_the_input(size, groups):
    x = noise(2, *[5] * len(size), 6)
    layer = nn.Conv(6, size, feature_group_count=groups, kernel_init=jaxinit.dirac(groups))
    np.testing.assert_array_equal(run(layer, x), x)


def test_identity():
    x = noise(2, 3)
    y = run(nn.Dense(5, kernel_init=jaxinit.identity(2)), x)
    np.testing.assert_array_equal(y, np.pad(2 * x, ((0, 0), (0, 2))))


def test_sparse():
    w = f64(jaxinit.sparse(0.31, 0.5)(KEY, (4000, 20)))
    assert ((w == 0).sum(1) == 7).all()
    assert_fits(w[w != 0], stats.norm(0, 0.5))
    together = (w == 0).T.astype(float) @ (w == 0) / 4000
    np.testing.assert_allclose(np.diag(together), 7 / 20, atol=0.03)
    np.testing.assert_allclose(together[~np.eye(20, dtype=bool)], 7 * 6 / 20 / 19, atol=0.025)
    narrow = f64(jaxinit.sparse(0.31)(KEY, (4000, 20), jnp.float8_e4m3fn))
    assert ((narrow == 0).sum(1) == 7).all()


@pytest.mark.parametrize("layout", ["pixel_shuffle", "depth_to_space"])
def test_icnr_before_a_shuffle(layout):
    init = jaxinit.icnr((2, 3), jax.nn.initializers.he_normal(), layout=layout)
    y = run(nn.Conv(4 * 6, (3, 3), kernel_init=init), noise(1, 5, 5, 8))
    blocks = y.reshape(25, 4, 6) if layout == "pixel_shuffle" else y.reshape(25, 6, 4).mT
    assert np.ptp(blocks, axis=-1).max() < 1e-5
    assert np.ptp(blocks, axis=1).min() > 0.01


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(
    ("size", "stride"), [(2, 2), (3, 2), (4, 2), (6, 2), (3, 3), (7, 3), (8, 4)]
)
def test_icnr_in_a_transposed_convolution(size, stride, mirrored):
    init = jaxinit.icnr(
        stride, "lecun_normal", layout="transpose_kernel" if mirrored else "conv_transpose"
    )
    layer = nn.ConvTranspose(32, (size,), (stride,), transpose_kernel=mirrored, kernel_init=init)
    blocks = f64(run(layer, noise(1, 50, 128))).reshape(50, stride, 32)
    assert np.ptp(blocks, axis=1).max() < 1e-5
    assert blocks.std() == pytest.approx(1, rel=0.1)


def test_blocks():
    parts = np.split(jaxinit.blocks(jaxinit.orthogonal(), 4)(KEY, (16, 64)), 4, axis=1)
    for part in parts:
        assert_orthonormal(part)
    assert len({float(part[0, 0]) for part in parts}) == 4
    mixed = jaxinit.blocks([jax.nn.initializers.ones, "Xavier"], axis=0)(KEY, (400, 100))
    assert (mixed[:200] == 1).all()
    assert_fits(mixed[200:], symmetric((6 / 300) ** 0.5))


def test_bilinear_filler_is_bigdls():
    expected = [[0.0625, 0.1875, 0.1875], [0.1875, 0.5625, 0.5625], [0.1875, 0.5625, 0.5625]]
    w = jaxinit.get("BilinearFiller")(KEY, (3, 3, 2, 5))
    np.testing.assert_array_equal(w, np.broadcast_to(np.array(expected)[..., None, None], w.shape))
    assert jaxinit.bilinear_filler()(KEY, (4, 1, 1)).ravel().tolist() == [0.25, 0.75, 0.75, 0.25]


def test_bilinear_is_centred_and_keeps_channels_apart():
    assert jaxinit.bilinear()(KEY, (3, 1, 1)).ravel().tolist() == [0.5, 1, 0.5]
    x = jnp.broadcast_to(jnp.array([1.0, 2, 3]), (1, 4, 4, 3))
    up = {"kernel_size": (4, 4), "strides": 2, "use_bias": False}
    swapped = jaxinit.bilinear(in_axis=-1, out_axis=-2)
    depthwise = {"input_dilation": 2, "padding": 2, "feature_group_count": 3}
    for layer, expected in [
        (nn.ConvTranspose(3, **up, kernel_init=jaxinit.bilinear()), [1, 2, 3]),
        (nn.ConvTranspose(3, **up, kernel_init=jaxinit.bilinear_filler()), [6, 6, 6]),
        (nn.ConvTranspose(5, **up, transpose_kernel=True, kernel_init=swapped), [1, 2, 3, 1, 2]),
        (nn.Conv(6, (4, 4), **depthwise, kernel_init=jaxinit.bilinear()), [1, 1, 2, 2, 3, 3]),
    ]:
        assert run(layer, x)[0, 3, 4].tolist() == expected


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "factors",
    [
        *((f,) for f in range(1, 9)),
        *((f, 9 - f) for f in range(1, 5)),
        (2, 2),
        (3, 3, 3),
        (2, 1, 4),
    ],
    ids=str,
)
def test_bilinear_upsampling_equals_resize(api, factors):
    same = len(set(factors)) == 1
    options = jaxinit.bilinear_upsampling(
        *((factors[0], len(factors)) if same else (list(factors),))
    )
    x = noise(1, *[4] * len(factors), 2)
    if api == "linen":
        y = run(nn.ConvTranspose(2, **options), x)
    else:
        y = nnx.ConvTranspose(2, 2, **options, rngs=nnx.Rngs(0))(x)
    with lenient():
        expected = jax.image.resize(x, (1, *(4 * f for f in factors), 2), "linear")
    inside = (0, *(slice(f // 2, 4 * f - f // 2) for f in factors))
    assert y.shape == expected.shape
    np.testing.assert_allclose(f64(y)[inside], f64(expected)[inside], atol=1e-5)


def test_jaxs_initializers_inside_ours_are_drawn_wide_and_keep_their_dtype():
    w = jaxinit.blocks(jax.nn.initializers.normal(1, jnp.bfloat16), 2)(KEY, (512, 512))
    assert w.dtype == jnp.bfloat16 and len(np.unique(f64(w))) > 2000


def test_an_array_of_factors_over_blocks():
    init, factors = jaxinit.blocks(jaxinit.orthogonal(), 2), np.arange(4.0)
    np.testing.assert_allclose(
        jaxinit.scaled(init, factors)(KEY, (4, 4)), f64(init(KEY, (4, 4))) * factors, atol=1e-6
    )


def test_unequal_blocks():
    for sizes in [(400, 100, 100), (4, 1, 1)]:
        w = jaxinit.blocks(jaxinit.xavier_uniform(), sizes=sizes)(KEY, (200, 600))
        for part, outputs in zip(np.split(w, [400, 500], 1), (400, 100, 100), strict=True):
            assert_fits(part, symmetric((6 / (200 + outputs)) ** 0.5))
    assert jaxinit.blocks("ones", sizes=[3, 3]) == jaxinit.blocks("ones", 2)
    with pytest.raises(ValueError, match="a size that 6 divides"):
        jaxinit.blocks("ones", sizes=(4, 1, 1))(KEY, (8,))


def test_a_batch_of_orthogonal_matrices_with_a_gain():
    q = np.moveaxis(f64(jaxinit.orthogonal(gain="relu", batch_axis=1)(KEY, (5, 3, 4))), 1, 0)
    np.testing.assert_allclose(q.mT @ q, np.broadcast_to(2 * np.eye(4), (3, 4, 4)), atol=1e-5)
    assert not np.allclose(q[0], q[1])
    with pytest.raises(ValueError, match="scale or gain"):
        jaxinit.orthogonal(2, gain=3)
