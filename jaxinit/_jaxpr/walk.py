"""The one walker over jaxprs. A reader or a rewriter says what each equation gives."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import jax

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.compat import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    dce_jaxpr,
)
from jaxinit._base.types import Leaf

Atom = Var | Literal
AnyJaxpr = Jaxpr | ClosedJaxpr
_Value = TypeVar("_Value")


def opened(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[Leaf]]:
    """Return an open or closed jaxpr's equations and constants."""
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", None) or jaxpr), list(getattr(jaxpr, "consts", ()))


def type_of(atom: Atom) -> Any:
    return atom.aval


def is_key(atom: Atom) -> bool:
    return is_key_dtype(getattr(atom.aval, "dtype", bool))


def assembled(
    inputs: Sequence[Var], equations: Sequence[JaxprEqn], outputs: Sequence[Atom]
) -> Jaxpr:
    """A jaxpr with no constants."""
    effects = {effect for equation in equations for effect in equation.effects}
    origin = DebugInfo("jaxinit", "initialize", None, None)
    return Jaxpr([], inputs, outputs, equations, effects, origin)


def pruned(jaxpr: Jaxpr, arguments: Sequence[_Value]) -> tuple[Jaxpr, list[_Value]]:
    """Keep only what the outputs and side effects need, and return the arguments that it takes."""
    jaxpr, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return jaxpr, [value for value, keep in zip(arguments, used, strict=True) if keep]


def inner_jaxprs(params: dict[str, Any]) -> Iterator[AnyJaxpr]:
    for value in params.values():
        for item in value if type(value) is tuple else (value,):
            if isinstance(item, AnyJaxpr):
                yield item


def with_inner(equation: JaxprEqn, change: Callable[[AnyJaxpr], AnyJaxpr]) -> JaxprEqn:
    """The equation with `change` applied to each jaxpr among its parameters."""
    new = {id(inner): change(inner) for inner in inner_jaxprs(equation.params)}
    if all(id(inner) == old for old, inner in new.items()):
        return equation

    def swap(value: object) -> object:
        return tuple(map(swap, value)) if type(value) is tuple else new.get(id(value), value)

    return equation.replace(params={name: swap(v) for name, v in equation.params.items()})


def callee(equation: JaxprEqn) -> AnyJaxpr | None:
    """The jaxpr that an equation only calls, with the equation's own operands and results."""
    name, params = equation.primitive.name, equation.params
    if name in ("jit", "remat2", "checkpoint"):
        return params["jaxpr"]
    return params["call_jaxpr"] if name in _CALLS else None


_CALLS = ("closed_call", "call", "custom_jvp_call", "custom_vjp_call")


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many carried. The rest are stacks."""
    body, _ = opened(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Atom], each: Sequence[Atom]) -> int:
        ranks = ([getattr(atom.aval, "ndim", 0) for atom in side] for side in (outer, each))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried


def bind(equation: JaxprEqn, operands: Sequence[Leaf]) -> list[Leaf]:
    """Apply one equation to values. The caller enters its context, `equation.ctx.manager`."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


class Walker(abc.ABC, Generic[_Value]):
    """Gives each variable of a jaxpr a value: an array, or what a reader knows of one."""

    @abc.abstractmethod
    def step(self, equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        """The values of an equation's results."""

    @abc.abstractmethod
    def constant(self, value: Leaf, atom: Atom) -> _Value:
        """The value of a literal or a constant."""

    def walk(self, closed: AnyJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = opened(closed)
        known = map(self.constant, consts, jaxpr.constvars)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*known, *arguments], strict=True))

        def read(atoms: Sequence[Atom]) -> list[_Value]:
            return [self.constant(a.val, a) if isinstance(a, Literal) else values[a] for a in atoms]

        for equation in jaxpr.eqns:
            results = self.step(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)


class Evaluator(Walker[Leaf]):
    """Computes a jaxpr, or traces it again under a transformation."""

    def step(self, equation: JaxprEqn, operands: list[Leaf]) -> Sequence[Leaf]:
        with equation.ctx.manager:
            return bind(equation, operands)

    def constant(self, value: Leaf, atom: Atom) -> Leaf:
        return value

    def retrace(self, closed: AnyJaxpr, types: Sequence[object]) -> AnyJaxpr:
        """What this walker makes of a jaxpr for arguments of these types, open if it was."""
        new = jax.make_jaxpr(lambda *arguments: self.walk(closed, arguments))(*types)
        return new if isinstance(closed, ClosedJaxpr) else opened(new)[0]
