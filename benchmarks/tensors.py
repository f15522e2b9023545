"""One large tensor, beside JAX, PyTorch and the cost of writing a constant."""

import functools
import statistics

import jax
import jax.numpy as jnp
from torch.nn import init as torch_init

import jaxinit
from benchmarks.timing import ON_GPU, cold, in_torch, ms, seconds, table, times, warm

SHAPE = (16384, 16384) if ON_GPU else (4096, 4096)
KEY = jax.random.key(0)
CUT = functools.partial(torch_init.trunc_normal_, std=0.01, a=-0.02, b=0.02)
PEERS = {
    "truncated_normal": CUT,
    "lecun_normal": CUT,
    "xavier_uniform": torch_init.xavier_uniform_,
    "normal": torch_init.normal_,
}


def in_jit(init, shape, dtype):
    return jax.jit(lambda key: init(key, shape, dtype))


def elementwise(name, dtype):
    ours = getattr(jaxinit, name)()
    nested, theirs = (in_jit(i, SHAPE, dtype) for i in (ours, getattr(jax.nn.initializers, name)()))
    calls = [lambda: ours(KEY, SHAPE, dtype), lambda: nested(KEY), lambda: theirs(KEY)]
    constant = jax.jit(lambda value: jnp.full(SHAPE, value, dtype))
    direct, inside, jax_time, torch_time, floor = warm(
        *calls, in_torch(PEERS[name], SHAPE, dtype), lambda: constant(1.0), rounds=15
    )
    compiles = cold(*(lambda f=f: f.lower(KEY).compile() for f in (nested, theirs)), rounds=5)
    temporary = nested.lower(KEY).compile().memory_analysis().temp_size_in_bytes
    return (
        name, dtype, ms(direct), times(jax_time, direct), times(jax_time, inside),
        times(torch_time, direct), times(direct, floor), " / ".join(map(ms, compiles)), temporary,
    )  # fmt: skip


def new_shape(shape):
    """The first call on a shape, after a call on another."""
    inits = jaxinit.lecun_normal(), jax.nn.initializers.lecun_normal()
    shapes = [(shape[0] + i, *shape[1:]) for i in range(6)]
    ours, theirs = (
        statistics.median([seconds(functools.partial(init, KEY, each)) for each in shapes][1:])
        for init in inits
    )
    return "×".join(map(str, shape)), ms(ours), ms(theirs), times(theirs, ours)


def philox():
    init, key = jaxinit.truncated_normal(), jax.random.key(0, impl="philox4x32")
    theirs = in_jit(jax.nn.initializers.truncated_normal(), SHAPE, "float32")
    ours, default, same = warm(lambda: init(key, SHAPE), lambda: theirs(KEY), lambda: theirs(key))
    return [(ms(ours), times(default, ours), times(same, ours))]


def orthogonal(shape):
    ours, theirs = jaxinit.orthogonal(), in_jit(jax.nn.initializers.orthogonal(), shape, "float32")
    calls = [lambda: ours(KEY, shape), lambda: theirs(KEY)]
    # Apart: each library's idle threads keep spinning, and would slow the next one.
    mine, jax_time, torch_time = (
        warm(call)[0] for call in (*calls, in_torch(torch_init.orthogonal_, shape, "float32"))
    )
    first = " / ".join(map(ms, cold(*calls)))
    return (
        "×".join(map(str, shape)),
        ms(mine),
        times(jax_time, mine),
        times(torch_time, mine),
        first,
    )


def growth(name):
    # Both are too large for the allocator to hand back pages that are already mapped.
    init, rows = jaxinit.get(name), (SHAPE[0], 10 * SHAPE[0])
    columns = 512 if name == "orthogonal" else SHAPE[1] // (8 if ON_GPU else 1)
    shapes = [(count * (2 if name == "orthogonal" else 1), columns) for count in rows]
    small, large = warm(*(lambda s=s: init(KEY, s) for s in shapes))
    memory = [in_jit(init, s, None).lower(KEY).compile().memory_analysis() for s in shapes]
    held = [m.output_size_in_bytes + m.temp_size_in_bytes for m in memory]
    return name, "×".join(map(str, shapes[1])), times(large, small), times(held[1], held[0])


def main():
    table(
        f"One {SHAPE[0]}×{SHAPE[1]} tensor",
        (
            "Initializer", "dtype", "ms", "Speed-up on JAX", "Inside `jit`", "On PyTorch",
            "Cost in constants", "Compile ms, ours / JAX", "Temporary bytes",
        ),
        (elementwise(name, dtype) for dtype in ("float32", "bfloat16") for name in PEERS),
    )  # fmt: skip
    shapes = [(64, 64), (3, 3, 64, 128), (990, 1000)]
    table(
        "A first call on a new shape", ("Shape", "ms", "JAX ms", "Speed-up"), map(new_shape, shapes)
    )
    header = "ms", "Speed-up on JAX's default key", "On JAX with the same key"
    table("Truncated normal with a Philox key", header, philox())
    header = "Shape", "ms", "Speed-up on JAX", "On PyTorch", "First call ms, ours / JAX"
    shapes = [(4096, 4096) if ON_GPU else (2048, 2048), (50_000, 512)]
    table("Orthogonal", header, map(orthogonal, shapes))
    header = "Initializer", "Larger shape", "Time", "Memory"
    table("Ten times the size", header, map(growth, ("truncated_normal", "orthogonal")))
