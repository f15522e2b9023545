"""Cut a list of equations into pieces, so that equal parameters give equal programs."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from jaxinit._model.jaxprs import Atom, JaxprEqn, Literal, Var, is_key


@dataclasses.dataclass
class Piece:
    """Equations that serve only the last of them.

    Attributes:
        equations: They read `inputs`, and hold no literals.
        inputs: Variables of the piece's own.
        operands: What the whole program passes for them. Literals are passed too, so that pieces
            that differ only in a number share a program.
        outputs: The results of the last equation that something reads.
    """

    equations: list[JaxprEqn] = dataclasses.field(default_factory=list)
    inputs: list[Var] = dataclasses.field(default_factory=list)
    operands: list[Atom] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)


def cut(equations: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> list[Piece]:
    """Return pieces in an order in which they can run. None computes what another does.

    A piece ends at an output, at a value that several pieces read, and at a key: how a key was
    derived differs for every parameter.
    """
    returned = {atom for atom in outputs if isinstance(atom, Var)}
    readers: dict[Var, set[int]] = defaultdict(set)
    pieces: list[Piece] = []
    for equation in reversed(equations):
        used = [var for var in equation.outvars if var in returned or var in readers]
        if not used:
            continue
        homes = {home for var in used for home in readers.get(var, ())}
        if len(homes) == 1 and not any(var in returned or is_key(var) for var in used):
            (home,) = homes
        else:
            home = len(pieces)
            pieces.append(Piece(outputs=used))
        pieces[home].equations.append(equation)
        for atom in equation.invars:
            if isinstance(atom, Var):
                readers[atom].add(home)
    return [_with_inputs(piece) for piece in reversed(pieces)]


def _with_inputs(piece: Piece) -> Piece:
    local: set[Var] = set()

    def take(atom: Atom) -> Var:
        var = Var(atom.aval) if isinstance(atom, Literal) else atom
        if var not in local:
            local.add(var)
            piece.inputs.append(var)
            piece.operands.append(atom)
        return var

    backwards, piece.equations = piece.equations, []
    for equation in reversed(backwards):
        piece.equations.append(equation.replace(invars=list(map(take, equation.invars))))
        local.update(equation.outvars)
    return piece
