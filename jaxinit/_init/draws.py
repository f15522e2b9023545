"""Running planned draws, each with its own key and with the sharding of what it replaces."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.compat import is_traced
from jaxinit._base.types import Leaf, Placement, PyTree
from jaxinit._frameworks.pytree import Model
from jaxinit._init.planning import Plan
from jaxinit._init.runner import Runner
from jaxinit._rules.plan import Draw
from jaxinit._sampling.program import prepare, typed_key
from jaxinit._sampling.rounding import wide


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


def _key_for(key: Array | None, seed: str) -> Array:
    # 64 bits of the path: with 32, two of 10,000 parameters would share a key 1% of the time.
    digest = hashlib.sha256(seed.encode()).digest()
    return _fold_in_words(key, np.frombuffer(digest, "<u4", count=2))


def placement(leaf: Leaf) -> Placement:
    """The sharding that a leaf's replacement must have, or None if it is free."""
    if not is_traced(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding if getattr(leaf, "committed", False) else None
    sharding = jax.typeof(leaf).sharding if is_traced(leaf) else leaf.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        return sharding.spec if has_mesh and any(sharding.spec.partitions) else None
    return sharding


def draw_all(
    draws: Sequence[Draw], key: Array | None, placed: Callable[[int], Placement], runner: Runner
) -> dict[int, Array]:
    """Return the new leaves by their index."""
    indices = [draw.parameter.index for draw in draws]
    jobs = [
        prepare(draw.program, _key_for(key, draw.seed) if draw.program.random else None, placed(i))
        for draw, i in zip(draws, indices, strict=True)
    ]
    return dict(zip(indices, runner.run(jobs), strict=True))


def with_norms(plan: Plan, drawn: Mapping[int, Array], old: Sequence[Leaf]) -> dict[int, Array]:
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
        drawn = draw_all(plan.draws, key, lambda index: placement(model.leaves[index]), runner)
    return with_norms(plan, drawn, model.leaves)
