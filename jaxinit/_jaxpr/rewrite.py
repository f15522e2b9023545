"""Edits of a jaxpr that leave its values as they are."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxinit._base.compat import Jaxpr, JaxprEqn, Literal, Var
from jaxinit._base.types import Leaf
from jaxinit._jaxpr.walk import (
    AnyJaxpr,
    Atom,
    Evaluator,
    Walker,
    assembled,
    bind,
    callee,
    inner_jaxprs,
    opened,
    type_of,
    with_inner,
)

_PLACING = ("device_put", "sharding_constraint", "shard_map", "reshard")


class Traits(NamedTuple):
    """What a primitive does besides computing, itself or anywhere inside."""

    places: bool  # it chooses devices
    embeds: bool  # it holds an array that is not an operand


_TRAITS: "weakref.WeakKeyDictionary[AnyJaxpr, Traits]" = weakref.WeakKeyDictionary()


def traits(name: str, params: dict[str, object]) -> Traits:
    if not params:
        return Traits(False, False)
    found = [Traits(name in _PLACING or bool(own_shardings(params)), False)]
    for closed in inner_jaxprs(params):
        if closed not in _TRAITS:
            jaxpr, consts = opened(closed)
            inner = [traits(e.primitive.name, e.params) for e in jaxpr.eqns]
            _TRAITS[closed] = Traits(
                *map(any, zip(Traits(False, bool(consts)), *inner, strict=True))
            )
        found.append(_TRAITS[closed])
    return found[0] if len(found) == 1 else Traits(*map(any, zip(*found, strict=True)))


def own_shardings(params: dict[str, Leaf]) -> list[jax.sharding.Sharding]:
    """The shardings that a `jit` was given."""
    given = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return [each for each in given if isinstance(each, jax.sharding.Sharding)]


def frozen(value: Leaf) -> Leaf:
    """A value that its owner can no longer change."""
    return copy.deepcopy(value) if isinstance(value, np.ndarray) else value


class _Inliner(Walker[Atom]):
    def __init__(self, opens: Callable[[JaxprEqn], bool]) -> None:
        self.opens = opens
        self.constants: dict[Var, Leaf] = {}
        self.equations: list[JaxprEqn] = []

    def constant(self, value: Leaf, atom: Atom) -> Atom:
        if isinstance(atom, Literal) and not np.ndim(value):
            return atom
        self.constants[var := Var(atom.aval)] = frozen(value)
        return var

    def step(self, equation: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        if (inner := callee(equation)) is not None:
            places, embeds = traits(equation.primitive.name, equation.params)
            if not places and (embeds or self.opens(equation)):
                return self.walk(inner, operands)
        outputs = [Var(var.aval) for var in equation.outvars]
        self.equations.append(equation.replace(invars=operands, outvars=outputs))
        return outputs


def inlined(closed: AnyJaxpr, opens: Callable[[JaxprEqn], bool]) -> tuple[Jaxpr, list[Leaf]]:
    """Open some calls, and all that hold arrays. Those become the new jaxpr's first arguments."""
    inliner, inputs = _Inliner(opens), [Var(var.aval) for var in opened(closed)[0].invars]
    outputs = inliner.walk(closed, inputs)
    jaxpr = assembled([*inliner.constants, *inputs], inliner.equations, outputs)
    return jaxpr, list(inliner.constants.values())


def mapped(closed: AnyJaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> AnyJaxpr:
    """Apply `change` to every equation at any depth, and take copies of the arrays inside."""
    jaxpr, consts = opened(closed)
    equations = [change(with_inner(e, lambda inner: mapped(inner, change))) for e in jaxpr.eqns]
    if not consts and all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True)):
        return closed
    jaxpr = jaxpr.replace(eqns=equations)
    if isinstance(closed, Jaxpr) and not consts:
        return jaxpr
    return type(closed)(jaxpr, list(map(frozen, consts)))  # type: ignore[call-arg]


class Unpinned(Evaluator):
    """Computes a jaxpr that was traced on an explicit mesh, under automatic axes."""

    def step(self, equation: JaxprEqn, operands: list[Leaf]) -> Sequence[Leaf]:
        if equation.primitive.name == "reshard":
            return operands
        if (inner := callee(equation)) is not None:
            return self.walk(inner, operands)
        free = {name: None for name in ("sharding", "out_sharding") if name in equation.params}
        if equation.primitive.name == "sharding_constraint":
            free = {}
        equation = with_inner(equation, self._inner)
        mesh = jax.sharding.get_abstract_mesh()
        with equation.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
            return bind(equation.replace(params=equation.params | free), operands)

    def _inner(self, closed: AnyJaxpr) -> AnyJaxpr:
        kinds = map(type_of, opened(closed)[0].invars)
        types = [jax.ShapeDtypeStruct(k.shape, k.dtype, weak_type=k.weak_type) for k in kinds]
        return self.retrace(closed, types)


def can_unpin(closed: AnyJaxpr) -> bool:
    """Whether no equation names the axes of the explicit mesh itself."""
    return all(
        equation.primitive.name not in ("shard_map", "mesh_cast")
        and all(map(can_unpin, inner_jaxprs(equation.params)))
        for equation in opened(closed)[0].eqns
    )
