"""Changing some arrays in a user's objects, and nothing else about them.

`jax.tree.map` and `nnx.merge` sort dicts, whose order may be the order of a model's layers, and
leave methods and closures bound to the old objects.
"""

import copy
import functools
import gc
import operator
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxinit._base.compat import Tracer
from jaxinit._base.types import Leaf, PyTree

_OPAQUE = (
    type, types.ModuleType, types.CodeType, types.FrameType, types.GeneratorType, jax.Array,
    Tracer, np.ndarray, str, int, float,
)  # fmt: skip


def children(node: PyTree) -> tuple[list[tuple[object, PyTree]], jax.tree_util.PyTreeDef] | None:
    """One level of a pytree, with each child's key, or None for a leaf."""
    if not jax.tree_util.is_tree_node(type(node)):
        return None
    root = iter([False])
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(root, True))
    return [(key, child) for (key,), child in pairs], structure


def map_in_order(change: Callable[[Leaf], Leaf], tree: PyTree, *, share: bool = False) -> PyTree:
    """`jax.tree.map` that keeps each dict's order and, if `share`, each unchanged node itself."""
    if (level := children(tree)) is None:
        return change(tree)
    old = [child for _, child in level[0]]
    new = [map_in_order(change, child, share=share) for child in old]
    if share and all(map(operator.is_, new, old)):
        return tree
    made = level[1].unflatten(new)
    if type(made) in (dict, defaultdict):
        for key in tree:
            made[key] = made.pop(key)
    return made


def _referents(item: object) -> list[object]:
    if isinstance(item, types.FunctionType):  # not its globals
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item)]
    return [] if isinstance(item, _OPAQUE) else gc.get_referents(item)


def survey(root: object, wanted: Callable[[object], bool]) -> tuple[dict[int, object], set[int]]:
    """Every object that `root` reaches, by id, and the ids of those that reach a wanted one."""
    namespaces = {id(getattr(module, "__dict__", None)) for module in list(sys.modules.values())}
    seen, parents, waiting = {id(root): root}, defaultdict(list), [root]
    for item in waiting:
        for child in _referents(item):
            parents[id(child)].append(id(item))
            if id(child) not in seen:
                seen[id(child)] = child
                waiting += [] if id(child) in namespaces else [child]
    rising = [key for key, item in seen.items() if wanted(item)]
    holders = set(rising)
    for key in rising:
        rising += (new := set(parents[key]) - holders)
        holders |= new
    return seen, holders


def copied(root: PyTree, replaced: Mapping[int, object], own: Callable[[object], bool]) -> PyTree:
    """A copy in which objects are `replaced` by id, and `own` ones are new. All else is shared."""
    seen, holders = survey(root, lambda item: id(item) in replaced or own(item))
    memo: dict[int, Any] = {key: item for key, item in seen.items() if key not in holders}
    # `deepcopy` passes over functions, and an object's own method may ignore the memo. These
    # start empty, so that they can be referred to, and are filled afterwards.
    shells: list[Any] = [seen[key] for key in holders - replaced.keys()]
    cells = [item for item in shells if isinstance(item, types.CellType)]
    functions = [item for item in shells if isinstance(item, types.FunctionType)]
    objects = [item for item in shells if own(item) and hasattr(item, "__deepcopy__")]
    memo |= {id(cell): types.CellType() for cell in cells}
    memo |= {id(item): object.__new__(type(item)) for item in objects} | dict(replaced)
    for old in functions:
        closure = tuple(memo[id(cell)] for cell in old.__closure__ or ())
        memo[id(old)] = types.FunctionType(
            old.__code__, old.__globals__, old.__name__, None, closure
        )
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for old in functions:
        for name in ("__defaults__", "__kwdefaults__", *functools.WRAPPER_ASSIGNMENTS):
            setattr(memo[id(old)], name, copy.deepcopy(getattr(old, name), memo))
    for item in (*functions, *objects):
        vars(memo[id(item)]).update({k: copy.deepcopy(v, memo) for k, v in vars(item).items()})
    return copy.deepcopy(root, memo)


def patched(root: PyTree, holders: set[int], replaced: Mapping[int, object]) -> PyTree:
    """Replace objects by id, in place, in the `holders` that `survey` found. Tuples are remade."""
    done = dict(replaced)
    kept = []  # so that no id is used again

    def visit(item: Any) -> object:
        if id(item) in done or id(item) not in holders:
            return done.get(id(item), item)
        done[id(item)] = item
        kept.append(item)
        if isinstance(item, tuple):
            if any(map(operator.is_not, new := list(map(visit, item)), item)):
                done[id(item)] = tuple.__new__(type(item), new)
        elif isinstance(item, dict | list | deque):
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                if (value := visit(item[key])) is not item[key]:
                    item[key] = value
        elif isinstance(item, functools.partial):
            function, arguments = visit(item.func), visit(item.args)
            item.__setstate__((function, arguments, visit(item.keywords), vars(item)))  # type: ignore[attr-defined]
        else:
            for name in _attributes(item):
                old = object.__getattribute__(item, name)
                if (value := visit(old)) is not old:
                    object.__setattr__(item, name, value)
            for child in _referents(item):
                visit(child)
        return done[id(item)]

    return visit(root)


def _attributes(item: object) -> list[str]:
    if isinstance(item, types.CellType):
        return ["cell_contents"]
    if isinstance(item, types.FunctionType):
        return ["__defaults__"]
    state: Any = object.__getstate__(item) if type(item).__flags__ & _PYTHON_CLASS else None
    return [name for part in (state if type(state) is tuple else [state]) for name in part or ()]


_PYTHON_CLASS = 1 << 9
