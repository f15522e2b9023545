"""Values that are still to be computed, and the program that gives them."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

from jaxinit._base.compat import Jaxpr, JaxprEqn, Var
from jaxinit._base.types import Leaf
from jaxinit._jaxpr.walk import Atom, assembled


class Needs(enum.IntEnum):
    """What a value depends on."""

    NOTHING = 0
    KEY = 1
    UNKNOWN_INPUT = 2


class Operation(NamedTuple):
    order: int
    equation: JaxprEqn
    operands: list["Promise"]


@dataclasses.dataclass(eq=False, slots=True)
class Promise:
    """A value that is known, or the operation that gives it.

    Attributes:
        placed: Whether it, or what it is made from, was put on devices of the model's choosing.
        array: The `Deferred` that stands for it, while the model holds on to that.
    """

    atom: Atom
    needs: Needs = Needs.NOTHING
    placed: bool = False
    value: Leaf = None
    operation: Operation | None = None
    array: Callable[[], object] = lambda: None


def ancestry(promises: Iterable[Promise], *, whole: bool = False) -> list[Promise]:
    """These, and all that they need: back to known values or, if `whole`, to the very start."""
    found = list(dict.fromkeys(promises))
    seen = set(found)
    for promise in found:
        if promise.operation and (whole or promise.value is None):
            found += (
                new := [p for p in dict.fromkeys(promise.operation.operands) if p not in seen]
            )
            seen.update(new)
    return found


def program_of(promises: Sequence[Promise], *, whole: bool = False) -> tuple[Jaxpr, list[Promise]]:
    """A jaxpr that gives these values, and the promises of its arguments."""
    operations, sources = {}, []
    for promise in ancestry(promises, whole=whole):
        if promise.operation and (whole or promise.value is None):
            operations[promise.operation.order] = promise.operation.equation
        elif isinstance(promise.atom, Var):
            sources.append(promise)
    equations = [operations[order] for order in sorted(operations)]
    inputs = [cast(Var, source.atom) for source in sources]
    return assembled(inputs, equations, [promise.atom for promise in promises]), sources
