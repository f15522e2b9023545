"""The reader of uses, against Flax's tables and against experiments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxinit
from jaxinit import Rule
from tests import zoo
from tests.helpers import EXPLICIT, KEY, f64, mesh_of, needs_nnx, nnx

pytestmark = pytest.mark.usefixtures("standard_promotion")


def shapes(**named):
    return {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in named.items()}


def random_layers(rng):
    def size():
        return int(rng.choice([4, 8, 12, 20]))

    def each(low, high):
        return tuple(int(n) for n in rng.integers(low, high + 1, rank))

    rank, groups = int(rng.integers(1, 3)), int(rng.choice([1, 2, 4]))
    convolution = {"feature_group_count": groups, "kernel_dilation": each(1, 2)}
    return [
        zoo.dense(size(), size()),
        zoo.dense(size(), 1),
        zoo.general(each(2, 4), each(2, 5)),
        zoo.einsum("bhd,khd->bhk", (size(), 3, 5), (2, 3, 5)),
        zoo.conv(size(), size(), each(1, 3), strides=each(1, 3), **convolution),
        zoo.conv(size(), size(), each(2, 3), input_dilation=each(2, 3), padding=1, **convolution),
        zoo.conv(4, 4, (3,), padding="CIRCULAR", mask=np.tri(4)[None].repeat(3, 0)),
        *(
            zoo.conv(
                size(),
                size(),
                each(2, 4),
                "ConvTranspose",
                strides=each(2, 3),
                transpose_kernel=t,
                padding=p,
            )
            for t, p in ((False, "SAME"), (True, "VALID"), (False, "CIRCULAR"))
        ),
        zoo.conv(size(), size(), each(2, 3), "ConvLocal", 5),
        zoo.embed(size(), size()),
        zoo.attention(size(), 2, size()),
        *(
            zoo.cell(f"{n}Cell", size(), size())
            for n in ("LSTM", "OptimizedLSTM", "GRU", "MGU", "Simple")
        ),
        zoo.conv_lstm(size(), size()),
        *(zoo.norm(f"{n}Norm", size()) for n in ("Batch", "Layer", "RMS", "Group", "Instance")),
        zoo.prelu(),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_the_tables(seed):
    for layer in random_layers(np.random.default_rng(seed)):
        module = layer.make("linen")
        variables = jax.eval_shape(module.init, KEY, *layer.inputs)
        state = jax.tree.map(jnp.ones_like, variables) | {"params": None}

        def forward(params, module=module, layer=layer, state=state):
            return module.apply(state | {"params": params}, *layer.inputs)

        read = jaxinit.describe(variables["params"], forward=forward)
        for known in layer.describe("linen"):
            p, where = read[known.path], (layer, known.path)
            assert (p.source, p.role) == ("read", known.role.removeprefix("recurrent_")), where
            assert p.fan_in == known.fan_in, where
            # The tables know gates, and that ConvLocal's patches overlap.
            fused = 4 if layer.linen in ("OptimizedLSTMCell", "ConvLSTMCell") else 1
            if layer.linen != "ConvLocal":
                assert p.fan_out == (known.fan_out and known.fan_out * fused), where
            centred = ["centred"] * (layer.options.get("padding") != "CIRCULAR")
            if p.role == "kernel" and layer.linen != "ConvLocal":
                for name in ("in_axis", "out_axis", "batch_axis", "groups", "mirrored", *centred):
                    assert getattr(p.layout, name) == getattr(known.layout, name), (where, name)
            kind = {"attention": "dense", "recurrent": "conv" if layer.linen[0] == "C" else "dense"}
            if layer.linen != "ConvLocal" and "input_dilation" not in layer.options:
                assert p.layer == kind.get(known.layer, known.layer), where


@needs_nnx
def test_it_agrees_with_the_tables_of_nnxs_own_layers():
    for layer, inputs in [
        (nnx.LoRA(6, 2, 8, rngs=nnx.Rngs(0)), (jnp.ones(6),)),
        (nnx.GRUCell(6, 8, rngs=nnx.Rngs(0)), (jnp.ones(8), jnp.ones(6))),
    ]:
        graph, state = nnx.split(layer)

        def forward(params, graph=graph, state=state, inputs=inputs):
            nnx.replace_by_pure_dict(state := nnx.clone(state), params)
            return nnx.merge(graph, state)(*inputs)

        read = jaxinit.describe(nnx.to_pure_dict(nnx.state(layer, nnx.Param)), forward=forward)
        for known in jaxinit.describe(layer):
            expected = known.fan_in, known.fan_out * known.layout.gates
            assert (read[known.path].fan_in, read[known.path].fan_out) == expected


# Each program gives the shapes of its parameters and of its input, and a linear function of both.


def shuffled_einsum(rng):
    sizes = dict(zip("ijopeb", (*rng.integers(6, 14, 4), 3, 64), strict=True))
    w, x, y = ("".join(rng.permutation(list(labels))) for labels in ("ijope", "bije", "bope"))
    stored = rng.permutation(5)
    shape = np.array([sizes[label] for label in w])[stored]

    def apply(p, inputs):
        kernel = p["w"].transpose(np.argsort(stored))
        return jnp.einsum(f"{w},{x}->{y}", kernel, inputs)

    return {"w": tuple(shape)}, [sizes[label] for label in x], apply


def reshaped(rng):
    e, i, o = 3, *rng.integers(40, 90, 2)
    shape = [(e * i * o,), (e * i, o), (e, i * o)][rng.integers(3)]
    return {"w": shape}, (e, 64, i), lambda p, x: x @ p["w"].astype("f2").reshape(e, i, o)


def split_outputs(rng):
    i, *cuts = rng.integers(40, 90, 4)

    def apply(p, x):
        return jnp.hstack([x @ w.T for w in jnp.split(p["w"], np.cumsum(cuts)[:-1])])

    return {"w": (sum(cuts), i)}, (64, i), apply


def split_inputs(rng):
    a, b, o = rng.integers(40, 90, 3)
    return (
        {"w": (a + b, o)},
        (64, a + b),
        lambda p, x: x[:, :a] @ p["w"][:a] + x[:, a:] @ p["w"][a:],
    )


def joined(rng):
    a, b, c, axis = *rng.integers(60, 120, 3), rng.integers(2)
    parts = {name: np.roll([n, c], axis) for name, n in (("u", a), ("v", b))}
    return parts, (64, [a + b, c][axis]), lambda p, x: x @ jnp.concatenate([p["u"], p["v"]], axis)


def indexed(rng):
    i, o = rng.integers(40, 90, 2)
    return {"w": (i, 3, o)}, (64, i), lambda p, x: jnp.hstack([x @ p["w"][:, n] for n in range(3)])


def routed_experts(rng):
    i, o, chosen = *rng.integers(40, 90, 2), rng.integers(4, size=64)
    return {"w": (4, o, i)}, (64, i), lambda p, x: jnp.einsum("bi,boi->bo", x, p["w"][chosen])


def ragged_experts(rng):
    i, o = rng.integers(40, 90, 2)
    return {"w": (4, i, o)}, (64, i), lambda p, x: lax.ragged_dot(x, p["w"], jnp.full(4, 16))


def convolution(rng, transposed=False):
    i, o, size, step = *(4 * rng.integers(8, 16, 2)), rng.integers(2, 5), rng.integers(2, 4)
    groups, order = rng.choice([1, 2, 4]), "".join(rng.permutation(list("OIW")))
    stride, dilation = (1, step) if transposed else (step, 1)

    def apply(p, x):  # padded around, so that there is no border
        wrapped = jnp.pad(x, ((0, 0), (12, 12), (0, 0)), "wrap")
        y = lax.conv_general_dilated(
            wrapped, p["w"], (stride,), [(0, 0)], (dilation,), None, ("NWC", order, "NWC"), groups
        )
        return y[:, : 12 * dilation // stride]

    return {"w": [{"O": o, "I": i // groups, "W": size}[a] for a in order]}, (32, 12, i), apply


def transposed_convolution(rng):
    return convolution(rng, True)


def scanned(rng):
    i, o, axis = *rng.integers(40, 90, 2), rng.integers(3)

    def apply(p, x):
        step = jax.checkpoint(lambda _, pair: (None, lax.cond(True, jnp.dot, jnp.dot, *pair)))
        return lax.scan(step, None, (x, jnp.moveaxis(p["w"], axis, 0)))[1]

    return {"w": np.insert([i, o], axis, 3)}, (3, 64, i), apply


PROGRAMS = [
    shuffled_einsum, reshaped, split_outputs, split_inputs, joined, indexed, routed_experts,
    ragged_experts, convolution, transposed_convolution, scanned,
]  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_fans_by_experiment(program, seed):
    sizes, x_shape, apply = program(np.random.default_rng(seed))
    x, abstract = zoo.noise(*x_shape), shapes(**{k: tuple(map(int, v)) for k, v in sizes.items()})

    def drawn(mode):
        rule = Rule(jaxinit.lecun_normal(mode=mode), role="kernel")
        return jaxinit.reinit(abstract, KEY, scheme=rule, forward=lambda p: apply(p, x))

    y = jax.jit(apply)(drawn("fan_in"), x)
    assert f64(y).var() == pytest.approx(1, rel=0.09)
    cotangent = np.random.default_rng(1).normal(size=y.shape).astype("f4")
    gradient = jax.jit(jax.grad(lambda x, p: (apply(p, x) * cotangent).sum()))(x, drawn("fan_out"))
    assert f64(gradient).var() == pytest.approx(1, rel=0.09)


def normalized(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))


X, IDS = np.ones((5, 4), "f4"), np.arange(5) % 3
# A forward pass of w (4, 6) and v, then v's shape and what v is.
ROLES = {
    "bias": (lambda w, v: v + 2 * (X @ w), (6,), ("dense", "bias", 4)),
    "position table": (lambda w, v: X @ w + v[:5], (9, 6), ("custom", "position", None)),
    "position on the input": (
        lambda w, v: normalized(X + v) @ w,
        (5, 4),
        ("custom", "position", None),
    ),
    "one row of positions": (
        lambda w, v: X[:1] @ w + v[:1],
        (9, 6),
        ("custom", "position", None),
    ),
    "a frozen mean": (lambda w, v: X @ w - v, (6,), ("custom", "other", None)),
    "a bias after a graph's sum": (
        lambda w, v: np.tri(5) @ (X @ w) + v,
        (6,),
        ("dense", "bias", 4),
    ),
    "one value a token": (lambda w, v: X @ w + v[:, None], (5,), ("custom", "other", None)),
    "after an activation": (lambda w, v: jnp.tanh(X @ w) + v, (6,), ("custom", "other", None)),
    "norm": (lambda w, v: (normalized(X) * v) @ w, (4,), ("norm", "scale", None)),
    "scale first": (
        lambda w, v: v * (y := X @ w) / (y.std(-1)[:, None] + 1),
        (6,),
        ("norm", "scale", None),
    ),
    "norm's bias": (lambda w, v: normalized(X @ w) + v, (6,), ("norm", "bias", None)),
    "LayerScale": (lambda w, v: normalized(v * (X @ w)), (6,), ("custom", "other", None)),
    "a gate on the input": (lambda w, v: (X * v) @ w, (5, 4), ("custom", "other", None)),
    "tokens": (lambda w, v: jnp.vstack([v, X @ w]), (2, 6), ("custom", "other", None)),
    "embedding": (lambda w, v: v[IDS] @ w, (3, 4), ("embed", "embedding", 4)),
    "by columns": (lambda w, v: jnp.take(v, IDS, 1).T @ w, (4, 3), ("embed", "embedding", 4)),
    "one row": (lambda w, v: v[jnp.argmax(X)] @ w, (3, 4), ("embed", "embedding", 4)),
    "added to a result": (lambda w, v: X @ w + v[IDS], (3, 6), ("embed", "embedding", 6)),
    "tied": (lambda w, v: (v[IDS] @ w)[:, :4] @ v.T, (3, 4), ("embed", "embedding", 4)),
    "masked": (lambda w, v: X @ w @ jnp.where(np.tri(6, 2), v, 0), (6, 2), ("dense", "kernel", 6)),
    "a readout": (lambda w, v: X @ w @ v, (6,), ("dense", "kernel", 6)),
    "standardized": (
        lambda w, v: X @ w @ ((v - v.mean(0)) / v.std(0)),
        (6, 2),
        ("dense", "kernel", 6),
    ),
    "in a loop": (
        lambda w, v: lax.fori_loop(0, jnp.sum(IDS), lambda i, x: x @ v[i], X @ w),
        (3, 6, 6),
        ("dense", "kernel", 6),
    ),
    "from a zero state": (
        lambda w, v: lax.scan(lambda h, x: (jnp.tanh(x + h @ v), h), jnp.zeros(6), X @ w),
        (6, 6),
        ("dense", "kernel", 6),
    ),
    "a residual loop": (
        lambda w, v: (x := X @ w + jnp.sin(X @ w) @ v[0]) + jnp.sin(x) @ v[1],
        (2, 6, 6),
        ("dense", "kernel", 6),
    ),
}


@pytest.mark.parametrize(("forward", "shape", "expected"), ROLES.values(), ids=ROLES)
def test_roles(forward, shape, expected):
    w, v = (
        (described := jaxinit.describe(shapes(w=(4, 6), v=shape), forward=lambda p: forward(**p)))[
            "w"
        ],
        described["v"],
    )
    assert (w.role, w.fan_in, w.fan_out) == ("kernel", 4, 6)
    assert (v.layer, v.role, v.fan_in, v.source) == (*expected, "read")


DOUBTS = {
    "disagree": lambda w, v: X @ w @ w.T @ v,
    "does not use it": lambda w, v: X @ v,
    "another parameter": lambda w, v: X @ (w @ v.T),
    "cannot be followed": lambda w, v: X @ jnp.tanh(w) @ v.T,
    "multiplied and summed": lambda w, v: (jnp.tanh(X @ v)[:, :4, None] * w).sum(1),
    "goes into pure_callback": lambda w, v: jax.pure_callback(np.dot, shapes(y=(5, 6))["y"], X, w),
    "needs the values": lambda w, v: X @ w if w.sum() > 0 else v,
}


@pytest.mark.parametrize("reason", DOUBTS)
def test_where_it_cannot_tell_it_says_so(reason):
    params, options = shapes(w=(4, 6), v=(4, 6)), {"forward": lambda p: DOUBTS[reason](**p)}
    w = jaxinit.describe(params, **options)["w"]
    assert (w.role, w.source, w.fan_in) == ("other", "unread", None) and reason in w.note
    for scheme in ("pytorch", Rule("he_normal", path="w")):
        with pytest.raises(ValueError, match=rf"{reason}.*forward="):
            jaxinit.describe(params, scheme=[Rule(jaxinit.keep, path="v"), scheme], **options)
    assert jaxinit.describe(params, scheme=Rule(jaxinit.normal(), path="w"), **options)[
        "w"
    ].initializer


def test_shard_map_has_the_whole_layers_fans():
    @jax.shard_map(
        in_specs=(jax.P(None, "x"), jax.P("x", "y"), jax.P("y")),
        out_specs=jax.P(None, "y"),
        check_vma=False,
    )
    def layer(x, w, b):
        return lax.psum(x @ w, "x") + b

    def forward(p):
        given = jax.reshard((X, p["w"], p["b"]), (jax.P(None, "x"), jax.P("x", "y"), jax.P("y")))
        return layer(*given)

    with jax.set_mesh(mesh_of(EXPLICIT)):
        described = jaxinit.describe(shapes(w=(4, 6), b=(6,)), forward=forward)
    assert [(p.role, p.fan_in, p.fan_out) for p in described] == [("bias", 4, 6), ("kernel", 4, 6)]


def test_it_allocates_nothing_and_lets_the_users_error_through():
    huge = shapes(w=(10**6, 10**6))
    assert jaxinit.describe(huge, forward=lambda p: p["w"] @ jnp.ones(10**6))["w"].fan_in == 10**6
    with pytest.raises(KeyError, match="missing"):
        jaxinit.describe(huge, forward=lambda p: p["missing"])


def test_only_a_model_with_unknown_layers_is_traced_again():
    runs = []

    def body(m, x, own):
        runs.append(own)
        return nn.Dense(3)(x) * (m.param("gain", jaxinit.ones, (3,)) if own else 1)

    for own, scheme in [
        (False, "pytorch"),
        (True, Rule("zeros", path="Dense*")),
        (True, "pytorch"),
    ]:
        jaxinit.init(zoo.Module(body), KEY, X, own=own, scheme=scheme)
    assert runs == [False, True, True, True]
