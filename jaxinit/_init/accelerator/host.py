"""Operations that NumPy does exactly as XLA would, with no wait for the compiler."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.compat import JaxprEqn, Literal, Var, is_traced
from jaxinit._base.types import Leaf, Shape
from jaxinit._jaxpr.walk import Atom, is_key, type_of
from jaxinit._sampling import keys
from jaxinit._sampling.bits import is_default_threefry
from jaxinit._sampling.chunks import LARGE, filled, is_free


def _is_plain_number(value: Leaf) -> bool:
    kind = jax.typeof(value)
    is_special = is_key_dtype(kind.dtype) or kind.dtype == jax.dtypes.float0
    return not (kind.ndim or is_special or is_traced(value) or getattr(value, "committed", False))


def cast_number(
    name: str, operands: Sequence[Leaf], params: Mapping[str, Any]
) -> np.ndarray | None:
    """The result of a cast that changes no number, or else None."""
    if name != "convert_element_type" or params["weak_type"] or params.get("sharding"):
        return None
    if not _is_plain_number(operands[0]):
        return None
    number = np.asarray(operands[0], jax.typeof(operands[0]).dtype)
    is_exact = params["new_dtype"] == number.dtype or (
        number.dtype.kind != "c" and number in (0, 1)
    )
    return number.astype(params["new_dtype"]) if is_exact else None


def constant_array(name: str, operands: Sequence[Leaf], params: Mapping[str, Any]) -> Array | None:
    """The result of casting a number or of filling an array with it, or else None."""
    if not jax.sharding.get_abstract_mesh().empty or len(operands) != 1:
        return None
    if (number := cast_number(name, operands, params)) is not None:
        return jax.device_put(number)
    if name != "broadcast_in_dim" or params.get("sharding") or not _is_plain_number(operands[0]):
        return None
    kind = jax.typeof(operands[0])
    if kind.weak_type or math.prod(params["shape"]) >= LARGE:
        return None
    return filled(np.asarray(operands[0]), params["shape"], kind.dtype)


def _slice(
    x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Leaf:
    return x[tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(1)))]


# Each takes keys as their words, on a last axis.
_BOOKKEEPING: dict[str, Callable[..., Leaf]] = {
    "random_fold_in": keys.fold_in,
    "random_split": lambda x, shape, **_: keys.split(x, shape),
    "random_wrap": lambda x, **_: x,
    "random_unwrap": lambda x: x,
    "slice": _slice,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "add": np.add,
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
}


def without_bookkeeping(equations: Sequence[JaxprEqn], values: dict[Var, Leaf]) -> list[JaxprEqn]:
    """Derive keys and counters in NumPy, into `values`. Return the equations that are left.

    Such a key is entered as its words.
    """
    known: dict[Atom, np.ndarray] = {}
    for var, value in values.items():
        if is_key(var):
            words = keys.words_of(value)
            known |= {} if words is None else {var: words}
        elif _is_count(var) and is_free(value):
            known[var] = np.asarray(value)
    left = []
    for equation in equations:
        rule, outputs = _BOOKKEEPING.get(equation.primitive.name), equation.outvars
        operands = [
            np.asarray(a.val, type_of(a).dtype) if isinstance(a, Literal) else known.get(a)
            for a in (equation.invars if rule else ())
        ]
        is_whole = all(x is not None and x.dtype.kind in "iu" for x in operands)
        if rule is None or not is_whole or not _gives_keys_or_counts(equation):
            left.append(equation)
            continue
        with np.errstate(over="ignore"):
            results = rule(*operands, **equation.params)
        results = results if equation.primitive.multiple_results else [results]
        new = dict(zip(outputs, map(np.asarray, results), strict=True))
        known.update(new)  # type: ignore[arg-type]
        values.update(new)
    return left


def _is_count(var: Var) -> bool:
    kind = type_of(var)
    return kind.dtype == np.uint32 and kind.shape[-1:] in ((), (2,)) and not kind.weak_type


def _gives_keys_or_counts(equation: JaxprEqn) -> bool:
    output = equation.outvars[0]
    if equation.params.get("out_sharding") or equation.params.get("sharding"):
        return False
    if not is_key(output):
        return _is_count(output)
    if equation.primitive.name != "random_split":
        return type_of(output).dtype == jax.random.key_dtype("threefry2x32")
    with equation.ctx.manager:
        return is_default_threefry(output.aval)
