"""Reading and running jaxprs. The semi-public parts of JAX that this takes are all used here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

__all__ = ["Jaxpr", "JaxprEqn", "Literal", "Var"]

Atom = Var | Literal


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def opened(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """Return an open or closed jaxpr's equations and constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def plain_call(equation: JaxprEqn) -> Any:
    """The jaxpr that an equation only calls, so that it can stand in the call's place, or None."""
    name, params = equation.primitive.name, equation.params
    if name in ("remat2", "checkpoint"):
        return params["jaxpr"]
    if name == "closed_call":
        return params["call_jaxpr"]
    if name == "jit":
        placed = (*params["in_shardings"], *params["out_shardings"])
        if not any(isinstance(sharding, jax.sharding.Sharding) for sharding in placed):
            return params["jaxpr"]
    return None


def is_key(atom: Atom) -> bool:
    return jax.dtypes.issubdtype(getattr(atom.aval, "dtype", bool), jax.dtypes.prng_key)


def as_function(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    """The function that a jaxpr with no constants computes."""
    run = jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))

    def initialize(*arguments: Any) -> list[Any]:
        return run(*arguments)

    return initialize


def pruned(closed: Any, arguments: Sequence[Any], outputs: list[Atom]) -> tuple[Jaxpr, list[Any]]:
    """Keep only what `outputs` and side effects need, and return the arguments that it takes."""
    jaxpr, consts = opened(closed)
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars], outvars=outputs)
    jaxpr, used = dce_jaxpr(jaxpr, [True] * len(outputs))
    return jaxpr, [value for value, keep in zip([*consts, *arguments], used, strict=True) if keep]


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply one equation to values. The caller enters its context, `equation.ctx.manager`."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def interpret(
    jaxpr: Jaxpr, arguments: Sequence[Any], step: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Walk a jaxpr from its constants and arguments, with `step` giving each equation's results."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, step(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)
