"""Cut a list of equations into pieces, so that equal parameters give equal programs."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxinit._base.compat import Jaxpr, JaxprEqn, Literal, Var, at_top_level
from jaxinit._base.types import Placement
from jaxinit._jaxpr.walk import Atom, assembled, is_key, type_of


@dataclasses.dataclass
class Piece:
    """Equations that serve only its outputs.

    Attributes:
        jaxpr: It holds no literals, so that pieces that differ only in a number share a program.
        operands: What the whole program passes for its inputs.
        placements: Where each output is to lie.
        wave: Pieces of one wave read only the wave's bookkeeping and earlier waves.
    """

    jaxpr: Jaxpr
    operands: list[Atom]
    placements: tuple[Placement, ...]
    wave: int = 0

    @property
    def outputs(self) -> list[Var]:
        return cast(list[Var], self.jaxpr.outvars)

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it makes keys or counters, on which the real work waits outside `jit`."""
        return at_top_level() and all(map(_is_bookkeeping, self.outputs))


def _is_bookkeeping(var: Var) -> bool:
    kind = type_of(var)
    return is_key(var) or kind.size <= 2 or (kind.dtype == np.uint32 and kind.shape[-1] == 2)


def is_move(equation: JaxprEqn) -> bool:
    """Whether it puts an array on devices in a way that `jit` would not follow."""
    name = equation.primitive.name
    moves = name == "device_put" or (name == "reshard" and jax.sharding.get_abstract_mesh().empty)
    return moves and at_top_level()


def pin(equation: JaxprEqn, position: int) -> Placement:
    """The sharding that an equation gives one of its results by its own choice, if any."""
    params, name = equation.params, equation.primitive.name
    if name == "sharding_constraint":
        target = params["sharding"]
    elif name == "reshard" and not getattr(params.get("concrete_mesh"), "empty", True):
        target = NamedSharding(params["concrete_mesh"], params["dst_sharding"].spec)
    else:
        targets = params.get({"device_put": "devices", "jit": "out_shardings"}.get(name, ""))
        target = targets and targets[position]
    if isinstance(target, jax.Device):
        return jax.device_put(0, target).sharding
    if not isinstance(target, NamedSharding):
        return target if isinstance(target, Sharding) else None
    if PartitionSpec.UNCONSTRAINED in target.spec.partitions:
        free = (None if a is PartitionSpec.UNCONSTRAINED else a for a in target.spec.partitions)
        target = target.update(spec=PartitionSpec(*free))
    return target if isinstance(target.mesh, jax.sharding.Mesh) else target.spec


def cut(equations: Sequence[JaxprEqn], returned: Mapping[Var, Placement]) -> list[Piece]:
    """Return pieces in an order in which they can run. None computes what another does.

    A piece ends at an output, at a value that several pieces read, and at a key: how a key was
    derived differs for every parameter.
    """
    placed = dict(returned)
    readers: dict[Var, set[int]] = defaultdict(set)
    groups: list[tuple[list[JaxprEqn], list[Var]]] = []
    for equation in reversed(equations):
        used = [var for var in equation.outvars if var in returned or var in readers]
        if not used:
            continue
        homes = {home for var in used for home in readers.get(var, ())}
        ends = is_move(equation) or any(var in placed or is_key(var) for var in used)
        if len(homes) == 1 and not ends:
            (home,) = homes
        else:
            home = len(groups)
            groups.append(([], used))
        groups[home][0].append(equation)
        for position, atom in enumerate(equation.invars):
            if isinstance(atom, Var):
                readers[atom].add(home)
                if is_move(equation):  # what is only made to be moved is made there
                    placed.setdefault(
                        atom, pin(equation, position) if len(readers[atom]) == 1 else None
                    )
                elif atom in placed and atom not in returned:
                    placed[atom] = None
    ordered = [(group[::-1], used) for group, used in reversed(groups)]
    if any(map(is_split, placed.values())):
        ordered = _without_whole_values(ordered, placed)

    pieces, ready = [], dict[Atom, int]()
    for group, outputs in ordered:
        piece = _piece(group, outputs, tuple(map(placed.get, outputs)))
        piece.wave = max((ready.get(a, 0) for a in piece.operands if isinstance(a, Var)), default=0)
        at_once = piece.is_bookkeeping or is_move(group[0])
        ready |= dict.fromkeys(outputs, piece.wave + (not at_once))
        pieces.append(piece)
    return pieces


def is_split(placement: Placement) -> bool:
    if isinstance(placement, PartitionSpec):
        return any(placement.partitions)
    return placement is not None and not placement.is_fully_replicated


def _without_whole_values(
    groups: list[tuple[list[JaxprEqn], list[Var]]], placed: Mapping[Var, Placement]
) -> list[tuple[list[JaxprEqn], list[Var]]]:
    """Join each piece that hands on a large value with no sharding to all that come after it.

    Between two programs such a value would be whole on every device. Inside one, XLA splits it.
    """
    for start, (_, outputs) in enumerate(groups):
        if any(var not in placed and not _is_bookkeeping(var) for var in outputs):
            stop = next(
                (i for i in range(start, len(groups)) if is_move(groups[i][0][0])), len(groups)
            )
            later = {
                a
                for group, _ in groups[stop:]
                for e in group
                for a in e.invars
                if isinstance(a, Var)
            }
            joined = [equation for group, _ in groups[start:stop] for equation in group]
            kept = [v for _, used in groups[start:stop] for v in used if v in placed or v in later]
            if stop > start:
                return [
                    *groups[:start],
                    (joined, kept),
                    *_without_whole_values(groups[stop:], placed),
                ]
    return groups


def _piece(group: list[JaxprEqn], outputs: list[Var], placements: tuple[Placement, ...]) -> Piece:
    local: set[Var] = set()
    inputs: list[Var] = []
    operands: list[Atom] = []

    def take(atom: Atom) -> Var:
        var = Var(atom.aval) if isinstance(atom, Literal) else atom
        if var not in local:
            local.add(var)
            inputs.append(var)
            operands.append(atom)
        return var

    equations = []
    for equation in group:
        equations.append(equation.replace(invars=list(map(take, equation.invars))))
        local.update(equation.outvars)
    return Piece(assembled(inputs, equations, outputs), operands, placements)
