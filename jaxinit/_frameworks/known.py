"""Parameters as their layers' classes describe them: Flax's tables, and what users register."""

import dataclasses
import difflib
import inspect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast, get_args

from jaxinit._base.arguments import choice, spelling
from jaxinit._base.layout import Layout
from jaxinit._base.types import LayerKind, Leaf, Module, Path, Role, Shape
from jaxinit._frameworks import tables
from jaxinit._parameters.parameter import Parameter, completed, stacks_of

Around: TypeAlias = tuple[tuple[Path, Module], ...]
_Reader = TypeVar("_Reader", bound=tables.Reader)

OWN_SCHEME = "_jaxinit_origin"  # the attribute of a class from `with_init`
_REGISTERED: dict[type, tuple[str, tables.Reader]] = {}


class Site(NamedTuple):
    """Where an adapter found a parameter.

    Attributes:
        index: Its place among the model's leaves.
        around: The modules around it with their paths, outermost first.
        layer_shape: Its shape in one layer of a stack, if the adapter can tell.
    """

    index: int  # type: ignore[assignment]
    path: Path
    around: Around
    layer_shape: Shape | None = None


def layer_kinds() -> list[str]:
    return [*get_args(LayerKind), *(kind for kind, _ in _REGISTERED.values())]


def register_layer(layer: type, kind: str) -> Callable[[_Reader], _Reader]:
    """Teach jaxinit a layer class of linen, nnx or Equinox, and its subclasses.

    It decorates a function from a layer to `{parameter name: Layout}`.

    Args:
        layer: The class.
        kind: A kind that presets know, such as "dense", or a new one for your own rules.

    Returns:
        A decorator for the function.

    Raises:
        TypeError: If models never show such a class to jaxinit.
        ValueError: If the kind looks like a misspelling of a known one.

    Examples:
        >>> import flax.linen as nn
        >>> class OutputsFirst(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return x @ self.param("w", jaxinit.zeros, (4, x.shape[-1])).T
        >>> @jaxinit.register_layer(OutputsFirst, "dense")
        ... def _(layer):
        ...     return {"w": jaxinit.Layout("kernel", in_axis=1, out_axis=0)}
        >>> jaxinit.describe(OutputsFirst(), jnp.ones(9))["w"].fan_in
        9
    """
    from jaxinit._frameworks import adapter_for

    if not isinstance(layer, type) or not isinstance(kind, str):
        raise TypeError(f"register_layer needs a class and a kind, got {layer!r} and {kind!r}.")
    if not adapter_for(layer).is_layer_class(layer):
        raise TypeError(
            f"{layer!r} is neither a Flax module nor a pytree class, so no model would show it. "
            "Pass forward= to have its parameters read from their use."
        )
    built_in = list(map(spelling, get_args(LayerKind)))
    is_near = difflib.get_close_matches(spelling(kind), built_in, cutoff=0.85)
    if is_near or spelling(kind) in map(spelling, layer_kinds()):
        kind = choice("layer", kind, layer_kinds())

    def decorate(reader: _Reader) -> _Reader:
        _REGISTERED[layer] = kind, reader
        return reader

    return decorate


class _Table(NamedTuple):
    kind: str
    layouts: Mapping[str, Layout]  # of the parameters that the layer may have
    is_registered: bool
    is_overridden: bool


_NO_TABLE = _Table("custom", {}, False, False)


def _table(module: Module) -> _Table:
    classes = type(module).__mro__
    registered = next((cls for cls in classes if cls in _REGISTERED), None)
    kind, reader = _REGISTERED[registered] if registered else tables.layer_entry(module)
    below = itertools.takewhile(lambda c: c is not registered and not tables.is_flaxs(c), classes)
    calls = [
        vars(cls)["__call__"]
        for cls in below
        if "__call__" in vars(cls) and OWN_SCHEME not in vars(cls)
    ]
    is_overridden = not all(map(tables.is_flaxs, map(inspect.unwrap, calls)))
    layouts = reader(module)
    if not isinstance(layouts, Mapping) or not all(isinstance(v, Layout) for v in layouts.values()):
        raise TypeError(
            f"The function registered for {type(module).__name__} must return {{name: Layout}}, "
            f"got {layouts!r}."
        )
    return _Table(kind, layouts, bool(registered), is_overridden and not registered)


def _need_registered_names(sites: Sequence[Site], found: Mapping[int, _Table]) -> None:
    """A name may be missing, as an optional bias is, but not while a parameter lacks a layout."""
    own, below = defaultdict[int, set[str]](set), {}
    for site in sites:
        for at, module in site.around:
            if found[id(module)].is_registered:
                below[id(module)] = module
                own[id(module)] |= (
                    {"/".join(site.path[len(at) :])} if at == site.around[-1][0] else set()
                )
    for key, module in below.items():
        names = found[key].layouts.keys()
        unused, bare = names - own[key] - {"*"}, own[key] - names
        misspelt = [name for name in unused if difflib.get_close_matches(name, bare, cutoff=0.75)]
        if misspelt or (unused and len(unused) == len(names)):
            raise ValueError(
                f"register_layer describes {sorted(misspelt or unused)} for "
                f"{type(module).__name__}, "
                f"whose own parameters are {sorted(own[key])}."
            )


def from_tables(sites: Sequence[Site], leaves: Sequence[Leaf]) -> list[Parameter]:
    modules = {id(module): module for site in sites for _, module in site.around}
    found = {key: _table(module) for key, module in modules.items()}
    _need_registered_names(sites, found)
    parameters = [_described(site, leaves[site.index], found) for site in sites]
    pairs = zip(sites, parameters, strict=True)
    stacked: dict[Path, dict[Shape, tuple[int, ...]]] = defaultdict(dict)  # axes, by their sizes
    for site, p in pairs:
        for at, _ in site.around if p.stacks != ((),) else ():
            stacked[at][tuple(p.shape[axis] for axis in p.stacks[0])] = p.stacks[0]
    for position, (site, p) in enumerate(zip(sites, parameters, strict=True)):
        unseen = p.source == "unread" and site.layer_shape is None and site.around
        for sizes, axes in stacked[site.around[-1][0]].items() if unseen else ():
            if math.prod(sizes) in p.shape or set(sizes) <= set(p.shape):
                # Beside a stack of this size, what looks like a matrix may be a stack of vectors.
                is_alike = tuple(p.shape[a] for a in axes if a < len(p.shape)) == sizes
                parameters[position] = dataclasses.replace(
                    p, layout=Layout(p.role).resolved(p.shape), stack_hint=axes * is_alike,
                    note="it may be a stack, and no forward pass was given",
                )  # fmt: skip
    paths = Counter(parameter.path for parameter in parameters)
    for path in (path for path, count in paths.items() if count > 1):
        raise ValueError(f"Two parameters have the path {path!r}. Rename a key that holds a '/'.")
    parameters = completed(parameters)
    by_path = {p.path: p for p in parameters}
    return [
        tables.with_its_kernel(p, by_path) if p.layer == "weight_norm" else p for p in parameters
    ]


def _described(site: Site, leaf: Leaf, found: Mapping[int, _Table]) -> Parameter:
    path, module = site.around[-1] if site.around else (site.path[:-1], None)
    table, layout, name = _NO_TABLE, None, "/".join(site.path[len(path) :])
    for candidate in (module for at, module in site.around if at == path):  # they share a scope
        layouts = found[id(candidate)].layouts
        if layout := layouts.get(name, layouts.get("*")):
            module, table = candidate, found[id(candidate)]
            break

    kind, known = table.kind, (layout.shape if layout else None, site.layer_shape, leaf.shape)
    shape = tuple(next(shape for shape in known if shape is not None))
    stacks = stacks_of(leaf.shape, shape)
    if not stacks:  # it was resized, which keeps its layout, or reshaped, which does not
        layout = layout and (layout if len(shape) == leaf.ndim else Layout(layout.role))
        shape, stacks = leaf.shape, ((),)
    if layout is None:
        role = cast(
            Role, site.path[-1] if site.path[-1:] and site.path[-1] in get_args(Role) else "other"
        )
        # Nothing says which axis holds the inputs, so only a square matrix has fans.
        is_square = len(shape) == 2 and shape[0] == shape[1] and role not in ("bias", "scale")
        layout = Layout(role, in_axis=0, out_axis=1) if is_square else Layout(role)

    numbered = tuple(map(str, range(layout.gates))) if layout.gates > 1 else ()
    part = tables.Part(kind, "", gates=numbered, layer_gates=numbered)
    parents = [module for at, module in site.around if path and at == path[:-1]]
    for parent in parents if kind in ("dense", "conv") else ():
        if whole := tables.parts_of(parent).get(path[-1]):
            part, path = whole, path[:-1]
            break
    role = "recurrent_kernel" if part.recurrent and layout.role == "kernel" else layout.role
    transposed = layout.transposed or kind == "conv_transpose"
    layout = layout.changed(role=role, gates=len(part.gates) or 1, transposed=transposed)
    classes = tuple(type(module) for _, module in site.around)
    return Parameter(
        "/".join(site.path), part.kind, leaf.shape, leaf.dtype, layout.resolved(shape),
        layer_path="/".join(path), variant=tables.variant_of(classes), part=part.name,
        gates=part.gates, layer_gates=part.layer_gates, module=module, index=site.index,
        classes=classes, stacks=stacks, source="unread" if table is _NO_TABLE else "known",
        is_registered=table.is_registered, is_overridden=table.is_overridden,
        has_own_scheme=any(hasattr(cls, OWN_SCHEME) for cls in classes),
    )  # fmt: skip
