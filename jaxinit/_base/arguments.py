"""Arguments as people type them, turned into clean values or into errors that name the fix."""

import difflib
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxinit._base.compat import is_traced
from jaxinit._base.text import plain
from jaxinit._base.types import Number, Shape

_Word = TypeVar("_Word", bound=str)


class Default(int):
    """An integer default that can be told from the same value given by the caller."""


IN_AXIS, OUT_AXIS = Default(-2), Default(-1)


def any_given(*values: object) -> bool:
    """Whether the caller gave any of these arguments, whose defaults are `Default`s."""
    return not all(isinstance(value, Default) for value in values)


def spelling(name: str) -> str:
    """The form in which names are compared: no letter case, hyphens or underscores."""
    return name.strip().lower().replace("-", "").replace("_", "")


def choice(name: str, value: object, known: Iterable[_Word]) -> _Word:
    """Return the known word that `value` spells."""
    words = {spelling(word): word for word in known}
    typed = spelling(value) if isinstance(value, str) else ""
    if typed in words:
        return words[typed]
    near = difflib.get_close_matches(typed, words, n=1)
    hint = f" Did you mean {words[near[0]]!r}?" if near else ""
    options = plain(", ".join(words.values()))
    raise ValueError(f"Unknown {name} {value!r}.{hint} Choose from: {options}.")


def literal(name: str, value: _Word, kind: object) -> _Word:
    """Return the member of a `Literal` type that `value` spells."""
    return choice(name, value, get_args(kind))


def flag(name: str, value: object) -> bool:
    """Return a truth value; the text "false" is false."""
    if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    return choice(name, value, ("true", "false")) == "true"


def is_sharded(value: object) -> bool:
    """Whether this is a real array on several devices."""
    return isinstance(value, jax.Array) and not is_traced(value) and len(value.devices()) > 1


def snapshot(value: object, dtype: DTypeLike | None = None) -> Number:
    """Return a Python scalar, or an array that the caller can no longer change."""
    if is_traced(*jax.tree.leaves(value)):
        return jnp.asarray(value)
    if dtype is None and is_sharded(value) and np.ndim(value):  # type: ignore[arg-type]
        return value
    array = np.asarray(value, dtype)
    if array.ndim == 0:
        return array.item()
    if array.flags.writeable or not (isinstance(value, jax.Array) or array.flags.owndata):
        array = array.copy()
        array.flags.writeable = False
    return array


def number(name: str, value: object, *, infinite: bool = False) -> Number:
    """Return a real number or an array of them. Tracers pass unchecked."""
    try:
        if value is None or any(map(np.iscomplexobj, jax.tree.leaves(value))):
            raise TypeError
        real = snapshot(value, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a real number, got {value!r}.") from None
    if not is_traced(real) and np.any(np.isnan(real) if infinite else ~np.isfinite(real)):
        raise ValueError(f"{name} must be a {'' if infinite else 'finite '}number, got {real}.")
    return real


def violated(test: Callable[..., Number], *values: Number) -> bool:
    """Whether `test` is true anywhere. It cannot be known of tracers, which pass."""
    return not is_traced(*values) and bool(np.any(test(*values)))


def non_negative(name: str, value: object, hint: str = "") -> Number:
    if violated(lambda x: x < 0, value := number(name, value)):
        raise ValueError(f"{name} must be 0 or more, got {value}.{hint}")
    return value


def positive(name: str, value: object) -> Number:
    if violated(lambda x: x <= 0, value := number(name, value)):
        raise ValueError(f"{name} must be more than 0, got {value}.")
    return value


def integer(name: str, value: Number, minimum: int | None = None) -> int:
    try:
        whole = int(value)
        if whole != float(value):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
    if minimum is not None and whole < minimum:
        raise ValueError(f"{name} must be {minimum} or more, got {whole}.")
    return whole


def one_axis(name: str, value: object) -> int:
    if isinstance(value, float):  # a gain, in the place that PyTorch has for it
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    return integer(name, value)


def is_mapping(value: object) -> bool:
    """Whether this stands for a dict. Some config libraries' do not say that they are Mappings."""
    return isinstance(value, Mapping) or all(hasattr(type(value), n) for n in ("keys", "items"))


def is_sequence(value: object) -> bool:
    return np.iterable(value) and not isinstance(value, str | type) and not is_mapping(value)


def several(value: Any) -> tuple[Any, ...]:
    """Return a tuple, from None, one item or a list of them."""
    return () if value is None else tuple(value) if is_sequence(value) else (value,)


def integers(name: str, value: object, minimum: int | None = None) -> tuple[int, ...]:
    """Return a tuple of integers, from one or several."""
    return tuple(integer(name, v, minimum) for v in ([None] if value is None else several(value)))


def axes(name: str, value: object) -> tuple[int, ...]:
    """Return a tuple of axes, from one or several."""
    return tuple(one_axis(name, v) for v in ([None] if value is None else several(value)))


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
        sizes = tuple(
            [
                n if type(n) is int or jax.export.is_symbolic_dim(n) else operator.index(n)
                for n in given
            ]
        )
    except TypeError:
        raise TypeError(f"shape must be a tuple of fixed integers, got {shape!r}.") from None
    for size in sizes:
        if type(size) is int and size < 0:
            raise ValueError(f"shape must not have a negative size, got {sizes}.")
    return cast(Shape, sizes)


def is_static(shape: Shape) -> bool:
    return all(type(size) is int for size in shape)


def as_dtype(dtype: DTypeLike | None, *, inexact: bool = True, meant: str = "") -> np.dtype | None:
    """Return a dtype, or None for the default. `meant` is shown when a number stands there."""
    if dtype is None or dtype is float:
        return None
    if isinstance(dtype, numbers.Number | np.ndarray | jax.Array):
        hint = f" Did you mean {meant}?" if meant else ""
        raise TypeError(f"dtype must be a dtype, got the number {dtype}.{hint}")
    try:
        parsed: Any = dtype.strip().lower() if isinstance(dtype, str) else dtype
        parsed = parsed if is_key_dtype(parsed) else jnp.dtype(parsed)
    except TypeError:
        raise TypeError(f"dtype must be a dtype such as 'bfloat16', got {dtype!r}.") from None
    if inexact and not jnp.issubdtype(parsed, jnp.inexact):
        raise ValueError(
            f"dtype must be floating point, got {parsed}. Draw in float32, then quantize."
        )
    return parsed


def is_key_dtype(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_float(leaf: object) -> bool:
    """Whether this is an array, or the shape of one, of real or complex floating-point numbers."""
    kinds = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
    return isinstance(leaf, kinds) and jnp.issubdtype(leaf.dtype, jnp.inexact)
