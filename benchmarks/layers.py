"""The cost of `reinit`, `with_init`, `diagnose`, `calibrate` and the import."""

import functools
import statistics
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import jaxinit
from benchmarks.linen_networks import NETWORKS
from benchmarks.timing import cold, ms, table, warm

KEY = jax.random.key(0)
X = np.ones((1, 32), "f4")


def compared(label, timer, ours, base):
    mine, other = timer(ours, base)
    return label, ms(mine), ms(other), f"{mine / other:.2f}"


def reinit(api, count):
    if api == "nnx":
        rngs = nnx.Rngs(0)
        model = nnx.List([nnx.Linear(32, 32, rngs=rngs) for _ in range(count // 2)])
        return lambda: jaxinit.reinit(model, KEY, scheme="pytorch")
    module = nn.Sequential([nn.Dense(32) for _ in range(count // 2)])
    variables = module.init(KEY, X)
    return lambda: jaxinit.reinit(module, KEY, X, variables=variables, scheme="pytorch")


def read(count):
    params = [{"w": jax.ShapeDtypeStruct((32, 32), "f4"), "b": jax.ShapeDtypeStruct((32,), "f4")}]
    params *= count // 2

    def forward(params):
        return functools.reduce(lambda x, p: x + nn.relu(x @ p["w"] + p["b"]), params, X)

    return lambda: len(jaxinit.describe(params, forward=forward, scheme="pytorch"))


def trace_apply(cls):
    module = nn.Sequential([cls(32) for _ in range(50)])
    variables = module.init(KEY, X)
    return lambda: jax.eval_shape(lambda v: module.apply(v, X), variables)


def measuring(name):
    model, x = NETWORKS[name]
    rng, shape = np.random.default_rng(0), (2, *x.shape[1:])
    x = (
        rng.normal(size=shape).astype("f4")
        if x.dtype.kind == "f"
        else rng.integers(999, size=shape)
    )
    variables = jaxinit.init(model, KEY, x)

    def forward(params, x):
        return model.apply(variables | {"params": params}, x, mutable="batch_stats")[0]

    yield compared(
        f"`diagnose` on {name}; a jitted forward and backward pass, cold",
        cold,
        lambda: jaxinit.diagnose(model, x, variables=variables),
        lambda: jax.jit(jax.grad(lambda *a: (forward(*a) ** 2).sum()))(variables["params"], x),
    )
    yield compared(
        f"`calibrate` on {name}; a jitted forward pass, cold",
        cold,
        lambda: jaxinit.calibrate(model, x, variables=variables),
        lambda: jax.jit(lambda *a: forward(*a))(variables["params"], x),
    )


def importing():
    script = (
        "from time import perf_counter as now; a = now(); import jax; b = now(); import jaxinit; "
        "print(now() - b, b - a)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(9)]
    ours, base = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    return "`import jaxinit`; `import jax` before it", ms(ours), ms(base), f"{ours / base:.2f}"


def rows():
    for api in ("linen", "nnx"):
        label = f"`reinit` in {api}, 2,000 parameters; 200"
        yield compared(label, warm, reinit(api, 2000), reinit(api, 200))
    label = "`describe` with `forward=`, 20,000 parameters; 2,000"
    yield compared(label, functools.partial(warm, rounds=3), read(20_000), read(2000))
    label = "Tracing `apply` of 50 layers from `with_init`; plain ones"
    ours, plain = map(trace_apply, (jaxinit.with_init(nn.Dense, "Xavier"), nn.Dense))
    yield compared(label, functools.partial(warm, rounds=41), ours, plain)
    for name in ("ResNet-50", "GPT-2 small", "48 layers", "48 layers, scanned"):
        yield from measuring(name)
    yield importing()


def main():
    table("Schemes and tools", ("What; against what", "ms", "Against, ms", "Ratio"), rows())
