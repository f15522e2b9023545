"""Parameters as their layers' classes describe them: Flax's tables, and what users register."""

import dataclasses
import difflib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast, get_args

from jaxinit._base.arguments import choice, spelling
from jaxinit._base.layout import Layout
from jaxinit._base.types import LayerKind, Leaf, Module, Path, Role, Shape
from jaxinit._frameworks import tables
from jaxinit._parameters.parameter import Parameter, completed, stacks_of

Around: TypeAlias = tuple[tuple[Path, Module], ...]
_Reader = TypeVar("_Reader", bound=tables.Reader)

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

    Raises:
        TypeError: If models never show such a class to jaxinit.
        ValueError: If the kind looks like a misspelling of a known one.

    Example:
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


def _table(module: Module) -> tuple[str, Mapping[str, Layout]]:
    """A layer's kind, and the layouts of the parameters that it may have."""
    registered = (_REGISTERED[cls] for cls in type(module).__mro__ if cls in _REGISTERED)
    kind, reader = next(registered, None) or tables.layer_entry(module)
    return kind, reader(module)


def from_tables(sites: Sequence[Site], leaves: Sequence[Leaf]) -> list[Parameter]:
    modules = {id(module): module for site in sites for _, module in site.around}
    found = {key: _table(module) for key, module in modules.items()}
    parameters = [_described(site, leaves[site.index], found) for site in sites]
    pairs = zip(sites, parameters, strict=True)
    stacked = {(at, p.copies) for site, p in pairs if p.stacks != ((),) for at, _ in site.around}
    for position, (site, p) in enumerate(zip(sites, parameters, strict=True)):
        unseen = p.layer == "custom" and site.layer_shape is None and site.around
        if unseen and any((site.around[-1][0], size) in stacked for size in p.shape):
            # Beside a stack of this size, what looks like a matrix may be a stack of vectors.
            parameters[position] = dataclasses.replace(p, layout=Layout(p.role).resolved(p.shape))
    paths = Counter(parameter.path for parameter in parameters)
    for path in (path for path, count in paths.items() if count > 1):
        raise ValueError(f"Two parameters have the path {path!r}. Rename a key that holds a '/'.")
    return completed(parameters)


def _described(
    site: Site, leaf: Leaf, found: Mapping[int, tuple[str, Mapping[str, Layout]]]
) -> Parameter:
    path, module = site.around[-1] if site.around else (site.path[:-1], None)
    kind, layout, name = "custom", None, "/".join(site.path[len(path) :])
    for candidate in (module for at, module in site.around if at == path):  # they share a scope
        layouts = found[id(candidate)][1]
        if layout := layouts.get(name, layouts.get("*")):
            module, kind = candidate, found[id(candidate)][0]
            break

    known = (layout.shape if layout else None, site.layer_shape, leaf.shape)
    shape = tuple(next(shape for shape in known if shape is not None))
    stacks = stacks_of(leaf.shape, shape)
    if not stacks:  # it was resized, which keeps its layout, or reshaped, which does not
        layout = layout and (layout if len(shape) == leaf.ndim else Layout(layout.role))
        shape, stacks = leaf.shape, ((),)
    if layout is None:
        role = cast(
            Role, site.path[-1] if site.path[-1:] and site.path[-1] in get_args(Role) else "other"
        )
        is_matrix = tables.is_flax(module) and len(shape) == 2 and role not in ("bias", "scale")
        layout = Layout(role, in_axis=0, out_axis=1) if is_matrix else Layout(role)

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
        classes=classes, stacks=stacks,
    )  # fmt: skip
