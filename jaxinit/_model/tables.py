"""What presets are written with: tables by kind and role, and ways to pick parameters."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxinit._initializers.base import Initializer
from jaxinit._model.parameters import Parameter
from jaxinit._model.rules import Choices, Chooser, NoMatchError, matches, nearest

Layer = Sequence[Parameter]  # all the parameters of one layer
Entry = Initializer | Callable[[Parameter, Layer], Initializer | None]
Table = Mapping[tuple[str, str], Entry]  # keyed by kinds and roles, each separated by spaces


def by_role(*tables: Table) -> Chooser:
    """Choose by kind and role. The first entry that matches wins."""
    entries: dict[tuple[str, str], Entry] = {}
    for table in tables:
        for (kinds, roles), entry in table.items():
            for pair in ((kind, role) for kind in kinds.split() for role in roles.split()):
                entries.setdefault(pair, entry)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        layers = defaultdict(list)
        for p in parameters:
            layers[p.layer_path, p.layer].append(p)
        chosen: dict[str, Any] = {}
        for p in parameters:
            entry = entries.get((p.layer, p.role))
            computed = entry is not None and not isinstance(entry, Initializer)
            chosen[p.path] = entry(p, layers[p.layer_path, p.layer]) if computed else entry  # type: ignore[misc]
        return chosen

    return choose


def sizes(p: Parameter) -> tuple[int, int, int]:
    """K, I and O."""
    if p.kernel_area is None or p.inputs is None or p.outputs is None:
        raise ValueError(
            f"{p.path}: its inputs and outputs cannot be known. Put a Rule with fan_in= before "
            "the preset, or describe the layer with register_layer."
        )
    return p.kernel_area, p.inputs, p.outputs


def inside(p: Parameter, *classes: str) -> bool:
    """Whether a module around the parameter is of one of these classes."""
    return any(cls.__name__ in classes for around in p.classes for cls in around.__mro__)


def named(name: str, patterns: tuple[str, ...], candidates: Sequence[Parameter]) -> list[Parameter]:
    """The candidates whose own path, or whose layer's, fits a glob. Each glob must find one."""
    found: dict[str, Parameter] = {}
    for glob in patterns:
        hits = [p for p in candidates if matches(p.path, (glob,)) or matches(p.layer_path, (glob,))]
        if not hits:
            near = nearest((glob,), candidates)
            raise NoMatchError(f"{name}={glob!r} matches no parameter. The nearest: {near}.")
        found |= {p.path: p for p in hits}
    return list(found.values())


def of_kind(parameters: Sequence[Parameter], kinds: str, role: str) -> list[Parameter]:
    return [p for p in parameters if p.layer in kinds.split() and p.role == role]
