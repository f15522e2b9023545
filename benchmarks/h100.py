"""Time XLA's real GPU compiler for an H100, on a machine that has none. Nothing runs.

It needs the extra `h100`: `make h100`.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import topologies

import jaxinit
from benchmarks.linen_networks import NETWORKS
from benchmarks.timing import table, times

ROUNDS = 7
KB, MB = 1 << 10, 1 << 20
LIMITS = {
    "threads_per_block_limit": 1024, "threads_per_warp": 32, "threads_per_core_limit": 2048,
    "core_count": 132, "fpus_per_core": 128, "registers_per_core_limit": 64 * KB,
    "registers_per_block_limit": 64 * KB, "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535, "block_dim_limit_z": 65535, "shared_memory_per_core": 228 * KB,
    "shared_memory_per_block": 48 * KB, "shared_memory_per_block_optin": 227 * KB,
    "l2_cache_size": 50 * MB, "device_memory_size": 79 * KB * MB,
    "memory_bandwidth": 3_352_320_000_000, "clock_rate_ghz": 1.98,
}  # fmt: skip
TARGET = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 13 }}
    dnn_version_info {{ major: 9 minor: 12 }}
    gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {limits} }}
"""


def compiled(function, key, **options):
    """The executable of a function of a key, and the seconds to trace and compile it."""
    target = TARGET.format(limits=" ".join(f"{name}: {n}" for name, n in LIMITS.items()))
    (device,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=target, topology="1x1x1"
    ).devices
    argument = jax.ShapeDtypeStruct(
        (), key.dtype, sharding=jax.sharding.SingleDeviceSharding(device)
    )
    start = time.perf_counter()
    return jax.jit(function).lower(argument).compile(options), time.perf_counter() - start


def swap_initializers(call, args, kwargs, context):
    """Give each layer jaxinit's twin of its JAX initializer."""
    for name in ("kernel_init", "embedding_init"):
        if theirs := vars(context.module).get(name):
            is_normal = getattr(theirs, "__qualname__", "").startswith("normal.")
            if not isinstance(theirs, jaxinit.NamedInitializer):
                ours = jaxinit.normal(0.02) if is_normal else jaxinit.lecun_normal()
                object.__setattr__(context.module, name, ours)
    return call(*args, **kwargs)


def measure(name, way):
    model, x = NETWORKS[name]

    def function(key):
        if way == "init":
            return jaxinit.init(model, key, x)
        with (
            nn.intercept_methods(swap_initializers)
            if way == "kernel_init"
            else contextlib.nullcontext()
        ):
            return model.init(key, x)

    program, seconds = compiled(function, jax.random.key(0))
    return seconds, program.memory_analysis().temp_size_in_bytes


def row(name):
    def fresh(way):
        command = [sys.executable, "-m", "benchmarks.h100", name, way]
        return list(map(float, subprocess.check_output(command).split()))

    rounds = [list(map(fresh, ("plain", "kernel_init", "init"))) for _ in range(ROUNDS)]
    (plain, _), (kernels, _), (whole, temporary) = np.median(rounds, axis=0)
    return (
        name, f"{plain:.1f}", f"{kernels:.1f}", times(plain, kernels), f"{whole:.1f}",
        times(plain, whole), f"{temporary / 1e6:.0f}",
    )  # fmt: skip


def philox():
    def draw(key):
        return jaxinit.truncated_normal()(key, (4096, 4096))

    with tempfile.TemporaryDirectory() as folder:
        key = jax.random.key(0, impl="philox4x32")
        compiled(draw, key, xla_dump_to=folder, xla_dump_emitter_re="llvm|ptx")
        ptx = max((path.read_text() for path in Path(folder).rglob("*.ptx")), key=len)
    return [
        [len(re.findall(pattern, ptx)) for pattern in (r"mul\.(?:wide|hi)\.u32", r"st\.global")]
    ]


def main():
    header = (
        "Model", "`jit(model.init)` s", "With jaxinit's initializers s", "Speed-up",
        "`jaxinit.init` in `jit` s", "Speed-up", "Its temporary MB",
    )  # fmt: skip
    table("Compiling for an H100", header, map(row, ("GPT-2 small", "ResNet-50")))
    table("The Philox kernel's PTX", ("Wide multiplications", "Stores"), philox())


if __name__ == "__main__":
    print(*measure(*sys.argv[1:])) if sys.argv[1:] else main()
