"""Which calls of layers feed which, with each step of a scan as a call of its own."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp

from jaxinit._base.compat import JaxprEqn
from jaxinit._base.types import Leaf
from jaxinit._jaxpr.walk import Atom, Walker, callee, scan_counts, type_of
from jaxinit._signal.layers import Layer
from jaxinit._signal.tapping import reachable
from jaxinit._signal.trace import Trace


class Weight(NamedTuple):
    """A parameter, as a source."""

    leaf: int


INPUT = "the model's input"
# What an array is made from, with no layer between: calls by their numbers, weights, and the input.
Sources: TypeAlias = frozenset[int | Weight | str]


class Call(NamedTuple):
    layer: Layer
    steps: tuple[int, ...]
    sources: Sources

    @property
    def name(self) -> str:
        return self.layer.name + "".join(f"[{step}]" for step in self.steps)


@dataclasses.dataclass(frozen=True)
class Graph:
    """The calls in the order in which they run, and the sources of each result of the trace."""

    calls: list[Call]
    results: list[Sources]

    def parents(self, row: int) -> list[int]:
        return rows_in(self.calls[row].sources)

    def ancestors(self, rows: Iterable[int]) -> list[int]:
        """These calls and all that feed them, in order."""
        found = set(rows)
        for row in reversed(range(max(found, default=-1) + 1)):
            found.update(self.parents(row) if row in found else ())
        return sorted(found)

    def is_first(self, row: int) -> bool:
        return INPUT in self.calls[row].sources or not self.parents(row)

    def ends(self, result: Sources) -> tuple[int | None, Sources]:
        """A result's head, if it comes from one kernel alone, and what the rest of it reads."""
        while len(rows := rows_in(result)) == 1 and INPUT not in result and self.parents(rows[0]):
            call = self.calls[rows[0]]
            if call.layer.has_kernel:
                return rows[0], call.sources
            if not call.layer.is_wrapper:
                break
            result = call.sources
        return None, result


def rows_in(sources: Sources) -> list[int]:
    return sorted(source for source in sources if isinstance(source, int))


def _is_inexact(atom: Atom) -> bool:
    return jnp.issubdtype(getattr(type_of(atom), "dtype", bool), jnp.inexact)


class _Following(Walker[Sources]):
    def __init__(self, layers: Mapping[int, Layer], *, gradients: bool) -> None:
        self._layers, self._gradients = layers, gradients
        self._steps: tuple[int, ...] = ()
        self.calls: list[Call] = []

    def constant(self, value: Leaf, atom: Atom) -> Sources:
        return frozenset()

    def step(self, equation: JaxprEqn, operands: list[Sources]) -> Sequence[Sources]:
        name = equation.primitive.name
        if (body := callee(equation)) is not None:
            return self.walk(body, operands)
        if name == "scan" and any(id(each) in self._layers for each, _ in reachable([equation])):
            return self._scan(equation, operands)
        given = [sources for sources in operands if sources]
        joined = given[0] if len(given) == 1 else frozenset().union(*given)
        if id(equation) in self._layers:
            self.calls.append(Call(self._layers[id(equation)], self._steps, joined))
            joined = frozenset([len(self.calls) - 1])
        if not self._gradients:
            return [joined] * len(equation.outvars)
        flows = (name != "stop_gradient" and _is_inexact(var) for var in equation.outvars)
        return [joined if each else frozenset() for each in flows]

    def _scan(self, equation: JaxprEqn, operands: list[Sources]) -> list[Sources]:
        (fixed, carried), outer = scan_counts(equation), self._steps
        carry, stacks = operands[fixed : fixed + carried], operands[fixed + carried :]
        outputs = []
        for step in range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]:
            self._steps = (*outer, step)
            results = self.walk(equation.params["jaxpr"], [*operands[:fixed], *carry, *stacks])
            carry = results[:carried]
            outputs.append(results[carried:])
        self._steps = outer
        places = range(len(equation.outvars) - carried)
        return [*carry, *(frozenset().union(*(each[i] for each in outputs)) for i in places)]


def graph_of(
    trace: Trace, layers: Mapping[int, Layer], inputs: Iterable[int], *, gradients: bool
) -> Graph:
    """The flow of values, or only that along which gradients return. `inputs` are positions."""
    given: dict[int, Sources] = {position: frozenset([INPUT]) for position in inputs}
    if gradients:
        given |= {position: frozenset([Weight(i)]) for i, position in trace.positions.items()}
    following = _Following(layers, gradients=gradients)
    arguments = [given.get(position, frozenset()) for position in range(len(trace.arguments))]
    results = following.walk(trace.jaxpr, arguments)
    return Graph(following.calls, results)
