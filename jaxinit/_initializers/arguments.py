"""Arguments as people type them, turned into clean values or into errors that name the fix."""

import difflib
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinit._sampling.bits import Shape
from jaxinit._sampling.rounding import is_traced

Number = Any  # a float, a read-only NumPy array or a tracer
Axes = int | Iterable[int]
DType = Any


class Default(int):
    """An integer default that can be told from the same value given by the caller."""


IN_AXIS, OUT_AXIS = Default(-2), Default(-1)


def any_given(*values: Any) -> bool:
    """Whether the caller gave any of these arguments, whose defaults are `Default`s."""
    return not all(isinstance(value, Default) for value in values)


def spelling(name: str) -> str:
    """The form in which names are compared: no letter case, hyphens or underscores."""
    return name.strip().lower().replace("-", "").replace("_", "")


def choice(name: str, value: Any, known: Iterable[str]) -> str:
    """Return the known word that `value` spells."""
    words = {spelling(word): word for word in known}
    typed = spelling(value) if isinstance(value, str) else ""
    if typed in words:
        return words[typed]
    near = difflib.get_close_matches(typed, words, n=1)
    hint = f" Did you mean {words[near[0]]!r}?" if near else ""
    raise ValueError(f"Unknown {name} {value!r}.{hint} Choose from: {', '.join(words.values())}.")


def flag(name: str, value: Any) -> bool:
    """Return a truth value; the text "false" is false."""
    if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    return choice(name, value, ("true", "false")) == "true"


def snapshot(value: Any, dtype: DType = None) -> Any:
    """Return a Python scalar, or an array that the caller can no longer change."""
    if is_traced(*jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value, dtype)
    if array.ndim == 0:
        return array.item()
    if array.flags.writeable or not (isinstance(value, jax.Array) or array.flags.owndata):
        array = array.copy()
        array.flags.writeable = False
    return array


def number(name: str, value: Any, *, infinite: bool = False) -> Number:
    """Return a real number or an array of them. Tracers pass unchecked."""
    try:
        if value is None or any(map(np.iscomplexobj, jax.tree.leaves(value))):
            raise TypeError
        value = snapshot(value, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a real number, got {value!r}.") from None
    if not is_traced(value) and np.any(np.isnan(value) if infinite else ~np.isfinite(value)):
        raise ValueError(f"{name} must be a {'' if infinite else 'finite '}number, got {value}.")
    return value


def violated(test: Any, *values: Number) -> bool:
    """Whether `test` is true anywhere. It cannot be known of tracers, which pass."""
    return not is_traced(*values) and bool(np.any(test(*values)))


def non_negative(name: str, value: Any, hint: str = "") -> Number:
    value = number(name, value)
    if violated(lambda x: x < 0, value):
        raise ValueError(f"{name} must be 0 or more, got {value}.{hint}")
    return value


def positive(name: str, value: Any) -> Number:
    value = number(name, value)
    if violated(lambda x: x <= 0, value):
        raise ValueError(f"{name} must be more than 0, got {value}.")
    return value


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        whole = int(value)
        # A float where an axis belongs is a gain, in the place that PyTorch has for it.
        if whole != float(value) or (isinstance(value, float) and name.endswith("axis")):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
    if minimum is not None and whole < minimum:
        raise ValueError(f"{name} must be {minimum} or more, got {whole}.")
    return whole


def is_sequence(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def integers(name: str, value: Any, minimum: int | None = None) -> tuple[int, ...]:
    """Return a tuple of integers, from one or several."""
    return tuple(integer(name, v, minimum) for v in (value if is_sequence(value) else [value]))


def for_each_axis(name: str, values: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Repeat a single value for each of `count` spatial axes."""
    if len(values) not in (1, count):
        raise ValueError(
            f"{name} needs one value, or one for each of the {count} spatial axes, got {values}."
        )
    return values * (count // len(values))


def axis_in(name: str, axis: int, shape: Shape) -> int:
    """Return the axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name}={axis} is not an axis of shape {shape}.")
    return axis % len(shape)


def as_shape(shape: Any) -> Shape:
    """Return a tuple of integers or, under `jax.export`, symbolic sizes."""
    try:
        given = shape if np.iterable(shape) else [shape]
        sizes = tuple([n if type(n) is int else _size(n) for n in given])
    except TypeError:
        raise TypeError(f"shape must be a tuple of fixed integers, got {shape!r}.") from None
    for size in sizes:
        if type(size) is int and size < 0:
            raise ValueError(f"shape must not have a negative size, got {sizes}.")
    return sizes


def _size(size: Any) -> Any:
    return size if jax.export.is_symbolic_dim(size) else operator.index(size)


def as_dtype(dtype: DType, *, inexact: bool = True, meant: str = "") -> np.dtype | None:
    """Return a dtype, or None for the default. `meant` is shown when a number stands there."""
    if dtype is None or dtype is float:
        return None
    if isinstance(dtype, numbers.Number | np.ndarray | jax.Array):
        hint = f" Did you mean {meant}?" if meant else ""
        raise TypeError(f"dtype must be a dtype, got the number {dtype}.{hint}")
    try:
        parsed = jnp.dtype(dtype.strip().lower() if isinstance(dtype, str) else dtype)
    except TypeError:
        raise TypeError(f"dtype must be a dtype such as 'bfloat16', got {dtype!r}.") from None
    if inexact and not jnp.issubdtype(parsed, jnp.inexact):
        raise ValueError(
            f"dtype must be floating point, got {parsed}. Draw in float32, then quantize."
        )
    return parsed
