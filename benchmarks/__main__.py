"""Print the benchmark tables as Markdown."""

import argparse
import importlib
import os
import platform
from importlib.metadata import version

import jax

SUITES = ("tensors", "sweep", "models", "schemes", "layers")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    suites = parser.parse_args().suites
    # The models run in processes of their own, which need the GPU's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "torch"))
    device = jax.devices()[0].device_kind
    print(f"{device}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}\n")
    for suite in suites:
        importlib.import_module(f"benchmarks.{suite}").main()


if __name__ == "__main__":
    main()
