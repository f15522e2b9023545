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

WAYS = ("jaxinit", "plain", "jit")
ROUNDS = 3


def initializer(api, name, way):
    """A function from a key to the model's state."""
    if api == "linen":
        from benchmarks.linen_networks import NETWORKS

        model, x = NETWORKS[name]
        ways = (lambda key, x: jaxinit.init(model, key, x)), model.init, jax.jit(model.init)
        return lambda key: ways[WAYS.index(way)](key, x)
    from flax import nnx

    from benchmarks.nnx_networks import NETWORKS

    def make(key):
        return NETWORKS[name](nnx.Rngs(key))

    return (lambda key: jaxinit.init(make, key), make, nnx.jit(make))[WAYS.index(way)]


def peak_bytes():
    if ON_GPU:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    # Linux's own record: `getrusage` would start from the parent process's peak.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(api, name, way):
    init, (key, other) = initializer(api, name, way), (jax.random.key(i) for i in range(2))
    events, results = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    before = peak_bytes()
    time = seconds(lambda: results.append(init(key)) or results)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(results.pop()))
    first, extra = len(events), peak_bytes() - before - size
    if way == "jaxinit":
        init(other)
    compiled = [
        sum("backend_compile" in e for e in part) for part in (events[:first], events[first:])
    ]
    return {"time": time, "size": size, "extra": extra, "compiled": compiled}


def fresh(*arguments):
    command = [sys.executable, "-m", "benchmarks.models", *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def row(api, name):
    runs = [[fresh(api, name, way) for way in WAYS] for _ in range(ROUNDS)]
    ours, plain, jitted = (
        statistics.median(r["time"] for r in way) for way in zip(*runs, strict=True)
    )
    last = runs[-1][0]
    return (
        name, api, f"{ours:.2f}", f"{plain:.2f}", f"{jitted:.2f}", times(min(plain, jitted), ours),
        " / ".join(map(str, last["compiled"])),
        f"{last['size'] / 1e6:.0f} + {last['extra'] / 1e6:.0f}",
    )  # fmt: skip


def main():
    from benchmarks.nnx_networks import NETWORKS

    cases = [(api, name) for api in ("linen", "nnx") for name in NETWORKS]
    cases += [("linen", "7B, bfloat16")] * ON_GPU
    header = (
        "Model", "API", "`jaxinit.init` s", "Plain s", "Jitted s", "Speed-up on the better",
        "Compilations, first / second call", "Peak MB, weights + other",
    )  # fmt: skip
    table("Whole models, cold", header, (row(*case) for case in cases))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
