"""Whole models from cold, each run in a fresh process."""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

import jax

import jaxinit
from benchmarks.timing import ON_GPU, seconds, table, times

ROUNDS = 3


def with_linen(name):
    from benchmarks.linen_networks import NETWORKS

    model, x = NETWORKS[name]
    return {
        "jaxinit": lambda key: jaxinit.init(model, key, x),
        "plain": lambda key: model.init(key, x),
        "jit": lambda key: jax.jit(model.init)(key, x),
        "torch": lambda: in_torch(jaxinit.describe(model, x)),
    }


def with_nnx(name):
    from flax import nnx

    from benchmarks import nnx_networks

    network = nnx_networks.NETWORKS.get(name, nnx_networks.all_shapes_differ)

    def make(key, **options):
        return network(nnx.Rngs(key), **options)

    return {
        "jaxinit": lambda key: jaxinit.init(make, key),
        "plain": make,
        "jit": nnx.jit(make),
        "torch": lambda: in_torch(jaxinit.describe(make)),
        "kernel_init": lambda key: make(
            key, kernel_init=jaxinit.lecun_normal(), bias_init=jaxinit.zeros
        ),
    }


def with_jax(name):
    def many(key):
        return [jax.random.normal(k, (64, 64)) for k in jax.random.split(key, 2000)]

    def two_layers(key):
        first, second = jax.random.split(key)
        shapes = {"w1": (first, (784, 128)), "w2": (second, (128, 10))}
        return {name: 0.01 * jax.random.normal(*each) for name, each in shapes.items()}

    make = {"2,000 draws": many, "Two layers": two_layers}[name]
    return {"jaxinit": lambda key: jaxinit.init(make, key), "plain": make}


def in_torch(parameters):
    """A function that builds PyTorch layers with the same parameters."""
    import torch

    def layer(p):
        if p.role == "embedding":
            return torch.nn.Embedding(*p.layer_shape)
        if p.role == "scale":
            return torch.nn.LayerNorm(p.layer_shape)
        return torch.nn.Linear(p.kernel_area * p.inputs // p.groups, p.outputs * p.layout.gates)

    weights = [
        p for p in parameters if p.role in ("kernel", "recurrent_kernel", "embedding", "scale")
    ]

    def build(_):
        with torch.device("cuda" if ON_GPU else "cpu"):
            layers = [layer(p) for p in weights for _ in range(p.copies)]
        if ON_GPU:
            torch.cuda.synchronize()
        del layers

    return build


def peak_bytes():
    if ON_GPU:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    # Linux's own record: `getrusage` would start from the parent process's peak.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(api, name, way):
    init = {"linen": with_linen, "nnx": with_nnx, "JAX": with_jax}[api](name)[way]
    init, (key, other) = init() if way == "torch" else init, map(jax.random.key, range(2))
    events, results = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    before = peak_bytes()
    time = seconds(lambda: results.append(init(key)) or results)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(results.pop()))
    first, extra = len(events), peak_bytes() - before - size
    again = seconds(lambda: init(other)) if way == "jaxinit" or api == "JAX" else None
    compiled = [
        sum("backend_compile" in e for e in part) for part in (events[:first], events[first:])
    ]
    return {"time": time, "again": again, "size": size, "extra": extra, "compiled": compiled}


def compare(api, name, ways):
    """For each way, its median time and its last run."""

    def fresh(way):
        command = [sys.executable, "-m", "benchmarks.models", api, name, way]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    # A peer that is several times slower needs no second opinion.
    runs = [[fresh(way) for _ in range(1 if way in ("jit", "torch") else ROUNDS)] for way in ways]
    return [statistics.median(r["time"] for r in way) for way in runs], [way[-1] for way in runs]


def whole_model(api, name):
    (ours, plain, jitted, torch), (last, *_) = compare(
        api, name, ("jaxinit", "plain", "jit", "torch")
    )
    return (
        name, api, f"{ours:.2f}", f"{plain:.2f}", f"{jitted:.2f}", times(min(plain, jitted), ours),
        f"{torch:.2f}", " / ".join(map(str, last["compiled"])),
        f"{last['size'] / 1e6:.0f} + {last['extra'] / 1e6:.0f}",
    )  # fmt: skip


def constructor(name):
    (ours, plain), _ = compare("nnx", name, ("kernel_init", "plain"))
    return name, f"{ours:.2f}", f"{plain:.2f}", times(plain, ours)


def plain_jax(name):
    (ours, plain), runs = compare("JAX", name, ("jaxinit", "plain"))
    again = " / ".join(f"{run['again']:.3f}" for run in runs)
    return name, f"{ours:.2f}", f"{plain:.2f}", times(plain, ours), runs[0]["compiled"][0], again


def main():
    from benchmarks.nnx_networks import NETWORKS

    cases = [(api, name) for api in ("linen", "nnx") for name in NETWORKS]
    cases += [("linen", "7B, bfloat16")] * ON_GPU
    header = (
        "Model", "API", "`jaxinit.init` s", "Plain s", "Jitted s", "Speed-up on the better",
        "PyTorch s", "Compilations, first / second call", "Peak MB, weights + other",
    )  # fmt: skip
    table("Whole models, cold", header, (whole_model(*case) for case in cases))
    header = "Model", "jaxinit's initializers s", "JAX's s", "Speed-up"
    table("A plain nnx constructor, cold", header, map(constructor, ("ResNet-50", "40 shapes")))
    header = (
        "Function",
        "`jaxinit.init` s",
        "Direct s",
        "Speed-up",
        "Compilations",
        "Second call s, both",
    )
    table("Plain JAX, cold", header, map(plain_jax, ("2,000 draws", "Two layers")))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
