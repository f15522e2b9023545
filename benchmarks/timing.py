"""Timing side by side."""

import statistics
import time

import jax

ON_GPU = jax.default_backend() == "gpu"


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def warm(*functions, budget=1.0, rounds=5):
    """Each function's median time, from two blocks of calls.

    Not in turns: a call pays for freeing the memory of the one before it.
    """

    def block(function):
        seconds(function)
        samples, end = [], time.perf_counter() + budget / len(functions) / 2
        while len(samples) < rounds / 2 or time.perf_counter() < end:
            samples.append(seconds(function))
        return samples

    first, second = ([block(function) for function in functions] for _ in range(2))
    return [statistics.median(a + b) for a, b in zip(first, second, strict=True)]


def cold(*functions, rounds=3):
    """Each function's median time with JAX's caches empty: tracing, compiling and one run."""

    def once(function):
        jax.clear_caches()
        return seconds(function)

    samples = [[once(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def in_torch(fill, shape, dtype):
    """A function that allocates a tensor and fills it, as a JAX initializer does."""
    import torch

    def run():
        fill(torch.empty(shape, dtype=getattr(torch, dtype), device="cuda" if ON_GPU else "cpu"))
        if ON_GPU:
            torch.cuda.synchronize()

    return run


def ms(time):
    return f"{time * 1e3:.0f}" if time >= 0.1 else f"{time * 1e3:.3g}"


def times(theirs, ours):
    return f"{theirs / ours:.1f}×" if theirs > 0.95 * ours else f"{theirs / ours:.2f}×"


def table(title, header, rows):
    print(f"### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
