"""Turn a piece that is an elementwise function of random bits into a kernel for every shape."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.compat import JaxprEqn, Var, compiler_options
from jaxinit._base.types import Leaf
from jaxinit._init.accelerator.rewrite import is_threefry_bits
from jaxinit._jaxpr.fingerprint import Shared
from jaxinit._jaxpr.rewrite import traits
from jaxinit._jaxpr.walk import Atom, Evaluator, callee, is_key, opened, type_of
from jaxinit._sampling.bits import from_index, is_default_threefry
from jaxinit._sampling.chunks import chunk_length
from jaxinit._sampling.running import SAMPLER_NAME, chunk_of

_ELEMENTWISE = frozenset([
    "abs", "add", "and", "bitcast_convert_type", "clamp", "convert_element_type", "copy", "cos",
    "div", "eq", "erf", "erf_inv", "exp", "expm1", "ge", "gt", "integer_pow", "le", "log", "log1p",
    "logistic", "lt", "max", "min", "mul", "ne", "neg", "nextafter", "not", "or", "pow", "rsqrt",
    "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin",
    "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor",
])  # fmt: skip


class _NotElementwiseError(Exception):
    pass


class _Chunk(Evaluator):
    """Computes one chunk. Each value is one number, or has one entry for each of the chunk's."""

    def __init__(self, size: int, start: Array) -> None:
        self._size, self._start = size, start

    def constant(self, value: Leaf, atom: Atom) -> Leaf:
        if type_of(atom).size != 1:
            raise _NotElementwiseError
        return jnp.reshape(value, ()) if np.ndim(value) else value

    def step(self, equation: JaxprEqn, operands: list[Leaf]) -> Sequence[Leaf]:
        name, params = equation.primitive.name, equation.params
        if (inner := callee(equation)) is not None and not traits(name, params).places:
            return self.walk(inner, operands)
        is_full = [type_of(var).size for var in equation.outvars] == [self._size]
        if name == SAMPLER_NAME and is_full and is_default_threefry(operands[0]):
            program = params["structure"].unflatten(operands[1:])
            return [_program(program.with_shape(()), operands[0], self._start)]
        if is_threefry_bits(equation) and is_full and not operands[0].ndim:
            return [_bits(operands[0], self._start, params["bit_width"])]
        is_number = not any(map(np.ndim, operands))
        if name in ("squeeze", "broadcast_in_dim") or (
            name == "reshape" and not params["dimensions"]
        ):
            if is_number or is_full:  # entries keep their flat order, or are all the same
                return operands[:1]
        elif name in _ELEMENTWISE and (is_number or is_full) and _keeps_shape(equation):
            if not is_number and name in ("select_n", "clamp"):
                operands = [
                    x if np.ndim(x) else lax.broadcast(x, (chunk_length(),)) for x in operands
                ]
            return super().step(equation, operands)
        raise _NotElementwiseError


def _keeps_shape(equation: JaxprEqn) -> bool:
    """Whether it is no `bitcast_convert_type` to a type of another width."""
    ranks = [type_of(atom).ndim for atom in equation.invars]
    return type_of(equation.outvars[0]).ndim == max(ranks)


@jax.jit(static_argnums=2)
def _bits(key: Array, start: Array, width: int) -> Array:
    return jax.random.bits(from_index(key, start), (chunk_length(),), f"uint{width}")


_program = jax.jit(chunk_of)


@lru_cache(maxsize=1024)
def chunk_kernel(piece: Shared) -> jax.stages.Wrapped | None:
    """A function of the piece's operands, with keys as their words, and of a start; or None."""
    inputs, (output, *others) = piece.jaxpr.invars, piece.jaxpr.outvars
    # Only a draw of jaxinit's may read an array: the table of its numbers.
    read = {
        v
        for e in piece.jaxpr.eqns
        for v in e.invars[: 1 if e.primitive.name == SAMPLER_NAME else None]
    }
    if others or type_of(output).weak_type or any(type_of(v).size != 1 for v in read & {*inputs}):
        return None
    if any(
        v not in inputs
        for e in piece.jaxpr.eqns
        if e.primitive.name == SAMPLER_NAME
        for v in e.invars[1:]
    ):
        return None

    def given(var: Var, x: Array) -> Array:
        if is_key(var):
            return jax.random.wrap_key_data(x, impl="threefry2x32")
        return x.reshape(()) if x.ndim and var in read else x

    def chunk(*arguments: Array) -> Array:
        *operands, start = arguments
        (values,) = _Chunk(type_of(output).size, start).walk(
            piece.jaxpr, list(map(given, inputs, operands))
        )
        if not np.ndim(values):
            raise _NotElementwiseError
        return values

    words = jax.ShapeDtypeStruct((2,), np.uint32)
    if any(
        is_key(var) and (type_of(var).ndim or not is_default_threefry(var.aval)) for var in inputs
    ):
        return None
    try:
        traced = jax.make_jaxpr(chunk)(
            *(words if is_key(v) else v.aval for v in inputs), np.uint32(0)
        )
    except _NotElementwiseError:
        return None
    jaxpr, consts = opened(traced)
    return None if consts else _jitted(Shared.of(jaxpr))


@lru_cache(maxsize=256)
def _jitted(kernel: Shared) -> jax.stages.Wrapped:
    def jaxinit_chunk(*operands: Leaf) -> Array:
        return Evaluator().walk(kernel.jaxpr, operands)[0]

    return jax.jit(jaxinit_chunk, compiler_options=compiler_options())
