"""Keys that are equal only for programs that provably compute the same function."""

import dataclasses
import weakref
from collections.abc import Hashable

import numpy as np

from jaxinit._base.compat import Jaxpr, JaxprEqn, Literal
from jaxinit._base.types import Leaf
from jaxinit._jaxpr.rewrite import traits
from jaxinit._jaxpr.walk import AnyJaxpr, Atom, Walker, opened


@dataclasses.dataclass(frozen=True)
class Shared:
    """A jaxpr as a value, so that equal ones share a compiled program."""

    fingerprint: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Shared":
        return cls(_fingerprint(jaxpr), jaxpr)


@dataclasses.dataclass(frozen=True)
class _Itself:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    identity: int
    value: object = dataclasses.field(compare=False)


class _Numbering(Walker[Hashable]):
    """Names each value by its place in the program. Whole structures are compared, not digests."""

    def __init__(self) -> None:
        self.steps: list[Hashable] = []

    def constant(self, value: Leaf, atom: Atom) -> Hashable:
        return isinstance(atom, Literal), atom.aval, _exact(value)

    def step(self, equation: JaxprEqn, operands: list[Hashable]) -> list[Hashable]:
        params = tuple((name, _exact(value)) for name, value in equation.params.items())
        results = tuple(var.aval for var in equation.outvars)
        self.steps.append((equation.primitive, params, equation.ctx, tuple(operands), results))
        return [(len(self.steps), position) for position in range(len(results))]


def _fingerprint(closed: AnyJaxpr) -> Hashable:
    jaxpr, consts = opened(closed)
    inputs = [*jaxpr.constvars[len(consts) :], *jaxpr.invars]
    numbering = _Numbering()
    outputs = numbering.walk(closed, range(len(inputs)))
    # Unlike a tuple, a frozenset remembers its hash.
    return frozenset([(tuple(var.aval for var in inputs), *numbering.steps, tuple(outputs))])


# Only of jaxprs that hold no array, which their owner could change.
_INNER: "weakref.WeakKeyDictionary[AnyJaxpr, Hashable]" = weakref.WeakKeyDictionary()


def _exact(value: object) -> Hashable:
    if isinstance(value, AnyJaxpr):
        if value in _INNER:
            return _INNER[value]
        fingerprint = _fingerprint(value)
        if not traits("", {"jaxpr": value}).embeds:
            _INNER[value] = fingerprint
        return fingerprint
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_exact, value))
    if isinstance(value, float | complex | np.ndarray | np.generic):
        # By bytes, which tell 0.0 from -0.0.
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return _Itself(id(value), value)
    return type(value), value
