"""Edits that make an equation quicker to compile and to run, and leave its values as they are."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax import Array, lax

from jaxinit._base.compat import JaxprEqn
from jaxinit._base.types import Shape
from jaxinit._jaxpr.walk import is_key, opened, type_of
from jaxinit._sampling.bits import is_default_threefry, on_one_device, random_bits


def opens(equation: JaxprEqn) -> bool:
    """Whether to open a call, so that the parameters that it makes can be cut apart."""
    # A sampler's own jit stays shut: its one trace is quick to recognize again.
    is_sampler = equation.primitive.name == "jit" and len(equation.outvars) == 1
    return not is_sampler or len(equation.params["jaxpr"].eqns) <= 2


def _replaced(equation: JaxprEqn, function: Callable[[Array], Array]) -> JaxprEqn:
    """The one equation that `function` makes of the operand, if it gives the very same type."""
    (operand,), (output,) = equation.invars, equation.outvars
    with equation.ctx.manager:
        jaxpr, consts = opened(jax.make_jaxpr(function)(operand.aval))
    if consts or len(jaxpr.eqns) != 1 or jaxpr.outvars[0].aval != output.aval:
        return equation
    (new,) = jaxpr.eqns
    return new.replace(invars=[operand, *new.invars[1:]], outvars=[output])


def with_free_index(equation: JaxprEqn) -> JaxprEqn:
    """Make `keys[i]` one program for every i."""
    if equation.primitive.name != "slice" or equation.params["strides"] is not None:
        return equation
    if not (is_key(equation.invars[0]) or type_of(equation.invars[0]).dtype == np.uint32):
        return equation
    starts = list(map(np.uint32, equation.params["start_indices"]))
    sizes = type_of(equation.outvars[0]).shape
    return _replaced(equation, lambda keys: lax.dynamic_slice(keys, starts, sizes))


@jax.jit(static_argnums=(1, 2))
def _fused_bits(keys: Array, width: int, shape: Shape) -> Array:
    draw = functools.partial(random_bits, width=width, shape=shape)
    with on_one_device(False):  # this trace is kept for every caller
        return functools.reduce(lambda inner, _: jax.vmap(inner), keys.shape, cast(Any, draw))(keys)


def has_default_key(equation: JaxprEqn) -> bool:
    """Whether its first operand gives JAX's default bits, under the settings of its own time."""
    with equation.ctx.manager:
        return is_default_threefry(equation.invars[0].aval)


def is_threefry_bits(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "random_bits":
        return False
    options = {k: v for k, v in equation.params.items() if k not in ("bit_width", "shape")}
    # An option that we do not know might change the bits.
    return has_default_key(equation) and options in ({}, {"num_streams": 1, "out_sharding": None})


def fuse_bits(equation: JaxprEqn) -> JaxprEqn:
    """Swap JAX's Threefry bits for the same bits fused."""
    if not is_threefry_bits(equation):
        return equation
    width, shape = equation.params["bit_width"], equation.params["shape"]
    return _replaced(equation, lambda keys: _fused_bits(keys, width, shape))
