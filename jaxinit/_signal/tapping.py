"""Evaluate a jaxpr, and act on the results of chosen equations, inside scans too."""

import abc
import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from jax import Array, lax

from jaxinit._base.compat import JaxprEqn
from jaxinit._base.types import Leaf, PyTree, Shape
from jaxinit._jaxpr.walk import AnyJaxpr, Evaluator, callee, opened, scan_counts

Site = TypeVar("Site")
State: TypeAlias = dict[Hashable, PyTree]


def body_of(equation: JaxprEqn) -> AnyJaxpr | None:
    """The jaxpr of an equation that can be tapped. A custom derivative must stay as it is."""
    name = equation.primitive.name
    if "custom" in name:
        return None
    return equation.params["jaxpr"] if name == "scan" else callee(equation)


def reachable(equations: Iterable[JaxprEqn], loops: Shape = ()) -> Iterator[tuple[JaxprEqn, Shape]]:
    """Each equation that can be tapped, with the lengths of the scans around it."""
    for equation in equations:
        yield equation, loops
        if (body := body_of(equation)) is not None:
            own = (equation.params["length"],) if equation.primitive.name == "scan" else ()
            yield from reachable(opened(body)[0].eqns, loops + own)


class Tapping(Evaluator, Generic[Site]):
    """Passes the result at each site through `tap`.

    Attributes:
        sites: By the `id` of their equations.
        state: The arrays that `tap` reads and writes.
        steps: The present step of each scan around the site.
    """

    def __init__(self, sites: Mapping[int, Site], state: State) -> None:
        self.sites, self.state = sites, dict(state)
        self.steps: tuple[Array, ...] = ()

    @abc.abstractmethod
    def tap(self, site: Site, value: Array) -> Array: ...

    @abc.abstractmethod
    def entries(self, site: Site) -> Iterable[Hashable]:
        """What `tap` writes in the state."""

    def step(self, equation: JaxprEqn, operands: list[Leaf]) -> Sequence[Leaf]:
        if id(equation) in self.sites:
            with equation.ctx.manager:
                return [self.tap(self.sites[id(equation)], super().step(equation, operands)[0])]
        body = body_of(equation)
        inner = reachable(opened(body)[0].eqns) if body is not None else ()
        sites = [self.sites[id(each)] for each, _ in inner if id(each) in self.sites]
        if body is None or not sites:
            return super().step(equation, operands)
        if equation.primitive.name != "scan":
            return self.walk(body, operands)
        with equation.ctx.manager:
            return self._scan(equation, operands, [e for site in sites for e in self.entries(site)])

    def _scan(self, equation: JaxprEqn, operands: list[Leaf], own: list[Hashable]) -> list[Leaf]:
        fixed, carried = scan_counts(equation)
        length = equation.params["length"]

        def step(both: PyTree, sliced: PyTree) -> PyTree:
            inner = copy.copy(self)
            inner.state = self.state | dict(zip(own, both[1], strict=True))
            inner.steps = (*self.steps, sliced[1])
            results = inner.walk(
                equation.params["jaxpr"], [*operands[:fixed], *both[0], *sliced[0]]
            )
            return (results[:carried], [inner.state[entry] for entry in own]), results[carried:]

        (carry, state), outputs = lax.scan(
            step,
            (operands[fixed : fixed + carried], [self.state[entry] for entry in own]),
            (operands[fixed + carried :], np.arange(length, dtype=np.int32)),
            reverse=equation.params["reverse"],
        )
        self.state.update(zip(own, state, strict=True))
        return [*carry, *outputs]
