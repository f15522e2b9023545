"""Putting a checkpoint's arrays where the model's leaves lie."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.compat import at_top_level
from jaxinit._base.types import Leaf, Placement, Shape
from jaxinit._frameworks.pytree import Model, Variable
from jaxinit._init.accelerator.evaluate import placed_at
from jaxinit._initializers.normal import normal
from jaxinit._rules.checkpoint import Load, loads
from jaxinit._rules.rules import Pretrained, Rule, Step
from jaxinit._sampling.chunks import filled
from jaxinit._sampling.rounding import wide

_NEW_STD = math.sqrt(1e-5)  # of the old entries', as Hewitt has it


def planned_loads(
    model: Model, steps: Sequence[Step], given: Mapping[int, Step], parameters: Collection[int]
) -> dict[int, Load]:
    """What each checkpoint among the steps gives. `given` has the step that took each parameter."""
    found: dict[int, Load] = {}
    variables: list[Variable] = []
    for position, step in enumerate(steps):
        if not isinstance(step.preset, Pretrained):
            continue
        variables = variables or model.variables()
        earlier = [rule for rule in steps[:position] if isinstance(rule, Rule) and rule.path]

        def is_excused(path: str, step: Step = step, earlier: list[Rule] = earlier) -> bool:
            return not step.may_match(path) or any(rule.may_match(path) for rule in earlier)

        # The statistics of a layer whose parameters all start anew start anew with them.
        anew = [rule for rule in earlier if not rule.role and not rule.layer]
        state = {
            v.index: "/".join(v.path)
            for v in variables
            if v.index not in parameters and v.index not in found
        }
        wanted = {
            i
            for i, path in state.items()
            if step.may_match(path) and not any(r.may_match(path) for r in anew)
        }
        wanted |= {index for index, taker in given.items() if taker is step}
        found |= loads(step.preset.checkpoint, variables, model.leaves, wanted, is_excused)
    return found


def loaded(load: Load, like: Leaf, where: Placement, key: Callable[[str], Array]) -> Array:
    """The array for one leaf. Each device is sent only its shard, and nothing is compiled."""
    array = load.array
    if load.grown_axis is not None:
        array = _grown(array, like.shape, load.grown_axis, key(load.path))
    if not at_top_level():
        return placed_at(jnp.asarray(array).astype(like.dtype), where)
    if where is None and not jax.sharding.get_abstract_mesh().empty:
        where = PartitionSpec()
    if isinstance(where, PartitionSpec):
        where = NamedSharding(jax.sharding.get_mesh(), where)
    if is_key_dtype(like.dtype):
        return jax.device_put(array, where)
    if isinstance(array, Array) and not array.is_fully_addressable:
        return jax.device_put(array, where, may_alias=False).astype(like.dtype)
    # Copies, so that neither donating the result nor changing the checkpoint reaches the other.
    stored = np.asarray(array)
    if where is None:
        return filled(stored, like.shape, like.dtype)
    return jax.make_array_from_callback(
        like.shape, where, lambda at: np.array(stored[at], like.dtype)
    )


def _grown(array: Leaf, shape: Shape, axis: int, key: Array) -> Leaf:
    xp = np if at_top_level() else jnp
    old = xp.asarray(array)
    exact = old.astype(wide(old.dtype), copy=False)
    added = (*shape[:axis], shape[axis] - old.shape[axis], *shape[axis + 1 :])
    noise = xp.asarray(normal(_NEW_STD)(key, added)).astype(exact.dtype)
    new = exact.mean(axis, keepdims=True) + exact.std(axis, keepdims=True) * noise
    return xp.concatenate([exact, new], axis)
