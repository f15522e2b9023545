"""Many jitted calls, with each distinct program compiled once and in parallel."""

import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jaxinit._base.compat import at_top_level, is_jit_disabled
from jaxinit._base.types import PyTree
from jaxinit._init.loops import traced_together
from jaxinit._sampling.chunks import chunk_shapes, is_committed
from jaxinit._sampling.running import Job

PROGRESS_DELAY, PROGRESS_INTERVAL = 2.0, 0.1  # seconds


def _signature(job: Job) -> tuple[object, ...]:
    leaves, structure = jax.tree.flatten(job.arguments)
    kinds = tuple(
        (jax.typeof(leaf), leaf.sharding if is_committed(leaf) else None) for leaf in leaves
    )
    return job.function, structure, kinds, job.kin


def _alike(jobs: Sequence[Job]) -> dict[Hashable, list[int]]:
    """The positions of the jobs that run one program, or one kernel in chunks of any shape."""
    groups = defaultdict[Hashable, list[int]](list)
    for position, job in enumerate(jobs):
        groups[_signature(job)].append(position)
    return groups


def _with_programs(jobs: Sequence[Job]) -> list[tuple[Job, Hashable]]:
    """Each job with the shape of its chunks, and the name of the program that it runs."""
    planned = {}
    for signature, group in _alike(jobs).items():
        shapes = [shape for position in group if (shape := jobs[position].shape) is not None]
        for position, chunk in itertools.zip_longest(group, chunk_shapes(shapes)):
            planned[position] = jobs[position]._replace(chunk=chunk), (signature, chunk)
    return [planned[position] for position in range(len(jobs))]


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
        if is_jit_disabled():
            return [job.run() for job in jobs]
        if not at_top_level():
            return traced_together(jobs, list(_alike(jobs).values()))
        planned = _with_programs(jobs)
        if self._bar is not None:
            self._bar.total += len(jobs)
        samples = {program: job for job, program in planned}
        if len(samples) > 1:  # for one, `jit`'s own cache is the quicker way
            for program, job in samples.items():
                self._compile(job.first_step(), program)
        results = []
        for job, program in planned:
            compiling = self._compiled.get(program)
            results.append(job.run(compiling.result() if compiling else None))
            if self._bar is not None:
                jax.block_until_ready(results[-1])
                self._bar.update()
        return results

    def _compile(self, job: Job, program: Hashable) -> None:
        if program not in self._compiled:
            # Lowering reads this thread's mesh and settings. Compiling releases the interpreter.
            lowered = job.function.lower(*job.arguments)
            self._compiled[program] = self._pool.submit(lowered.compile)
            if self._bar is not None:
                self._bar.update(0)
