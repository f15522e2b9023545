"""Explicit meshes, seen as automatic ones while a model is initialized.

On an explicit mesh an initializer's result is typed as replicated, so every device would draw all
of it before keeping a shard. On the same devices with automatic axes, each draws only its shard.
"""

from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxinit._sampling.program import at_top_level


def explicit_mesh() -> Mesh | None:
    """The current mesh, if it has explicit axes and may be swapped."""
    if at_top_level() and jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.sharding.get_mesh()
    return None


def automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def moved(value: Any, source: Mesh, target: Mesh) -> Any:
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
