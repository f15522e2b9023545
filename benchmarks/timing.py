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
    """Each function's median time. They take turns, so that a slow moment hits them all."""

    def turn(function):
        # Short calls repeat, or they would mostly measure the last function's threads winding down.
        samples = [seconds(function)]
        while samples[0] < 0.001 and sum(samples) < 0.005:
            samples.append(seconds(function))
        return statistics.median(samples)

    for function in functions:
        seconds(function)
    samples, end = [], time.perf_counter() + budget
    while len(samples) < rounds or time.perf_counter() < end:
        samples.append([turn(function) for function in functions])
    return [statistics.median(column) for column in zip(*samples, strict=True)]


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
