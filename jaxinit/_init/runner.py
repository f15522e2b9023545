"""Many jitted calls, with each distinct program compiled once and in parallel."""

import os
import sys
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jaxinit._base.compat import at_top_level, is_jit_disabled
from jaxinit._base.types import PyTree
from jaxinit._sampling.program import Job

PROGRESS_DELAY, PROGRESS_INTERVAL = 2.0, 0.1  # seconds


def _signature(job: Job) -> tuple[object, ...]:
    leaves, structure = jax.tree.flatten(job[1])
    kinds = tuple(
        (jax.typeof(leaf), leaf.sharding if getattr(leaf, "committed", False) else None)
        for leaf in leaves
    )
    return job[0], structure, kinds


class Runner:
    """A context that runs batches of jobs, and shows their progress to a person who waits."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Future[jax.stages.Compiled]] = {}
        self._pool = ThreadPoolExecutor(os.cpu_count())
        self._bar = None
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if watched and at_top_level():
            from tqdm import tqdm

            self._bar = tqdm(
                desc="jaxinit",
                total=0,
                unit="step",
                delay=PROGRESS_DELAY,
                mininterval=PROGRESS_INTERVAL,
                leave=False,
            )

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._bar is not None:
            self._bar.close()

    def run(self, jobs: Sequence[Job]) -> list[PyTree]:
        """Return each job's result. They run in order, which all hosts of a mesh must agree on."""
        if not at_top_level() or is_jit_disabled():
            return [function(*arguments) for function, arguments in jobs]
        if self._bar is not None:
            self._bar.total += len(jobs)
        executables = [self._compile(job) for job in jobs]
        results = []
        for executable, (_, arguments) in zip(executables, jobs, strict=True):
            results.append(executable.result()(*arguments))
            if self._bar is not None:
                jax.block_until_ready(results[-1])
                self._bar.update()
        return results

    def _compile(self, job: Job) -> Future[jax.stages.Compiled]:
        signature = _signature(job)
        if signature not in self._compiled:
            # Lowering reads this thread's mesh and settings. Compiling releases the interpreter.
            self._compiled[signature] = self._pool.submit(job[0].lower(*job[1]).compile)
            if self._bar is not None:
                self._bar.update(0)
        return self._compiled[signature]
