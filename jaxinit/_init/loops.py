"""Inside a user's `jit`: many jobs as one, so that XLA compiles their sampler once.

Equal jobs run in a loop. Jobs in chunks, whatever their shapes, are rows of one array.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.arguments import is_key_dtype, is_static
from jaxinit._base.types import Leaf, PyTree, Shape
from jaxinit._sampling.bits import is_default_threefry
from jaxinit._sampling.chunks import Span
from jaxinit._sampling.rounding import namespace
from jaxinit._sampling.running import Job

_LEAST_TEMPORARY_BYTES = 256 * 10**6
_ROW = 2**12  # entries


def traced_together(jobs: Sequence[Job], groups: Sequence[list[int]]) -> list[PyTree]:
    """Return each job's result. `groups` lists the positions of jobs with equal programs."""
    kinds = [jax.tree.leaves(jax.eval_shape(_sample(jobs[group[0]]).run)) for group in groups]
    sizes = {
        position: _rows(jobs[position]) * sum(map(_bytes, made))
        for group, made in zip(groups, kinds, strict=True)
        for position in group
    }
    total = sum(sizes.values())
    room = max(total // 10, _LEAST_TEMPORARY_BYTES) // 2  # for a stack, and a copy of it

    results: dict[int, PyTree] = {}
    for group, made in zip(groups, kinds, strict=True):
        only_keys = all(is_default_threefry(x) for x in made)
        if only_keys:
            parts = [group]
        elif _is_draw(jobs[group[0]]) and all(map(_bytes, made)):
            parts = _evenly(group, sizes, room)
        else:
            parts = [[position] for position in group]
        rows = max(sum(_rows(jobs[i]) for i in part) * (len(part) > 1) for part in parts)
        for part in parts:
            run = functools.partial(_together, [jobs[i] for i in part], only_keys, rows)
            is_large = len(part) > 1 and not only_keys and total > room
            results.update(zip(part, _apart(run) if is_large else run(), strict=True))
    return [results[position] for position in range(len(jobs))]


def _bytes(array: Leaf) -> int:
    """A symbolic size counts as nothing."""
    return array.size * array.dtype.itemsize if is_static(array.shape) else 0


def _rows(job: Job) -> int:
    return 1 if job.shape is None else -(-math.prod(job.shape) // _ROW)


def _sample(job: Job) -> Job:
    """The job, or one row of it."""
    return job if job.shape is None else job._replace(shape=(_ROW,), chunk=(_ROW,))


def _evenly(group: list[int], sizes: Mapping[int, int], most: int) -> list[list[int]]:
    """Few parts of about one size, none above `most` unless it is a single job."""
    fitting = sorted((i for i in group if sizes[i] <= most), key=lambda i: -sizes[i])
    count = max(math.ceil(sum(map(sizes.__getitem__, fitting)) / most), 1)
    while any(sum(map(sizes.__getitem__, fitting[i::count])) > most for i in range(count)):
        count += 1
    parts = [sorted(fitting[i::count]) for i in range(count) if fitting]
    return parts + [[i] for i in group if sizes[i] > most]


def _together(jobs: Sequence[Job], at_once: bool, rows: int) -> list[PyTree]:
    first = jobs[0]
    if len(jobs) == 1:
        return [first._replace(chunk=first.shape).run()]
    stacks = _stacks(jobs)
    if first.shape is not None:
        shapes = tuple(job.shape for job in jobs)
        return _packed(first.function, first.arguments, stacks, shapes, rows)
    run = functools.partial(_call, first.function, first.arguments)
    at_once = at_once or not stacks
    stacked = jax.vmap(run, axis_size=len(jobs))(stacks) if at_once else lax.map(run, stacks)
    steps = (functools.partial(lax.index_in_dim, index=i, keepdims=False) for i in range(len(jobs)))
    return [jax.tree.map(step, stacked) for step in steps]


@jax.jit(static_argnums=(0, 3, 4))
def _packed(
    function: Callable[..., Array], arguments: PyTree, stacks: dict[int, Array],
    shapes: tuple[Shape, ...], rows: int,
) -> list[Array]:  # fmt: skip
    """Draw all shapes in one kernel. With as many `rows`, another call reuses that kernel."""
    sizes = list(map(math.prod, shapes))
    starts = [np.arange(0, size, _ROW, dtype=np.uint32) for size in sizes]
    counts = list(map(len, starts))
    owners = np.resize(np.repeat(range(len(shapes)), counts), rows)

    def row(own: dict[int, Array], start: Leaf) -> Array:
        return _call(function, arguments, own, Span(start, (_ROW,)))

    by_row = jax.tree.map(lambda stack: lax.optimization_barrier(stack[owners]), stacks)
    # Apart, or XLA would copy the sampler into each slice.
    whole = _apart(lambda: jax.vmap(row)(by_row, np.resize(np.concatenate(starts), rows)).ravel())
    offsets = itertools.accumulate((_ROW * count for count in counts), initial=0)
    return [
        lax.slice_in_dim(whole, offset, offset + size).reshape(shape)
        for offset, size, shape in zip(offsets, sizes, shapes, strict=False)
    ]


def _apart(run: Callable[[], PyTree]) -> PyTree:
    """Run in a branch, whose temporaries end with it. XLA would hold every loop's stack at once."""
    traced = jax.jit(run)
    blank = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(traced))
    return lax.cond(lax.optimization_barrier(True), traced, blank)


def _is_draw(job: Job) -> bool:
    """Whether it reads only keys and a few numbers, which are cheap to stack."""
    given = jax.tree.leaves(job.arguments)
    has_key = any(is_key_dtype(x.dtype) or x.dtype == np.uint32 for x in map(jax.typeof, given))
    return has_key and all(is_static(np.shape(x)) and np.size(x) <= 64 for x in given)


def _stacks(jobs: Sequence[Job]) -> dict[int, Array]:
    """The leaves of the arguments in which the jobs differ, stacked, by position."""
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
    return stacks


def _call(
    function: Callable[..., PyTree], arguments: PyTree, own: dict[int, Array], *rest: Span
) -> PyTree:
    """Call with one entry of each stack in the place of those arguments."""
    leaves, structure = jax.tree.flatten(arguments)
    return function(
        *jax.tree.unflatten(structure, [own.get(i, x) for i, x in enumerate(leaves)]), *rest
    )
