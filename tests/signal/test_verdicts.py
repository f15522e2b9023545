"""No miss and no false alarm, on every kind of model."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxinit
from benchmarks.linen_networks import NETWORKS
from tests import zoo
from tests.helpers import AUTO, EXPLICIT, KEY, mesh_of, needs_nnx, nnx
from tests.signal.patients import IDS, PATIENTS, ZEROS, Patient, X, dense, head, mlp, stack

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize("name", PATIENTS)
def test_the_verdict(name):
    report, kind = PATIENTS[name].diagnose(), PATIENTS[name].kind
    assert kind in [problem.kind for problem in report.problems] if kind else not report.problems
    assert not report.unobserved


SMALL = ["LSTM", "48 layers, scanned"]
LARGE = [name for name in NETWORKS if name not in SMALL and "7B" not in name]


@pytest.mark.parametrize("name", SMALL + [pytest.param(n, marks=pytest.mark.large) for n in LARGE])
def test_the_benchmarks_models_are_healthy(name):
    model, example = NETWORKS[name]
    side = 224 if name == "ViT-B" else 64
    x = IDS[:2] if example.dtype.kind == "i" else zoo.noise(2, side, side, 3)
    report = jaxinit.diagnose(model, x, variables=jaxinit.init(model, KEY, x))
    assert not report.problems and not report.unobserved


def test_the_figures_are_numpys():
    def body(_, x):
        first = nn.Dense(40, bias_init=jaxinit.normal(3))(x)
        second = nn.Dense(20, kernel_init=jaxinit.normal(1))(nn.relu(first))
        return first, second, nn.Dense(3)(jnp.tanh(second / 2))

    x = zoo.noise(9, 5, 12)
    model, variables = Patient(None, body, x).start()

    def loss(outputs):
        return (outputs[2] ** 2).sum()

    report = jaxinit.diagnose(model, x, variables=variables, loss=loss)
    first, second, _ = outputs = list(map(np.asarray, model.apply(variables, x)))
    one, two, three = report.rows
    assert 0 < one.dead == pytest.approx((first <= 0).all((0, 1)).mean())
    assert two.saturated == pytest.approx((abs(np.tanh(second / 2)) > 0.99).mean())
    assert one.saturated is two.dead is three.dead is three.saturated is None
    np.testing.assert_allclose(
        [one.batch_variation, one.token_variation, one.unit_variation],
        [
            (v.mean() / (first**2).mean()) ** 0.5
            for v in (first.var(0), first.var(1), (first - first.mean((0, 1))).var(2))
        ],
        rtol=1e-4,
    )
    np.testing.assert_allclose(report.output_stds, [y.std() for y in outputs], rtol=1e-4)
    gradients = jax.grad(lambda v: loss(model.apply(v, x)))(variables)["params"]["Dense_1"]
    expected = {f"Dense_1/{name}": float((g**2).mean() ** 0.5) for name, g in gradients.items()}
    assert two.weight_grads == pytest.approx(expected, rel=1e-4)
    assert [(p.path, p.fan_in) for p in two.parameters] == [
        ("Dense_1/bias", 40),
        ("Dense_1/kernel", 40),
    ]


@pytest.mark.parametrize(("activation", "kind"), [(jnp.tanh, None), (nn.relu, "dies")])
def test_a_zero_between_layers_is_healthy_if_it_will_move(activation, kind):
    report = Patient(kind, lambda _, x: head(stack(dense(x), 1, activation, init=ZEROS))).diagnose()
    assert report.rows[1].std == 0 and (report.problem and report.problem.kind) == kind


def test_random_biases_do_not_make_constant_kernels_differ():
    layer = {"kernel_init": jaxinit.constant(0.02), "bias_init": jaxinit.normal(0.1)}
    patient = Patient(None, lambda _, x: head(nn.relu(nn.Dense(64, **layer)(x))))
    assert patient.diagnose().problem.kind == "identical units"


def dead_behind(activation):
    return lambda _, x: head(activation(dense(x, bias=-9.0)))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("not finite", lambda _, x: jnp.log(head(dense(x)))),
        ("too large", lambda _, x: head(dense(100 * x))),
        ("too large", lambda _, x: 50 * head(dense(x))),
        ("too large", lambda _, x: nn.softmax(head(dense(x), jaxinit.normal(5)))),
        ("too large", lambda _, x: nn.logsumexp(head(dense(x), jaxinit.normal(5)), 1).mean()),
        (None, lambda _, x: head(dense(x), jaxinit.normal(5)) / 50),
        (None, lambda _, x: jnp.where(np.arange(10) < 7, head(dense(x)), -1e9)),
        (None, lambda _, x: jnp.where(np.arange(10) < 7, head(dense(x)), -np.inf)),
        (None, lambda _, x: head(x, jaxinit.normal(1e-5))),
        ("dead units", dead_behind(lambda x: jnp.where(x > 0, x, 0))),
        ("dead units", dead_behind(lambda x: nn.relu(nn.Dropout(0.1, deterministic=False)(x)))),
    ],
)
def test_what_follows_a_layer(kind, body):
    problem = Patient(kind, body).diagnose().problem
    assert (problem and problem.kind) == kind


def test_an_output_that_the_loss_ignores_is_not_stuck():
    model, variables = Patient(
        None, lambda _, x: (head(h := stack(x, 2)), dense(dense(h), ZEROS))
    ).start()
    assert not jaxinit.diagnose(
        model, X, variables=variables, loss=lambda y: (y[0] ** 2).sum()
    ).problems


def test_an_explosion_after_a_large_time_step_is_seen():
    def body(_, inputs):
        return head(dense(dense(inputs[1]), jaxinit.normal(500)) + jnp.sin(inputs[0][:, None]))

    assert Patient(None, body, (np.full(64, 999, "f4"), X)).diagnose().problem.kind == "explodes"


def test_a_pytree_with_a_forward_pass():
    def forward(p):
        x = jax.jit(jnp.dot)(p["table"][IDS], p["w1"])
        x = jax.jit(jnp.dot)(jnp.tanh(x), p["w2"]).reshape(-1, 16)
        return nn.relu(p["out"]["w"] @ x.T + p["out"]["b"][:, None])

    weights = {"table": zoo.noise(50, 16), "w1": zoo.noise(16, 16) / 4, "w2": zoo.noise(16, 16) / 4}
    weights["out"] = {
        "w": zoo.noise(40, 16) / 4,
        "b": np.where(np.arange(40) < 36, -50, 1).astype("f4"),
    }
    report = jaxinit.diagnose(weights, forward=forward)
    assert [row.layer for row in report.rows] == ["table", "w1", "w2", "out"]
    assert (report.problem.layer, report.problem.figure) == ("out", pytest.approx(0.9))


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(32, 10, 64, 2, key=KEY)
    report = jaxinit.diagnose(model, forward=lambda m: jax.vmap(m)(X))
    assert [row.layer for row in report.rows] == [f"layers/{i}" for i in range(3)]
    assert report.rows[2].std == pytest.approx(float(jax.vmap(model)(X).std()), rel=1e-4)
    assert report.problem is None
    dead = eqx.tree_at(lambda m: m.layers[1].bias, model, jnp.full(64, -9.0))
    assert jaxinit.diagnose(dead, forward=lambda m: jax.vmap(m)(X)).problem.layer == "layers/1"


@needs_nnx
def test_through_the_bridge():
    def nans(rngs):
        layers = (
            nnx.Linear(32, 32, kernel_init=jax.nn.initializers.constant(np.nan), rngs=rngs)
            for _ in range(2)
        )
        return nnx.Sequential(*layers)

    in_linen = nnx.bridge.to_linen(nans)
    report = jaxinit.diagnose(in_linen, X, variables=in_linen.init(KEY, X))
    assert (report.problem.layer, report.problem.kind) == ("layers/0", "not finite")
    in_nnx = nnx.bridge.ToNNX(zoo.Module(mlp(2)), nnx.Rngs(0)).lazy_init(X)
    report = jaxinit.diagnose(in_nnx, X)
    assert [row.layer for row in report.rows] == ["Dense_0", "Dense_1", "head"]
    assert report.problem is None and not report.unobserved


@pytest.mark.parametrize("axes", [AUTO, EXPLICIT])
def test_sharded_weights(axes):
    model, variables = Patient(None, mlp(1, last=ZEROS)).start()
    whole, mesh = jaxinit.diagnose(model, X, variables=variables), mesh_of(axes)
    with jax.set_mesh(mesh):
        variables = jax.device_put(variables, NamedSharding(mesh, PartitionSpec()))
        kernel = variables["params"]["head"]["kernel"]
        variables["params"]["head"]["kernel"] = jax.device_put(kernel, PartitionSpec(None, "y"))
        x = jax.device_put(X, PartitionSpec("x"))
        report = jaxinit.diagnose(model, x, variables=variables)
    assert report.problem is None
    for row, twin in zip(report.rows, whole.rows, strict=True):
        assert dataclasses.astuple(dataclasses.replace(row, parameters=()))[:12] == pytest.approx(
            dataclasses.astuple(dataclasses.replace(twin, parameters=()))[:12], abs=1e-5
        )


def test_to_observe_nothing_is_an_error():
    with pytest.raises(ValueError, match="observed no layer"):
        jaxinit.diagnose({"w": X}, forward=lambda _: jnp.tanh(X))


def test_the_report_leads_with_its_verdict_and_folds_around_the_marked_row():
    report = Patient(None, mlp(60, init=jaxinit.xavier_normal())).diagnose()
    lines = repr(report).splitlines()
    assert lines[:3] == str(report.problem).splitlines() and len(lines) < 25
    assert [line.split()[0] for line in lines if "<-" in line] == sorted(
        (problem.layer for problem in report.problems), key=lambda name: int(name[6:])
    )
    folded = sum(int(line.split()[1]) for line in lines if line.startswith("..."))
    rows = [line for line in lines if line.startswith(("Dense_", "head"))]
    assert folded + len(rows) == 61 and len({line.index("e", 25) for line in rows}) == 1


def test_describe_folds_only_equal_blocks():
    def body(_, x):
        for i in range(40):
            x = nn.Dense(8, use_bias=i != 20, name=f"d{i}")(x)
        return x

    text = repr(jaxinit.describe(zoo.Module(body), X))
    assert "d20/kernel" in text and "d39/bias" in text and "d10/" not in text


def test_the_plot_has_a_line_for_each_sublayer_and_shows_the_failure():
    forward, _ = PATIENTS["24 pre-norm blocks"].diagnose().plot().axes
    assert sorted(len(line.get_xdata()) for line in forward.lines) == [3, 24, 24, 24, 24, 24]
    flat = Patient(None, mlp(4, lambda x: x, init=jaxinit.orthogonal())).diagnose().plot().axes[0]
    assert np.diff(np.log10(flat.get_ylim())) >= 2
    for name, texts in [
        ("a kernel of NaN", {"not finite", "not finite: Dense_0"}),
        ("zero logits beside intermediates", {"0", "dies: Dense_1"}),
    ]:
        assert {text.get_text() for text in PATIENTS[name].diagnose().plot().axes[0].texts} == texts
