"""The same names, arguments and weights as jax.nn.initializers."""

import dataclasses
import inspect

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from scipy import stats

import jaxinit
from tests.helpers import EXPLICIT, KEY, f64, lenient, mesh_of, reference

JAX = jax.nn.initializers
NAMES = [name for name in dir(JAX) if not name.startswith("_")]
PRESETS = [n for n in NAMES if n.split("_")[0] in ("glorot", "xavier", "he", "kaiming", "lecun")]
# Orthogonal matrices have JAX's distribution, not its values: see test_structured.py.
COMPARED = sorted(set(NAMES) - {"Initializer", "orthogonal", "delta_orthogonal"})


@pytest.mark.parametrize("name", NAMES)
def test_every_name_has_jaxs_arguments(name):
    ours, theirs = getattr(jaxinit, name), getattr(JAX, name)
    if name == "Initializer":
        ours, theirs = ours.__call__, theirs.__call__
    ours, theirs = (inspect.signature(f).parameters.values() for f in (ours, theirs))
    positional = [p for p in ours if p.kind != p.KEYWORD_ONLY]
    assert [p.name for p in positional] == [p.name for p in theirs]
    for mine, other in zip(positional, theirs, strict=True):
        assert other.default is other.empty or mine.default == other.default


@st.composite
def cases(draw, name):
    shape = tuple(draw(st.lists(st.integers(2, 9), min_size=2, max_size=4)))
    scale = draw(st.floats(0.01, 10))
    order = draw(st.permutations(range(-len(shape), 0)))
    axes = draw(
        st.sampled_from([(order[0], order[1], order[2:3]), (order[2:] + order[:1], [order[1]]), ()])
    )
    if name in PRESETS:
        return shape, axes
    mode = draw(st.sampled_from(["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]))
    law = draw(st.sampled_from(["truncated_normal", "normal", "uniform"]))
    bounds = draw(st.floats(-2.5, -0.5)), draw(st.floats(0.5, 2.5))
    return shape, {
        "variance_scaling": (scale, mode, law, *axes),
        "truncated_normal": (scale, None, *bounds),
        "constant": (np.arange(shape[-1], dtype="f4") * scale,),
    }.get(name, (scale,))


@pytest.mark.parametrize("name", COMPARED)
@settings(max_examples=4)
@given(data=st.data(), seed=st.integers(0, 2**31 - 1))
def test_same_key_same_weights(name, data, seed):
    shape, arguments = data.draw(cases(name))
    ours, theirs = getattr(jaxinit, name), getattr(JAX, name)
    if name not in ("zeros", "ones"):
        ours, theirs = ours(*arguments), theirs(*arguments)
    key = jax.random.key(seed)
    expected = f64(reference(theirs, static_argnums=1)(key, shape))
    np.testing.assert_allclose(ours(key, shape), expected, rtol=0, atol=1e-5 * expected.std())


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(
    ("law", "error"), [("normal", 5e-5), ("truncated_normal", 1e-5), ("uniform", 1e-5)]
)
def test_large_draws_in_every_wide_dtype(law, error, dtype):
    with jax.enable_x64(dtype in ("float64", "complex128")):
        ours = jaxinit.variance_scaling(512, "fan_in", law)(KEY, (512, 512), dtype)
        with lenient():
            theirs = JAX.variance_scaling(512, "fan_in", law)(KEY, (512, 512), dtype)
    assert ours.dtype == dtype
    assert f64(ours).std() == pytest.approx(1, rel=5e-3)
    if law == "truncated_normal" and "complex" in dtype:
        # JAX divides by the wrong constant, and its std comes out 0.93% high.
        assert f64(theirs).std() == pytest.approx(1.0093, rel=3e-3)
        theirs = f64(theirs) * 0.9531116438049121 / stats.truncexpon(4).mean() ** 0.5
    # JAX's own complex radius cancels near 0, where it takes log(1 - t).
    right = abs(f64(theirs)) > 0.02 if "complex" in dtype else slice(None)
    assert abs(f64(ours) - f64(theirs))[right].max() < error


@pytest.mark.parametrize("dtype", [np.int32, bool, np.complex64, float, int])
def test_constants_take_any_dtype_and_no_key(dtype):
    for name in ("zeros", "ones"):
        ours, theirs = (getattr(m, name)(None, (2, 3), dtype) for m in (jaxinit, JAX))
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_calls_dtype_wins():
    init = jaxinit.normal(1.0, "bfloat16")
    assert (init(KEY, (2,)).dtype, init(KEY, (2,), "float16").dtype) == ("bfloat16", "float16")
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        assert init(KEY, (2,), np.float64).dtype == np.float32


def test_a_users_subclass_and_config_work_as_with_jax():
    @dataclasses.dataclass
    class Fill(jaxinit.Initializer):
        value: object

        def __call__(self, key, shape, dtype=None, out_sharding=None):
            return jax.numpy.full(shape, self.value, dtype)

    assert [jaxinit.scaled(Fill(v), 2)(KEY, ()) for v in (1, 2)] == [2, 4]
    assert isinstance(jaxinit.zeros, jaxinit.Initializer)
    assert dataclasses.asdict(Fill(jaxinit.he_normal())) == {"value": jaxinit.he_normal()}


@pytest.mark.parametrize("init", [jaxinit.ones, jaxinit.normal(), jaxinit.trunc_normal(a=-1)])
def test_symbolic_shapes(init):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), "float32")
    exported = jax.export.export(jax.jit(lambda key, x: init(key, x.shape)))(KEY, x)
    np.testing.assert_allclose(
        exported.call(KEY, np.ones((3, 4), "f4")), init(KEY, (3, 4)), atol=1e-6
    )


@pytest.mark.parametrize("name", ["normal", "uniform", "truncated_normal"])
def test_the_gradient_at_a_scale_of_0(name):
    ours, theirs = (
        jax.jacobian(lambda s, m=m: getattr(m, name)(s)(KEY, (5,)))(0.0) for m in (jaxinit, JAX)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_gradient_at_a_gain_of_0():
    slope = jax.jacobian(lambda gain: jaxinit.he_normal(gain=gain)(KEY, (4, 2)))(0.0)
    np.testing.assert_allclose(slope, JAX.lecun_normal()(KEY, (4, 2)), atol=1e-5)


def test_zeros_of_keys_and_float0():
    for dtype in (KEY.dtype, jax.dtypes.float0):
        ours, theirs = (m.zeros(KEY, (2,), dtype) for m in (jaxinit, JAX))
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)


def test_a_call_with_no_key_shows_the_wrapper():
    for call in (lambda f: f((3, 4), "float32"), lambda f: f([3, 4], dtype="float32")):
        with pytest.raises(TypeError, match="Wrap it: lambda shape"):
            call(jaxinit.he_normal())


SHARDED_CALLS = {
    "a short spec": lambda m, key, x: m.normal()(key, (4, 4), None, P("x")),
    "an array's type": lambda m, key, x: m.normal()(key, (4, 4), None, jax.typeof(x).sharding),
    "vmap": lambda m, key, x: jax.vmap(lambda k: m.normal()(k, (4,), None, P("y")))(
        jax.device_put(jax.random.split(key), P("x"))
    ),
    "reduced": lambda m, key, x: m.ones(key, (4, 4), None, P("x", reduced={"y"})),
    "unreduced": lambda m, key, x: m.zeros(key, (4, 4), None, P("x", unreduced={"y"})),
    "a sharded constant": lambda m, key, x: m.constant(x)(key, (4, 4)),
}


@pytest.mark.parametrize("call", SHARDED_CALLS.values(), ids=SHARDED_CALLS)
def test_out_sharding_on_an_explicit_mesh(call):
    with jax.set_mesh(mesh_of(EXPLICIT)), lenient():
        x = jax.device_put(np.ones((4, 4), "f4"), P("x", None))
        ours, theirs = (call(m, jax.random.key(0), x) for m in (jaxinit, JAX))
        assert ours.sharding == theirs.sharding
        np.testing.assert_allclose(*(jax.reshard(w, P()) for w in (ours, theirs)), atol=1e-6)
