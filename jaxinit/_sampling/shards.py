"""Making each device compute only its own shard."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxinit._base.compat import is_traced
from jaxinit._base.types import Leaf, Placement


def checked(sharding: object) -> Sharding | PartitionSpec:
    """Return a user's `out_sharding` as a spec on the current mesh, or with devices of its own."""
    if not isinstance(sharding, Sharding | PartitionSpec):
        raise TypeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec, got {sharding!r}."
        )
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        sharding = sharding.spec
    if isinstance(sharding, PartitionSpec) and jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            f"out_sharding={sharding} needs a mesh. Call under jax.set_mesh(mesh), "
            "or pass NamedSharding(mesh, spec)."
        )
    return sharding


def _on_explicit_mesh(sharding: Placement) -> NamedSharding | None:
    if isinstance(sharding, PartitionSpec):
        sharding = NamedSharding(jax.sharding.get_abstract_mesh(), sharding)
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes else None


def is_typed(sharding: Placement) -> bool:
    """Whether a result's type says all of this sharding, so that `jit` need not be told."""
    named, current = _on_explicit_mesh(sharding), jax.sharding.get_abstract_mesh()
    if named is None or named.memory_kind not in (None, "device"):
        return False
    return current.are_all_axes_explicit and named.mesh.abstract_mesh == current


def in_shards(
    function: Callable[..., Sequence[Array]], shardings: Sequence[Placement]
) -> Callable[..., Sequence[Array]]:
    """Make a function's results sharded in their types too, where they are on an explicit mesh.

    There each step would be pinned as replicated. With the axes made automatic, a result's
    sharding flows back to the counters, and each device draws only its own shard.
    """
    named = list(map(_on_explicit_mesh, shardings))
    if not any(named):
        return function
    mesh = next(filter(None, named)).mesh
    specs = [each.spec if each else PartitionSpec() for each in named]
    split = [PartitionSpec(*spec.partitions) for spec in specs]

    def typed(spec: PartitionSpec) -> NamedSharding:
        names = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        explicit = (tuple(n for n in each if n in mesh.explicit_axes) for each in names)
        return NamedSharding(mesh, PartitionSpec(*explicit))

    automatic = jax.sharding.auto_axes(
        lambda *arguments: jax.lax.with_sharding_constraint(list(function(*arguments)), split),
        axes=mesh.explicit_axes,
        out_sharding=list(map(typed, split)),
    )
    return lambda *arguments: [
        jax.sharding.reshard(x, NamedSharding(mesh, spec)) if spec.reduced or spec.unreduced else x
        for x, spec in zip(automatic(*arguments), specs, strict=True)
    ]


def within_reach(operand: Leaf, sharding: Placement) -> Leaf:
    """The operand, moved if it is committed to other devices than a result with this sharding."""
    if not isinstance(sharding, Sharding) or is_traced(operand):
        return operand
    if (
        not getattr(operand, "committed", False)
        or operand.sharding.device_set == sharding.device_set
    ):
        return operand
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.device_put(operand, sharding)
