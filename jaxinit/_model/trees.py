"""A model as a flat list of leaves, whichever library made it."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxinit._sampling.rounding import is_traced


def is_linen(model: Any) -> bool:
    """Whether this is a linen module. If linen is not loaded it cannot be one."""
    return isinstance(model, getattr(sys.modules.get("flax.linen"), "Module", ()))


def nnx_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return (nnx.Pytree, nnx.Variable) if nnx else ()


def holds_nnx(model: Any) -> bool:
    """Whether this is an nnx object, or a pytree with one inside."""
    types = nnx_types()
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, types))
    return any(isinstance(leaf, types) for leaf in leaves)


def substituted(value: Any, kinds: tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """Replace some kinds of leaf in a user's arguments, and disturb nothing else.

    Unlike `jax.tree.map`, this keeps a dict's order, which may be the order of a model's layers,
    and does not copy an nnx object, whose state the model may advance.
    """
    if isinstance(value, kinds):
        return replace(value)
    if type(value) in (dict, list, tuple):
        old = list(value.values() if type(value) is dict else value)
        new = [substituted(item, kinds, replace) for item in old]
        if all(map(operator.is_, new, old)):
            return value
        return type(value)(zip(value, new, strict=True) if type(value) is dict else new)
    types = nnx_types()
    leaves, structure = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, types))
    if not any(isinstance(leaf, kinds) for leaf in leaves):
        return value
    return jax.tree.unflatten(structure, substituted(leaves, kinds, replace))


@dataclasses.dataclass(frozen=True)
class Flat:
    """A model's leaves, with a tied weight listed once, and the way back."""

    leaves: list[Any]
    structure: Any
    merge: Callable[[Any], Any]

    @classmethod
    def of(cls, model: Any) -> "Flat":
        if not holds_nnx(model):
            return cls(*jax.tree.flatten(model), lambda tree: tree)
        from flax import nnx

        graph, state = nnx.split(model, graph=True)
        return cls(*jax.tree.flatten(state), lambda state: nnx.merge(graph, state))

    def tree(self) -> Any:
        """The leaves as a plain pytree: for nnx, the model's state."""
        return self.structure.unflatten(self.leaves)

    def build(self) -> Any:
        """A new model."""
        return self.merge(self.tree())

    def updated(self, leaves: Mapping[int, Any]) -> "Flat":
        merged = [leaves.get(index, leaf) for index, leaf in enumerate(self.leaves)]
        return dataclasses.replace(self, leaves=merged)

    def outline(self) -> Any:
        """A new model with a `Slot` for each array."""
        return self.slotted().build()

    def slotted(self) -> "Flat":
        slots = {
            index: Slot(index, leaf.shape, leaf.dtype)
            for index, leaf in enumerate(self.leaves)
            if isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
        }
        return self.updated(slots)


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for the leaf at `index`."""

    index: int
    shape: tuple[int, ...]
    dtype: Any


def placement(leaf: Any) -> Any:
    """The sharding that a leaf's replacement must have, or None if it is free."""
    if not is_traced(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding if getattr(leaf, "committed", False) else None
    sharding: Any = jax.typeof(leaf).sharding if is_traced(leaf) else leaf.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding.spec if any(sharding.spec) else None
    return sharding


def path_names(keys: Any) -> tuple[str, ...]:
    """A pytree path as text. nnx's WeightNorm has tuples for keys."""
    names: list[str] = []
    for key in keys:
        parts = getattr(key, "key", None)
        simple = jax.tree_util.keystr((key,), simple=True)
        names.extend(map(str, parts) if isinstance(parts, tuple) else [simple])
    return tuple(names)
