"""The call that made an initializer or a preset, as a repr, a JSON-safe dict and an identity."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxinit._base.arguments import is_mapping, is_sharded, snapshot
from jaxinit._base.compat import is_traced
from jaxinit._base.text import plain

Config = dict[str, Any]

MOST_LEVELS, MOST_REPEATED = 100, 100_000

# YAML 1.1 leaves a float with an exponent as text, and JSON has no other way to write infinity.
_NUMBER_AS_TEXT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)[eE][-+]?\d+|inf|nan)")


@dataclasses.dataclass(frozen=True)
class Call:
    """A registered factory and the arguments that it was given."""

    name: str
    factory: Callable[..., object]
    options: Mapping[str, object]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={_show(value)}" for name, value in self.options.items())
        return plain(f"{self.name}({shown})")

    def replay(self) -> object:
        return self.factory(**self.options)

    def to_config(self) -> Config:
        return {"name": self.name} | {k: _encode(k, v) for k, v in self.options.items()}


def _is_dtype(value: object) -> bool:
    if isinstance(value, type) and issubclass(value, np.generic):
        return True
    return isinstance(value, np.dtype | type(jnp.float32)) or value in (complex, int, bool)


def record(value: object) -> object:
    """Return a copy of an argument that later changes to the original do not reach."""
    if value is float:  # as a dtype, it means the default
        return None
    if isinstance(value, list | tuple | range):
        return tuple(map(record, value))
    if isinstance(value, dict):
        return {key: record(item) for key, item in value.items()}
    return snapshot(value) if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def identity(value: object) -> Hashable:
    """Return something hashable that is equal exactly when the values are."""
    if isinstance(value, tuple):
        return tuple(map(identity, value))
    if isinstance(value, Mapping):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if is_sharded(value) and value.is_fully_addressable:  # type: ignore[attr-defined]
        return identity(np.asarray(value))
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    try:
        hash(value)
    except TypeError:
        return cast(Hashable, type(value)), id(value)
    return (type(value), id(value)) if is_traced(value) else value


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray) or is_sharded(value):
        return f"<{value.dtype} array of shape {value.shape}>"
    if isinstance(value, tuple) and len(value) > 8 and isinstance(value[0], tuple):
        return f"<{len(value)} rows>"
    return repr(np.dtype(value).name if not is_traced(value) and _is_dtype(value) else value)


def _encode(name: str, value: Any) -> object:
    if isinstance(value, tuple | list):
        return [_encode(name, item) for item in value]
    if isinstance(value, Mapping):
        return {key: _encode(name, item) for key, item in value.items()}
    if isinstance(value, np.ndarray) or is_sharded(value):
        return {"array": _encode(name, value.tolist()), "dtype": value.dtype.name}
    if isinstance(value, complex):
        return {"complex": _encode(name, [value.real, value.imag])}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "to_config"):
        return value.to_config()
    if not is_traced(value) and _is_dtype(value):
        return np.dtype(value).name
    raise TypeError(
        f"to_config() cannot write {name}={value!r}. Use concrete numbers, and jaxinit's own "
        "initializers or ones from a factory under @jaxinit.register."
    )


def as_data(config: object) -> Any:
    """Return a config from any library as dicts and tuples, if it is within the limits."""
    seen: dict[int, object] = {}
    repeated = 0

    def visit(value: Any, depth: int, again: bool) -> object:
        nonlocal repeated
        repeated += again
        if depth > MOST_LEVELS:
            raise ValueError(f"A config may be nested {MOST_LEVELS} deep, and this one is deeper.")
        if repeated > MOST_REPEATED:
            raise ValueError(
                f"A config's aliases may repeat {MOST_REPEATED:,} values, and these repeat more."
            )
        if isinstance(value, str | bytes | float | int):
            return value
        if not (is_mapping(value) or isinstance(value, Sequence)):
            return value
        again, seen[id(value)] = again or id(value) in seen, value
        if is_mapping(value):
            return {key: visit(item, depth + 1, again) for key, item in value.items()}
        return tuple([visit(item, depth + 1, again) for item in value])

    return visit(config, 0, False)


def decode(value: object, nested: Callable[[Config], object]) -> Any:
    """Undo `to_config` and YAML for one option. `nested` reads an initializer's config."""
    if isinstance(value, tuple):
        return tuple([decode(item, nested) for item in value])
    if isinstance(value, str) and _NUMBER_AS_TEXT.fullmatch(value):
        return float(value)
    if not isinstance(value, dict):
        return value
    if value.keys() == {"array", "dtype"}:
        return np.array(decode(value["array"], nested), jnp.dtype(value["dtype"]))
    if value.keys() == {"complex"}:
        return complex(*decode(value["complex"], nested))
    if "name" in value:
        return nested(value)
    return {key: decode(item, nested) for key, item in value.items()}
