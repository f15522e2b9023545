"""What presets are written with: tables by kind and role, and ways to pick parameters."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from jaxinit._base.arguments import several
from jaxinit._base.types import LayerKind, Role
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.constant import ones, zeros
from jaxinit._parameters.parameter import Parameter, by_layer, nearest
from jaxinit._rules.globs import matches
from jaxinit._rules.rules import Choices, Chooser, NoMatchError

Layer: TypeAlias = Sequence[Parameter]  # all the parameters of one layer
Entry: TypeAlias = NamedInitializer | Callable[[Parameter, Layer], NamedInitializer | None]
Kinds: TypeAlias = LayerKind | tuple[LayerKind, ...]
Table: TypeAlias = Mapping[tuple[Kinds, Role | tuple[Role, ...]], Entry]

CONVS: tuple[LayerKind, ...] = ("conv", "conv_transpose")
PROJECTIONS: tuple[LayerKind, ...] = ("dense", "attention")
WEIGHTED: tuple[LayerKind, ...] = (*PROJECTIONS, "recurrent", *CONVS)
PLAIN_NORMS: Table = {("norm", "scale"): ones, ("norm", "bias"): zeros}


def by_role(*tables: Table) -> Chooser:
    """Choose by kind and role. The first entry that matches wins."""
    entries: dict[tuple[str, str], Entry] = {}
    for table in tables:
        for (kinds, roles), entry in table.items():
            for pair in itertools.product(several(kinds), several(roles)):
                entries.setdefault(pair, entry)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        chosen = {}
        for layer in by_layer(parameters).values():
            for p in layer:
                if (entry := entries.get((p.layer, p.role))) is not None:
                    chosen[p.path] = (
                        entry if isinstance(entry, NamedInitializer) else entry(p, layer)
                    )
        return chosen

    return choose


def sizes(p: Parameter) -> tuple[int, int, int]:
    """K, I and O."""
    if p.sizes is None:
        raise ValueError(
            f"{p}: its inputs and outputs cannot be known. Put a Rule with fan_in= before "
            "the preset, or describe the layer with register_layer."
        )
    return p.sizes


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


def of_kind(parameters: Sequence[Parameter], kinds: Kinds, role: Role) -> list[Parameter]:
    return [p for p in parameters if p.layer in several(kinds) and p.role == role]


_POSITION_EMBEDDINGS = ("*pos_emb*", "*posemb*", "*position*emb*", "*pos_enc*", "wpe*", "*/wpe*")


def position_embeddings(parameters: Sequence[Parameter], given: tuple[str, ...]) -> list[Parameter]:
    tables = [p for p in parameters if p.role in ("embedding", "position", "other")]
    if given:
        return named("position_embedding", given, tables)
    return [
        p for p in tables if p.role == "position" or matches(p.path.lower(), _POSITION_EMBEDDINGS)
    ]


def need_structure(who: str, parameters: Sequence[Parameter], ask: str) -> None:
    if parameters and not parameters[0].has_place:
        raise ValueError(f"{who} reads the architecture from a forward pass, and has none. {ask}")


def residual_kernels(who: str, kernels: Sequence[Parameter], ask: str) -> list[Parameter]:
    """Those that write to the residual stream. `ask` says what to do if that is unclear."""
    need_structure(who, kernels, f"Pass forward=lambda model: model(x). Or: {ask}")
    # Inside a rule a preset sees only a part of the model, such as its head.
    if not kernels or not kernels[0].place.branches:
        raise NoMatchError(f"{who} is for residual networks, but found no residual sum. {ask}")
    return [p for p in kernels if p.residual]
