"""Edits that make a jaxpr quicker to compile and to run, and leave its values as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxinit._model.jaxprs import (
    Atom,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    bind,
    interpret,
    is_jaxpr,
    is_key,
    opened,
    plain_call,
)
from jaxinit._sampling.bits import is_default_threefry, random_bits


def pinned(closed: Any) -> list[tuple[Atom, Any]]:
    """For each output, its value before any final sharding constraint, and the spec that it has."""
    jaxpr, _ = opened(closed)
    constraints = {e.outvars[0]: e for e in jaxpr.eqns if e.primitive.name == "sharding_constraint"}
    outputs: list[tuple[Atom, Any]] = []
    for atom in jaxpr.outvars:
        sharding = atom.aval.sharding  # type: ignore[attr-defined]
        if isinstance(atom, Var) and atom in constraints:
            constraint = constraints[atom]
            atom, sharding = constraint.invars[0], constraint.params["sharding"]
        axes = getattr(sharding, "spec", ())
        spec = PartitionSpec(*(None if a is PartitionSpec.UNCONSTRAINED else a for a in axes))
        if isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh):
            outputs.append((atom, jax.NamedSharding(sharding.mesh, spec)))
        else:
            outputs.append((atom, spec if any(spec) else None))
    return outputs


def inlined(
    jaxpr: Jaxpr, arguments: Sequence[Atom], known: dict[Var, Any], equations: list[JaxprEqn]
) -> list[Atom]:
    """Append the equations, with calls opened up so that their parameters can be cut apart.

    Returns the outputs, and enters the constants of the opened calls in `known`.
    """
    names: dict[Var, Atom] = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

    for equation in map(_with_free_index, jaxpr.eqns):
        callee = plain_call(equation)
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            callee = equation.params["call_jaxpr"]  # nothing here is differentiated
        # A sampler's own jit stays shut: its one trace is quick to recognize again.
        shut = equation.primitive.name == "jit" and len(equation.outvars) == 1
        if callee is None or (shut and len(callee.eqns) > 2):
            outputs: list[Any] = [Var(var.aval) for var in equation.outvars]
            equations.append(equation.replace(invars=read(equation.invars), outvars=outputs))
        else:
            inner, consts = opened(callee)
            constvars = [Var(var.aval) for var in inner.constvars]
            known.update(zip(constvars, consts, strict=True))
            outputs = inlined(inner, constvars + read(equation.invars), known, equations)
        names.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _replaced(equation: JaxprEqn, function: Callable[[Any], Any]) -> JaxprEqn:
    """The one equation that `function` makes of the operand, if it gives the very same type."""
    (operand,), (output,) = equation.invars, equation.outvars
    with equation.ctx.manager:
        jaxpr, consts = opened(jax.make_jaxpr(function)(operand.aval))
    if consts or len(jaxpr.eqns) != 1 or jaxpr.outvars[0].aval != output.aval:
        return equation
    (new,) = jaxpr.eqns
    return new.replace(invars=[operand, *new.invars[1:]], outvars=[output])


def _with_free_index(equation: JaxprEqn) -> JaxprEqn:
    """Make `keys[i]` one program for every i."""
    if equation.primitive.name != "slice" or equation.params["strides"] is not None:
        return equation
    operand: Any = equation.invars[0].aval
    if not (is_key(equation.invars[0]) or operand.dtype == np.uint32):
        return equation
    starts = list(map(np.uint32, equation.params["start_indices"]))
    sizes = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    return _replaced(equation, lambda keys: lax.dynamic_slice(keys, starts, sizes))


def unpinned(jaxpr: Any) -> Callable[..., list[Any]]:
    """The function of a jaxpr that was traced on an explicit mesh, without its shardings.

    It raises NotImplementedError on control flow, whose inner jaxprs have shardings too.
    """
    inner, consts = opened(jaxpr)

    def step(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if equation.primitive.name == "reshard":
            return operands
        if (callee := plain_call(equation)) is not None:
            return unpinned(callee)(*operands)
        if any(map(is_jaxpr, equation.params.values())):
            raise NotImplementedError(equation.primitive.name)
        free = {name: None for name in ("sharding", "out_sharding") if name in equation.params}
        mesh = jax.sharding.get_abstract_mesh()
        with equation.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
            return bind(equation.replace(params=equation.params | free), operands)

    return lambda *arguments: interpret(inner, [*consts, *arguments], step)


@jax.jit(static_argnums=(1, 2))
def _fused_bits(keys: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    draw = lambda key: random_bits(key, width, shape)  # noqa: E731
    for _ in keys.shape:
        draw = jax.vmap(draw)
    return draw(keys)


def with_fused_bits(value: Any) -> Any:
    """Swap JAX's Threefry bits for the same bits fused, anywhere inside a jaxpr or a parameter."""
    if type(value) is tuple:
        items = tuple(map(with_fused_bits, value))
        return value if _same(items, value) else items
    if not is_jaxpr(value):
        return value
    jaxpr, _ = opened(value)
    equations = list(map(_fuse, jaxpr.eqns))
    if _same(equations, jaxpr.eqns):
        return value
    fused = jaxpr.replace(eqns=equations)
    return fused if value is jaxpr else value.replace(jaxpr=fused)


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _fuse(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name != "random_bits":
        params = {name: with_fused_bits(value) for name, value in equation.params.items()}
        unchanged = _same(params.values(), equation.params.values())
        return equation if unchanged else equation.replace(params=params)
    options = dict(equation.params)
    width, shape = options.pop("bit_width"), options.pop("shape")
    with equation.ctx.manager:
        threefry = is_default_threefry(equation.invars[0].aval)
    # An option that we do not know might change the bits.
    if not threefry or options not in ({}, {"num_streams": 1, "out_sharding": None}):
        return equation
    return _replaced(equation, lambda keys: _fused_bits(keys, width, shape))
