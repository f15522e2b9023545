"""Running planned draws, each with its own key and with the sharding of what it replaces."""

import functools
import hashlib
import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.compat import Var, at_top_level, is_traced
from jaxinit._base.types import Leaf, Placement, PyTree
from jaxinit._frameworks.pytree import Model, path_names
from jaxinit._init.accelerator.cut import pin
from jaxinit._init.deferral import Deferred
from jaxinit._init.loading import loaded
from jaxinit._init.planning import Plan
from jaxinit._init.promises import Promise
from jaxinit._init.runner import Runner
from jaxinit._rules.plan import Draw
from jaxinit._sampling import keys
from jaxinit._sampling.bits import is_default_threefry
from jaxinit._sampling.chunks import LARGE, has_chunks, may_share
from jaxinit._sampling.program import typed_key
from jaxinit._sampling.rounding import wide
from jaxinit._sampling.running import (
    DirectCall,
    Job,
    own_job,
    shared_job,
    takes_programs,
    without_compiler,
)

logger = logging.getLogger("jaxinit")


def params_key(key: PyTree) -> Array:
    """The key of a scheme's draws, from a key or from a dict of them."""
    if isinstance(key, Mapping):
        if "params" not in key:
            raise ValueError(f"key needs a 'params' entry, got {list(key)}.")
        key = key["params"]
    return typed_key(key)


@jax.jit
def _fold_in_words(key: Array, words: Array) -> Array:
    return lax.scan(lambda key, word: (jax.random.fold_in(key, word), None), key, words)[0]


def _path_words(seed: str) -> np.ndarray:
    # 64 bits of the path: with 32, two of 10,000 parameters would share a key 1% of the time.
    return np.frombuffer(hashlib.sha256(seed.encode()).digest(), "<u4", count=2)


def kin_of(model: Model) -> Callable[[int | None], Hashable]:
    """Which leaves may share a loop inside `jit`, by index.

    A loop's results lie alike, and the user's `out_shardings` cannot be seen from inside. Those go
    by names, so with several devices a loop holds only leaves whose last two names are the same.
    """
    if at_top_level() or jax.device_count() == 1:
        return lambda _: None
    paths = [path_names(keys) for keys, _ in jax.tree.leaves_with_path(model.as_state(model.value))]
    names = [tuple(name for name in path if name != "value")[-2:] for path in paths]
    return lambda index: None if index is None else names[index]


def placement(leaf: Leaf) -> Placement:
    """The sharding that a leaf's replacement must have, or None if it is free."""
    if not is_traced(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding if getattr(leaf, "committed", False) else None
    sharding = jax.typeof(leaf).sharding if is_traced(leaf) else leaf.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        return sharding.spec if has_mesh and any(sharding.spec.partitions) else None
    return sharding


def own_placement(leaf: Leaf) -> Placement:
    """Where the model itself would have put a leaf."""
    if not isinstance(leaf, Deferred):
        return placement(leaf)
    if (pinned := pin_of(leaf.promise)) or not leaf.promise.placed or not at_top_level():
        return pinned or placement(leaf)
    if jax.sharding.get_abstract_mesh().are_all_axes_explicit:
        return placement(leaf)
    logger.info("A parameter that the scheme replaces is computed too, to learn its sharding.")
    return placement(leaf.full_lower())


def pin_of(promise: Promise) -> Placement:
    if promise.operation is None:
        return None
    equation = promise.operation.equation
    return pin(equation, equation.outvars.index(cast(Var, promise.atom)))


def _noted(draw: Draw, key: Leaf, where: Placement) -> Array:
    if draw.program.random:
        key = functools.reduce(jax.random.fold_in, _path_words(draw.seed), key)
    return DirectCall(draw.program)(key, where)


def _draw_all(
    model: Model,
    draws: Sequence[Draw],
    key: Array | None,
    placed: Callable[[int], Placement],
    runner: Runner,
) -> dict[int, Array]:
    """Return the new leaves by their index."""
    if takes_programs():  # an `init` around this call runs them with its own
        return {d.parameter.index: _noted(d, key, placed(d.parameter.index)) for d in draws}
    random = [draw for draw in draws if draw.program.random]
    paths = np.array([_path_words(draw.seed) for draw in random], np.uint32).reshape(-1, 2)
    top_level = at_top_level()
    words = keys.words_of(key) if random and top_level else None
    if words is not None:
        derived = list(keys.fold_in(keys.fold_in(words, paths[:, 0]), paths[:, 1]))
    else:
        derived = runner.run([Job(_fold_in_words, (key, path)) for path in paths])
    own_key: dict[int, Leaf] = {id(draw): each for draw, each in zip(random, derived, strict=True)}
    kin = kin_of(model)

    is_unplaced = not any(placed(draw.parameter.index) for draw in draws)
    has_words = words is not None if top_level else bool(random) and is_default_threefry(key)
    leaves, jobs = {}, {}
    for draw in draws:
        program, index = draw.program, draw.parameter.index
        own: Leaf = own_key.get(id(draw))
        is_plain = program.is_elementwise and is_unplaced and may_share(*program.operands)
        if is_plain and top_level and not program.random and math.prod(program.shape) < LARGE:
            leaves[index] = without_compiler(program)
        elif is_plain and program.random and has_words and has_chunks(program.shape):
            jobs[index] = shared_job(program, own if top_level else jax.random.key_data(own))
        else:
            own = keys.as_key(own) if isinstance(own, np.ndarray) else own
            jobs[index] = own_job(program, own, placed(index))._replace(kin=kin(index))
    return leaves | dict(zip(jobs, runner.run(list(jobs.values())), strict=True))


def new_leaves(
    model: Model, plan: Plan, key: Array | None, placed: Callable[[int], Placement], runner: Runner
) -> dict[int, Array]:
    """All that a plan draws, loads or derives, by index."""
    leaves = _with_norms(plan, _draw_all(model, plan.draws, key, placed, runner), model.leaves)
    for index, load in plan.loads.items():
        leaves[index] = loaded(
            load,
            model.leaves[index],
            placed(index),
            lambda path: _fold_in_words(key, _path_words(path)),
        )
    return leaves


def _with_norms(plan: Plan, drawn: Mapping[int, Array], old: Sequence[Leaf]) -> dict[int, Array]:
    """The draws, and the scales that make each weight norm use its new kernel as it is."""
    leaves = dict(drawn)
    for scale, kernel in plan.norms:
        assert scale.normalizes is not None
        norm = _norm(drawn[kernel.index], old[scale.index], scale.normalizes[1])
        where = placement(old[scale.index])
        leaves[scale.index] = norm if where is None else jax.device_put(norm, where)
    return leaves


@jax.jit(static_argnums=2)
def _norm(kernel: Array, scale: Array, kept: tuple[int, ...]) -> Array:
    squares = abs(jnp.moveaxis(kernel, kept, range(len(kept))).astype(wide(kernel.dtype))) ** 2
    norm = jnp.sqrt(squares.sum(range(len(kept), kernel.ndim))).reshape(scale.shape)
    return jnp.where(norm == 0, scale, norm.astype(scale.dtype))


def redrawn(model: Model, plan: Plan, key: Array | None) -> dict[int, Array]:
    """A plan's leaves, each sharded as the one that it replaces."""
    with Runner() as runner:
        return new_leaves(model, plan, key, lambda i: own_placement(model.leaves[i]), runner)
