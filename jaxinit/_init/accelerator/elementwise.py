"""Turn a piece that is an elementwise function of random bits into a kernel for every shape."""

from collections.abc import Sequence
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.compat import Jaxpr, JaxprEqn, Var, compiler_options
from jaxinit._base.types import Leaf, PyTree
from jaxinit._init.accelerator.rewrite import has_default_key, is_threefry_bits
from jaxinit._jaxpr.fingerprint import Shared
from jaxinit._jaxpr.rewrite import traits
from jaxinit._jaxpr.walk import Atom, Evaluator, callee, is_key, opened, type_of
from jaxinit._sampling.bits import from_index, is_default_threefry
from jaxinit._sampling.chunks import Span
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

    def __init__(self, size: int, span: Span) -> None:
        self._size, self._span = size, span

    def constant(self, value: Leaf, atom: Atom) -> Leaf:
        if type_of(atom).size != 1:
            raise _NotElementwiseError
        return jnp.reshape(value, ()) if np.ndim(value) else value

    def step(self, equation: JaxprEqn, operands: list[Leaf]) -> Sequence[Leaf]:
        name, params = equation.primitive.name, equation.params
        if (inner := callee(equation)) is not None and not traits(name, params).places:
            return self.walk(inner, operands)
        is_full = [type_of(var).size for var in equation.outvars] == [self._size]
        if _is_draw(equation) and is_full and has_default_key(equation):
            program = params["structure"].unflatten(operands[1:])
            return [_program(program.with_shape(()), operands[0], self._span)]
        if is_threefry_bits(equation) and is_full and not operands[0].ndim:
            return [_bits(operands[0], self._span, params["bit_width"])]
        is_number = not any(map(np.ndim, operands))
        if name in ("squeeze", "broadcast_in_dim") or (
            name == "reshape" and not params["dimensions"]
        ):
            if is_number or is_full:  # entries keep their flat order, or are all the same
                return operands[:1]
        elif name in _ELEMENTWISE and (is_number or is_full) and _keeps_shape(equation):
            if not is_number and name in ("select_n", "clamp"):
                operands = [jnp.broadcast_to(x, self._span.axes) for x in operands]
            return super().step(equation, operands)
        raise _NotElementwiseError


def _keeps_shape(equation: JaxprEqn) -> bool:
    """Whether it is no `bitcast_convert_type` to a type of another width."""
    ranks = [type_of(atom).ndim for atom in equation.invars]
    return type_of(equation.outvars[0]).ndim == max(ranks)


@jax.jit(static_argnums=2)
def _bits(key: Array, span: Span, width: int) -> Array:
    return jax.random.bits(from_index(key, span.start), span.axes, f"uint{width}")


_program = jax.jit(chunk_of)


def _chunk(piece: Jaxpr, *arguments: PyTree) -> Array:
    *operands, span = arguments
    read = _read_as_numbers(piece)

    def given(var: Var, x: Array) -> Array:
        if is_key(var):
            return jax.random.wrap_key_data(x, impl="threefry2x32")
        return x.reshape(()) if x.ndim and var in read else x

    walker = _Chunk(type_of(piece.outvars[0]).size, span)
    (values,) = walker.walk(piece, list(map(given, piece.invars, operands)))
    if not np.ndim(values):
        raise _NotElementwiseError
    return values.reshape(span.shape)


def _read_as_numbers(piece: Jaxpr) -> set[Atom]:
    """Only a draw of jaxinit's may read an array: the table of its numbers."""
    return {v for e in piece.eqns for v in e.invars[: 1 if _is_draw(e) else None]}


def _is_draw(equation: JaxprEqn) -> bool:
    return equation.primitive.name == SAMPLER_NAME


def _has_fit_ends(piece: Jaxpr) -> bool:
    """Whether it makes one array from single default keys, numbers, and given tables."""
    inputs, (output, *others) = {*piece.invars}, piece.outvars
    tables = {v for e in piece.eqns if _is_draw(e) for v in e.invars[1:]}
    keys = [type_of(var) for var in inputs if is_key(var)]
    return (
        not (others or type_of(output).weak_type)
        and tables <= inputs
        and all(type_of(var).size == 1 for var in _read_as_numbers(piece) & inputs)
        and all(not key.ndim and is_default_threefry(key) for key in keys)
    )


@lru_cache(maxsize=1024)
def chunk_kernel(piece: Shared, top_level: bool) -> jax.stages.Wrapped | None:
    """A function of the piece's operands, with keys as their words, and of a `Span`; or None."""
    if not _has_fit_ends(piece.jaxpr):
        return None
    words = jax.ShapeDtypeStruct((2,), np.uint32)
    operands = [words if is_key(var) else var.aval for var in piece.jaxpr.invars]
    try:
        sample = jax.make_jaxpr(partial(_chunk, piece.jaxpr))(*operands, Span(np.uint32(0), (2,)))
    except _NotElementwiseError:
        return None
    jaxpr, consts = opened(sample)
    # Pieces whose samples are the same program give the same entries, so the first serves for all.
    return None if consts else _jitted(Shared(Shared.of(jaxpr).fingerprint, piece.jaxpr), top_level)


@lru_cache(maxsize=256)
def _jitted(piece: Shared, top_level: bool) -> jax.stages.Wrapped:
    def jaxinit_chunk(*arguments: PyTree) -> Array:
        return _chunk(piece.jaxpr, *arguments)

    return jax.jit(jaxinit_chunk, compiler_options=compiler_options() if top_level else None)
