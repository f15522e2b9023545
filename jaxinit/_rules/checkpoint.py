"""A checkpoint as a step of a scheme, and how its entries line up with a model's variables."""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.arguments import is_float, is_mapping, several
from jaxinit._base.compat import is_traced
from jaxinit._base.objects import children
from jaxinit._base.text import plain
from jaxinit._base.types import Leaf, Path, PyTree
from jaxinit._frameworks.pytree import Variable, path_names
from jaxinit._parameters.parameter import Parameter
from jaxinit._rules.globs import matches

_MOST_HINTS = 50  # for each kind of problem


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """Arrays by path; see `schemes.pretrained`."""

    arrays: Mapping[Path, Leaf]
    grow: tuple[str, ...]
    unused: tuple[str, ...]

    def claim(self, parameters: Sequence[Parameter]) -> dict[str, "Checkpoint"]:
        return {parameter.path: self for parameter in parameters}

    def __repr__(self) -> str:
        return "its value from the checkpoint"


class Load(NamedTuple):
    """A leaf's value from a checkpoint, and the axis along which the model's is longer, if any."""

    array: Leaf
    path: str
    grown_axis: int | None


def arrays_of(tree: PyTree, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """The arrays of a checkpoint in any of its forms. A key may be a whole path."""
    if isinstance(tree, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | int | float):
        yield path, tree
    elif is_mapping(tree):
        for key, child in tree.items():
            yield from arrays_of(child, (*path, *_names(several(key))))
    elif (level := children(tree)) is not None:
        for key, child in level[0]:
            yield from arrays_of(child, (*path, *_names(path_names([key]))))


def _names(keys: Iterable[object]) -> Path:
    return tuple(name for key in keys for name in str(key).split("/"))


def _bare(path: Path) -> Path:
    """Without the level that a box or a variable adds."""
    return _bare(path[:-1]) if path[-1:] in (("value",), (".value",)) else path


def loads(
    checkpoint: Checkpoint,
    variables: Sequence[Variable],
    leaves: Sequence[Leaf],
    wanted: Collection[int],
    is_excused: Callable[[str], bool],
) -> dict[int, Load]:
    """Find the wanted leaves in the checkpoint, or raise one error that lists every problem.

    Args:
        variables: All of the model's.
        is_excused: Whether a path may be missing, misshapen or left over.
    """
    stored = _aligned({_bare(path): array for path, array in checkpoint.arrays.items()}, variables)
    aliases = defaultdict(list)
    for variable in variables:
        aliases[variable.index].append(variable)
    found, missing, misshapen = {}, [], []
    for index, names in aliases.items():
        hits = [stored.pop(key) for v in names for key in _keys(v) if key in stored]
        path, leaf = "/".join(names[0].path), leaves[index]
        if index not in wanted:
            continue
        may_grow = any(_named(v.path, checkpoint.grow) for v in names)
        problem, axis = _difference(hits, leaf, may_grow) if hits else (None, None)
        if hits and not problem:
            found[index] = Load(hits[0], path, axis)
        elif not (names[0].is_optional or is_excused(path)):
            misshapen += [f"{path} {problem}"] if hits else []
            missing += [] if hits else [path]

    collections = {variable.collection for variable in variables}
    left = []
    for where in filter(None, stored):
        forms = where, where[where[0] in collections :]
        if not any(_named(form, checkpoint.unused) or is_excused("/".join(form)) for form in forms):
            left.append("/".join(where))
    idle = [g for g in checkpoint.grow if not any(_named(v.path, [g]) for v in variables)]
    if missing or misshapen or left or idle:
        raise ValueError(
            _report(missing, misshapen, left, idle, ["/".join(v.path) for v in variables])
        )
    return found


def _named(path: Path, patterns: Sequence[str]) -> bool:
    """Whether the path, or its layer's, fits a glob."""
    return any(matches("/".join(each), patterns) for each in (path, path[:-1]))


def _keys(variable: Variable) -> list[Path]:
    path = _bare(_names(variable.path))
    return [(variable.collection, *path), path] if variable.collection else [path]


def _aligned(stored: dict[Path, Leaf], variables: Sequence[Variable]) -> dict[Path, Leaf]:
    """The checkpoint at the model's depth, if it is one level off in only one possible way."""
    keys = {key for variable in variables for key in _keys(variable)}
    if keys & stored.keys():
        return stored
    collections = {variable.collection for variable in variables}
    tops = {variable.path[0] for variable in variables if len(variable.path) > 1}
    ways: dict[str, dict[Path, Path]] = defaultdict(dict)
    for path in filter(None, stored):
        head = path[: path[0] in collections]
        rest = path[len(head) :]
        ways[f"inside {''.join(rest[:1])!r}"][path] = head + rest[1:]
        for top in tops:
            if (*head, top, *rest) in keys:
                ways[f"as the model's {top!r}"][path] = (*head, top, *rest)
    fitting = {name: way for name, way in ways.items() if keys & set(way.values())}
    if len(fitting) > 1:
        raise ValueError(
            f"The checkpoint is nested one level off, and fits {' and '.join(fitting)}. "
            "Pass the part that you mean, or wrap it in a dict under that name."
        )
    way = next(iter(fitting.values()), {})
    return {way.get(path, path): array for path, array in stored.items()}


def _difference(hits: Sequence[Leaf], leaf: Leaf, may_grow: bool) -> tuple[str | None, int | None]:
    """What keeps a stored array from being a leaf's value, and the axis along which it grew."""
    old, new = np.shape(array := hits[0]), leaf.shape
    if isinstance(array, jax.ShapeDtypeStruct):
        return "has only a shape in the checkpoint", None
    kinds = [getattr(x, "dtype", None) or np.asarray(x).dtype for x in (array, leaf)]
    sorts = [next((s for s in _SORTS if jnp.issubdtype(kind, s)), kind) for kind in kinds]
    if sorts[0] != sorts[1]:
        return f"is {kinds[0]} in the checkpoint, and {kinds[1]} in the model", None
    if not all(
        is_traced(other) or np.array_equal(array, other, equal_nan=True) for other in hits[1:]
    ):
        return "is tied in the model, but the checkpoint has different values for it", None
    if old == new:
        return None, None
    changed = [axis for axis, (a, b) in enumerate(zip(old, new, strict=False)) if a != b]
    has_grown = len(old) == len(new) and len(changed) == 1 and 0 < old[changed[0]] < new[changed[0]]
    if has_grown and may_grow and is_float(leaf):
        return None, changed[0]
    why = (
        "; if its old entries still mean the same, list it in grow="
        if has_grown
        else "; a table may only grow, along one axis" * may_grow
    )
    return f"has shape {old} in the checkpoint, and {new} in the model{why}", None


_SORTS = (jnp.floating, jnp.complexfloating, jnp.integer)


def _report(
    missing: list[str], misshapen: list[str], left: list[str], idle: list[str], paths: list[str]
) -> str:
    def near(path: str, candidates: Sequence[str]) -> str:
        close = difflib.get_close_matches(path, candidates, n=1, cutoff=0.4)
        return f"{path} (nearest: {close[0]})" if close else path

    new = (
        "Put a rule for them first, such as Rule(jaxinit.keep, path=...) for the model's own start."
    )
    sections: list[tuple[str, list[str], Sequence[str], str]] = [
        ("Missing from the checkpoint", missing, left, new),
        ("Not as in the model", misshapen, [], new),
        ("Left over in the checkpoint", left, missing or paths, "Name them in unused=."),
        ("Matched by nothing", [f"grow={glob!r}" for glob in idle], paths, "Correct the glob."),
    ]
    lines = ["The checkpoint does not fit the model."]
    for title, items, candidates, fix in sections:
        if items:
            # Finding the nearest name costs as much as the candidates, so only the first get one.
            shown = [
                *(near(item, candidates) for item in items[:_MOST_HINTS]),
                *items[_MOST_HINTS:],
            ]
            lines += [f"{title}. {fix}", *(f"  {plain(item)}" for item in shown)]
    return "\n".join(lines)
