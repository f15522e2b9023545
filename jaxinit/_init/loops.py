"""Inside a user's `jit`: equal jobs in one loop, so that XLA compiles their sampler once."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.types import Leaf, PyTree
from jaxinit._sampling.bits import is_default_threefry
from jaxinit._sampling.rounding import namespace
from jaxinit._sampling.running import Job

_LEAST_TEMPORARY_BYTES = 256 << 20


def traced_together(jobs: Sequence[Job], groups: Iterable[list[int]]) -> list[PyTree]:
    """Return each job's result. `groups` lists the positions of jobs with equal programs."""
    kinds = [
        (g, jax.tree.leaves(jax.eval_shape(jobs[g[0]].function, *jobs[g[0]].arguments)))
        for g in groups
    ]
    sizes = [sum(x.size * x.dtype.itemsize for x in made) for _, made in kinds]
    total = sum(size * len(group) for size, (group, _) in zip(sizes, kinds, strict=True))
    room = max(total // 10, _LEAST_TEMPORARY_BYTES) // 2  # for a loop's stack, and a copy of it

    results: dict[int, PyTree] = {}
    for size, (group, made) in zip(sizes, kinds, strict=True):
        only_keys = all(is_default_threefry(x) for x in made)
        most = len(group) if only_keys else room // max(size, 1) if _is_draw(jobs[group[0]]) else 1
        count = -(-len(group) // max(most, 1))
        for part in (group[i::count] for i in range(count)):
            run = functools.partial(_together, [jobs[position] for position in part], only_keys)
            is_large = len(part) > 1 and not only_keys and total > room
            results.update(zip(part, _apart(run) if is_large else run(), strict=True))
    return [results[position] for position in range(len(jobs))]


def _together(jobs: Sequence[Job], at_once: bool) -> list[PyTree]:
    if len(jobs) == 1:
        return [jobs[0].run()]
    run, stacks = _over_stacks(jobs)
    at_once = at_once or not stacks
    stacked = jax.vmap(run, axis_size=len(jobs))(stacks) if at_once else lax.map(run, stacks)
    steps = (functools.partial(lax.index_in_dim, index=i, keepdims=False) for i in range(len(jobs)))
    return [jax.tree.map(step, stacked) for step in steps]


def _apart(run: Callable[[], PyTree]) -> PyTree:
    """Run in a branch, whose temporaries end with it. XLA would hold every loop's stack at once."""
    traced = jax.jit(run)
    blank = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(traced))
    return lax.cond(lax.optimization_barrier(True), traced, blank)


def _is_draw(job: Job) -> bool:
    """Whether it reads only keys and a few numbers, which are cheap to stack."""
    given = jax.tree.leaves(job.arguments)
    has_key = any(is_key_dtype(x.dtype) or x.dtype == np.uint32 for x in map(jax.typeof, given))
    return has_key and all(np.size(x) <= 64 for x in given)


def _over_stacks(
    jobs: Sequence[Job],
) -> tuple[Callable[[dict[int, Array]], PyTree], dict[int, Array]]:
    """The jobs' function of the arguments in which they differ, and those arguments stacked."""
    first, structure = jax.tree.flatten(jobs[0].arguments)
    stacks: dict[int, Leaf] = {}
    for position, each in enumerate(
        zip(*(jax.tree.leaves(job.arguments) for job in jobs), strict=True)
    ):
        xp = namespace(*each)
        if not all(
            x is each[0] or (xp is np and np.asarray(x).tobytes() == np.asarray(each[0]).tobytes())
            for x in each
        ):
            stacks[position] = (
                jnp.stack(each) if xp is jnp else np.stack(each).astype(jax.typeof(each[0]).dtype)
            )

    def run(own: dict[int, Array]) -> PyTree:
        return jobs[0].function(
            *jax.tree.unflatten(structure, [own.get(i, x) for i, x in enumerate(first)])
        )

    return run, stacks
