"""Explicit meshes, seen as automatic ones for a model that cannot be initialized on them.

Linen constrains a boxed parameter as soon as it is made. On an explicit mesh that is an assertion,
which fails. On the same devices with automatic axes it is a request.
"""

import logging
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxinit._base.compat import at_top_level
from jaxinit._base.objects import map_in_order
from jaxinit._base.types import Leaf, PyTree

logger = logging.getLogger("jaxinit")
_Result = TypeVar("_Result")


def on_any_mesh(
    run: Callable[..., _Result],
    *arguments: PyTree,
    back: Callable[[_Result, Callable[[Leaf], Leaf]], _Result],
) -> _Result:
    """Call `run`, again on automatic axes if need be. `back` then relabels the result's arrays."""
    try:
        return run(*arguments)
    except Exception as error:
        is_about_axes = (
            "acts as an assert" in str(error) or type(error).__name__ == "ShardingTypeError"
        )
        if not (
            is_about_axes and at_top_level() and jax.sharding.get_abstract_mesh().explicit_axes
        ):
            raise
    logger.info(
        "The model runs again on automatic axes, because its shardings clash on explicit ones."
    )
    explicit = jax.sharding.get_mesh()
    auto = Mesh(explicit.devices, explicit.axis_names, (AxisType.Auto,) * len(explicit.axis_names))
    relabelled = map_in_order(lambda leaf: _moved(leaf, explicit, auto), arguments, share=True)
    with jax.set_mesh(auto):
        result = run(*relabelled)
    return back(result, lambda leaf: _moved(leaf, auto, explicit))


def _moved(value: Leaf, source: Mesh, target: Mesh) -> Leaf:
    """Relabel a sharding, an array or a shape that is on `source`. No data moves."""
    sharding = value if isinstance(value, NamedSharding) else getattr(value, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh != source:
        return value
    relabelled = sharding.update(mesh=target)
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(sharding=relabelled)
    if value is sharding:
        return relabelled
    # Unlike device_put, this works for keys that span several hosts.
    shards = [shard.data for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, relabelled, shards)
