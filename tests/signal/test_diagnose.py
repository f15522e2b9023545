import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinit
from tests import zoo
from tests.helpers import APIS, KEY, assert_same_trees, needs_nnx, nnx
from tests.zoo import Module, scanned

pytestmark = pytest.mark.usefixtures("standard_promotion")
WIDTH, DEPTH = 2048, 6
X = zoo.noise(128, WIDTH)
SMALL = zoo.noise(8, 16)


def linen_report(module, x, **options):
    return jaxinit.diagnose(module, x, variables=jaxinit.init(module, KEY, x), **options)


def chain(api, inits, activation, x):
    width = x.shape[-1]
    if api == "linen":
        layers = [nn.Dense(width, kernel_init=init) for init in inits]
        return linen_report(nn.Sequential([f for d in layers for f in (d, activation)][:-1]), x)
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(width, width, kernel_init=init, rngs=rngs) for init in inits]
    return jaxinit.diagnose(nnx.Sequential(*[f for d in layers for f in (d, activation)][:-1]), x)


def column(report, name):
    return np.array([getattr(row, name) for row in report.rows])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("activation", "kept"), [(lambda x: x, 1), (nn.relu, 0.5)])
def test_variances_follow_the_theory(api, activation, kept):
    report = chain(api, [jaxinit.lecun_normal(gain=1.2)] * DEPTH, activation, X)
    growth = (1.2**2 * kept) ** np.arange(DEPTH)
    np.testing.assert_allclose(column(report, "weight_std"), 1.2 / WIDTH**0.5, rtol=0.01)
    rtol = 0.015 if kept == 1 else 0.08  # under ReLU the inputs become correlated
    size = np.hypot(column(report, "mean"), column(report, "std"))
    np.testing.assert_allclose(size, 1.2 * growth**0.5, rtol=rtol)
    np.testing.assert_allclose(column(report, "grad_std"), growth[::-1] ** 0.5, rtol=rtol)
    assert report.problem is None and not report.unobserved


def test_a_users_loss_gives_exact_statistics():
    layer = nn.Dense(4, bias_init=jaxinit.ones)
    y, variables = layer.init_with_output(KEY, SMALL)
    (row,) = jaxinit.diagnose(layer, SMALL, variables=variables, loss=lambda y: (y**3).sum()).rows
    expected = y.mean(), y.std(), (3 * y**2).mean(), (3 * y**2).std()
    np.testing.assert_allclose(
        (row.mean, row.std, row.grad_mean, row.grad_std), expected, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([1, 0.1, 0.1, 0.01, 1], ("layers_6", "activations", "vanishes")),
        ([1, 1e4, 1], ("layers_2", "activations", "explodes")),
        ([1, 0, 0], ("layers_2", "activations", "dies")),
        ([100, 1e37, 1], ("layers_2", "activations", "not finite")),
        ([500, 1e-4, 1], ("layers_0", "gradients", "vanishes")),
    ],
)
def test_names_the_first_failure(gains, expected):
    inits = [jaxinit.orthogonal(gain) for gain in gains]
    problem = chain("linen", inits, lambda x: x, SMALL).problem
    assert (problem.layer, problem.signal, problem.kind) == expected


def test_dead_relus_are_a_death_but_a_zero_branch_is_not():
    def dead(m, x):
        x = nn.relu(nn.Dense(16, bias_init=jaxinit.constant(-50))(x))
        return nn.Dense(16, bias_init=jaxinit.normal(1))(x)

    def residual(m, x):
        x = nn.Dense(16)(x)
        return nn.Dense(16)(x + nn.Dense(16, kernel_init=jaxinit.zeros)(nn.Dense(16)(x)))

    assert "(gradients) dies at Dense_0" in repr(linen_report(Module(dead), SMALL))
    assert linen_report(Module(residual), SMALL).problem is None


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(16, name="b")(nn.Dense(8, name="a")(x))), None


def assert_same_statistics(report, twin):
    for name in ("weight_std", "mean", "std", "grad_mean", "grad_std"):
        np.testing.assert_allclose(column(report, name), column(twin, name), atol=1e-5)


@pytest.mark.parametrize("wrap", [nn.remat, nn.jit])
def test_a_scanned_model_equals_its_unrolled_twin(wrap):
    stack = scanned(wrap(Layer), length=3)()
    variables = jaxinit.init(stack, KEY, SMALL, None)
    report = jaxinit.diagnose(stack, SMALL, None, variables=variables)
    assert [row.layer for row in report.rows] == [f"{n}[{i}]" for i in range(3) for n in "ab"]
    wrapped = wrap(Layer)

    def unrolled(m, x):
        for i in range(3):
            x, _ = wrapped(name=str(i))(x)
        return x

    params = {str(i): jax.tree.map(lambda w, i=i: w[i], variables["params"]) for i in range(3)}
    twin = jaxinit.diagnose(Module(unrolled), SMALL, variables={"params": params})
    assert [row.layer for row in twin.rows] == [f"{i}/{n}" for i in range(3) for n in "ab"]
    assert_same_statistics(report, twin)


@needs_nnx
def test_nnx_scan_equals_its_unrolled_twin_and_changes_nothing():
    def block(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs))

    class Scanned(nnx.Module):
        def __init__(self, keys):
            self.blocks = nnx.vmap(block)(keys)

        def __call__(self, x):
            step = nnx.remat(lambda layer, x: layer(x))
            return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.blocks, x)

    keys = jax.random.split(KEY, 3)
    model = Scanned(keys)
    before = nnx.state(nnx.clone(model))
    twin = jaxinit.diagnose(nnx.Sequential(*map(block, keys)), SMALL)
    assert_same_statistics(jaxinit.diagnose(model, SMALL), twin)
    assert len(twin.rows) == 6 and type(model.blocks.layers[0]) is nnx.Linear
    assert_same_trees(nnx.state(model), before, tolerance=0)


def test_cells_attention_repeats_and_what_cannot_be_seen():
    def body(m, x):
        twice, hidden = nn.Dense(16, name="twice"), nn.Dense(16, name="<in cond>")
        x = nn.Dropout(0.1, deterministic=False)(nn.BatchNorm(False, name="bn")(twice(twice(x))))
        x = nn.cond(x.sum() > 0, lambda d, x: d(x), lambda d, x: -d(x), hidden, x)
        x = nn.MultiHeadAttention(2, name="attn")(x[None, :2])
        return nn.RNN(nn.OptimizedLSTMCell(4, name="cell"))(x)

    report = linen_report(Module(body), SMALL)
    assert [row.layer for row in report.rows] == [
        "twice",
        "twice",
        "bn",
        "attn",
        "cell[0]",
        "cell[1]",
    ]
    assert report.unobserved == ("<in cond>",)
    assert all(row.grad_std > 0 for row in report.rows)
    assert "&lt;in cond&gt;" in report._repr_html_() and "<in" not in report._repr_html_()


def test_a_model_with_no_reverse_mode_still_shows_activations():
    def body(m, x):
        return jax.lax.while_loop(lambda y: y.std() < 9, lambda y: 2 * y, nn.Dense(4)(x))

    report = linen_report(Module(body), SMALL)
    assert report.rows[0].std > 0 and report.rows[0].grad_std is None
    assert "No gradients" in repr(report)


def test_reports_plot_together():
    reports = {
        f"${g}": chain("linen", [jaxinit.orthogonal(g)] * 3, lambda x: x, SMALL) for g in (1, 2)
    }
    forward, backward = jaxinit.plot(reports).axes
    np.testing.assert_allclose(
        forward.lines[1].get_ydata(), np.array([2, 4, 8]) * SMALL.std(), rtol=0.02
    )
    np.testing.assert_array_equal(backward.lines[0].get_ydata(), column(reports["$1"], "grad_std"))
    assert [text.get_text() for text in forward.get_legend().get_texts()] == ["$1", "$2"]


def test_layer_scale_drop_path_rates_and_an_auxiliary_loss_raise_no_alarm():
    def scale(m, x):
        return x * m.param("gamma", jaxinit.constant(1e-6), (16,)), jnp.zeros(())

    def body(m, x):
        x = nn.Dense(16)(x)
        for rate in jnp.linspace(0, 0.1, 2):
            x = x + (1 - float(rate)) * Module(scale)(nn.Dense(16)(x))[0]
        return nn.Dense(4)(x)

    report = linen_report(Module(body), SMALL)
    assert report.problem is None
    assert report.rows[2].std == pytest.approx(1e-6 * report.rows[1].std, rel=1e-4)


@needs_nnx
def test_rngs_for_the_call_are_not_advanced():
    model, rngs = (
        nnx.Sequential(nnx.Linear(16, 999, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)),
        nnx.Rngs(1),
    )
    assert jaxinit.diagnose(model, SMALL, rngs=rngs).rows[0].grad_std == pytest.approx(
        2**0.5, rel=0.04
    )
    assert rngs.default.count[...] == 0


def test_a_reversed_scan_lists_its_steps_as_they_run():
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    stack = nn.scan(Layer, **axes, length=2, reverse=True)()
    variables = jaxinit.init(stack, KEY, SMALL, None)
    report = jaxinit.diagnose(stack, SMALL, None, variables=variables)
    assert [row.layer for row in report.rows] == ["a[1]", "b[1]", "a[0]", "b[0]"]
    first = SMALL @ variables["params"]["a"]["kernel"][1]
    assert report.rows[0].std == pytest.approx(float(first.std()), rel=1e-4)


def test_pooling_spreads_a_gradient_but_does_not_make_it_vanish():
    def body(m, x):
        return nn.Dense(4)(nn.Dense(4)(nn.Dense(4)(x).mean(0)))

    assert linen_report(Module(body), zoo.noise(10_000, 4) + 1).problem is None


def test_a_problems_text_stays_text():
    model = Module(lambda m, x: nn.Dense(4, kernel_init=jaxinit.normal(1e6), name="\x1b[2J")(x))
    assert "\\x1b[2J" in str(linen_report(model, SMALL).problem)
