"""Every initializer through every interface, on awkward shapes, dtypes and keys.

Each cell is the peer's time over jaxinit's. The peer is JAX's own initializer, or else PyTorch's,
or else JAX's `normal` or `constant` on the same shape, as a yardstick.
"""

import functools

import flax.linen as nn
import jax
import numpy as np
from flax import nnx
from torch.nn import init as torch_init

import jaxinit
from benchmarks.timing import cold, in_torch, table, times, warm

JAX = jax.nn.initializers
KEY = jax.random.key(0)
MATRIX, KERNEL = (1001, 1003), (3, 3, 301, 304)
SMALL = {2: (3, 10), 4: (3, 3, 4, 4)}

# For the names that JAX lacks, or that need arguments: (options, shape, peer).
SPECIAL = {
    "bilinear": ({}, KERNEL, JAX.constant(1.0)),
    "bilinear_filler": ({}, KERNEL, JAX.constant(1.0)),
    "blocks": ({"inits": "he_normal", "count": 17}, MATRIX, JAX.he_normal()),
    "constant": ({"value": 2.0}, MATRIX, JAX.constant(2.0)),
    "delta_orthogonal": ({}, KERNEL, JAX.delta_orthogonal()),
    "dirac": ({}, KERNEL, torch_init.dirac_),
    "fan_in_uniform": ({}, MATRIX, JAX.variance_scaling(1 / 3, "fan_in", "uniform")),
    "icnr": ({"factor": 2}, KERNEL, JAX.he_normal()),
    "identity": ({}, MATRIX, torch_init.eye_),
    "log_uniform": ({"minval": 1e-3, "maxval": 0.1}, MATRIX, JAX.uniform()),
    "ones": ({}, MATRIX, JAX.ones),
    "scaled": ({"init": "normal", "factor": 2}, MATRIX, JAX.normal(0.02)),
    "siren": ({}, MATRIX, JAX.variance_scaling(2 / 900, "fan_in", "uniform")),
    "sparse": ({"sparsity": 0.5}, MATRIX, functools.partial(torch_init.sparse_, sparsity=0.5)),
    "trunc_normal": ({}, MATRIX, JAX.truncated_normal(1.0)),
    "variance_scaling": (
        {"scale": 1, "mode": "fan_out", "distribution": "normal"},
        MATRIX,
        JAX.variance_scaling(1, "fan_out", "normal"),
    ),
    "zeros": ({}, MATRIX, JAX.zeros),
}


def linen_layer(init, shape):
    if len(shape) == 2:
        return nn.Dense(shape[-1], kernel_init=init), np.ones((1, shape[0]), "f4")
    return nn.Conv(shape[-1], shape[:2], kernel_init=init), np.ones((1, 1, 1, shape[2]), "f4")


def interfaces(init, shape):
    """For each way to call an initializer, how to time it and the call."""
    nested = jax.jit(lambda key: init(key, shape))
    keys, small = jax.random.split(KEY, 3), SMALL[len(shape)]
    small = (3, 17) if "blocks" in repr(init) else small
    layer, x = linen_layer(init, shape)
    variables = jax.eval_shape(layer.init, KEY, x)
    nnx_class = nnx.Linear if len(shape) == 2 else functools.partial(nnx.Conv, kernel_size=(3, 3))
    return {
        "First call": (cold, lambda: init(KEY, shape)),
        "Warm": (warm, lambda: init(KEY, shape)),
        "Warm, small": (warm, lambda: init(KEY, small)),
        "In `jit`": (warm, lambda: nested(KEY)),
        "`vmap`": (warm, lambda: jax.vmap(lambda key: init(key, shape))(keys)),
        "linen": (warm, lambda: layer.init(KEY, x)),
        "nnx": (warm, lambda: nnx_class(*shape[-2:], kernel_init=init, rngs=nnx.Rngs(KEY))),
        "Cold `jit(init)`": (cold, lambda: jax.jit(layer.init)(KEY, x)),
        "Tracing `apply`": (warm, lambda: jax.eval_shape(lambda v: layer.apply(v, x), variables)),
    }


def ratio(timer, ours, theirs):
    mine, peer = timer(ours, theirs) if timer is cold else timer(ours, theirs, budget=0.3)
    return times(peer, mine)


def by_interface(name):
    options, shape, peer = SPECIAL.get(name) or ({}, MATRIX, getattr(JAX, name)())
    ours = interfaces(jaxinit.get(name, **options), shape)
    if "torch" in getattr(peer, "func", peer).__module__:
        fills = {"Warm": shape, "Warm, small": SMALL[len(shape)], "In `jit`": shape}
        theirs = {way: (warm, in_torch(peer, s[::-1], "float32")) for way, s in fills.items()}
        label = "PyTorch"
    else:
        theirs = interfaces(peer, shape)
        is_twin = not name.startswith(("bilinear", "icnr", "blocks", "log_"))
        label = "JAX" if is_twin else "yardstick"
    cells = (ratio(*ours[way], theirs[way][1]) if way in theirs else "" for way in ours)
    return name, label, *cells


def against_jitted_jax(name, shape, dtype="float32", key=KEY, **options):
    """The ratio for a direct call, and for a call inside the user's `jit`."""
    ours, theirs = (getattr(library, name)(**options) for library in (jaxinit, JAX))
    nested, peer = (jax.jit(lambda key, i=i: i(key, shape, dtype)) for i in (ours, theirs))
    with jax.enable_x64(dtype == "float64"):
        calls = (lambda: ours(key, shape, dtype), lambda: nested(key), lambda: peer(key))
        direct, inside, jax_time = warm(*calls, budget=0.3)
    return f"{times(jax_time, direct)} / {times(jax_time, inside)}"


def by_input():
    shapes = [(10,), (3, 3, 3, 64), (1001, 1003, 3), (3_000_001, 1), (512, 512, 3, 3)]
    shapes += [(3_000_001,), (100_001, 31), (50257, 768)]
    cases = {"×".join(map(str, shape)): {"shape": shape} for shape in shapes}
    cases |= {dtype: {"shape": MATRIX, "dtype": dtype} for dtype in ("bfloat16", "float64")}
    cases["legacy key"] = {"shape": MATRIX, "key": jax.random.PRNGKey(0)}
    for impl in ("rbg", "philox4x32"):
        cases[f"{impl} key"] = {"shape": MATRIX, "key": jax.random.key(0, impl=impl)}
    for label, case in cases.items():
        yield (
            label,
            *(against_jitted_jax(n, **case) for n in ("truncated_normal", "normal", "uniform")),
        )
    for lower, upper in [(-1.0, 1.0), (-100.0, 100.0), (0.0, np.inf), (1.0, 2.0), (3.0, 5.0)]:
        cell = against_jitted_jax("truncated_normal", MATRIX, lower=lower, upper=upper)
        yield f"window ({lower:g}, {upper:g})", cell, "", ""


def main():
    # One name for each distinct initializer; the others are aliases.
    aliases = ("Default", "Xavier", "glorot", "kaiming", "ones_", "zeros_")
    names = [name for name in jaxinit.names() if not name.startswith(aliases)]
    header = "Initializer", "Peer", *interfaces(jaxinit.zeros, MATRIX)
    table("Speed-up through each interface", header, map(by_interface, names))
    header = "Input", "`truncated_normal`", "`normal`", "`uniform`"
    table("Speed-up on jitted JAX for each input, direct / inside `jit`", header, by_input())
