"""The call that made an initializer, as a repr, a JSON-safe dict and a key for equality."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinit._initializers.arguments import snapshot
from jaxinit._sampling.rounding import is_traced

# YAML 1.1 leaves a float with an exponent as text, and JSON has no other way to write infinity.
_NUMBER_AS_TEXT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)[eE][-+]?\d+|inf|nan)")


@dataclasses.dataclass(frozen=True)
class Call:
    """A registered factory and the arguments that it was given."""

    name: str
    factory: Callable[..., Any]
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={_show(value)}" for name, value in self.options.items())
        return f"{self.name}({shown})"

    def replay(self) -> Any:
        return self.factory(**self.options)

    def to_config(self) -> dict[str, Any]:
        return {"name": self.name} | {k: _encode(k, v) for k, v in self.options.items()}


def _is_dtype(value: Any) -> bool:
    if isinstance(value, type) and issubclass(value, np.generic):
        return True
    return isinstance(value, np.dtype | type(jnp.float32)) or value in (complex, int, bool)


def record(value: Any) -> Any:
    """Return a copy of an argument that later changes to the original do not reach."""
    if value is float:  # as a dtype, it means the default
        return None
    if isinstance(value, list | tuple | range):
        return tuple(map(record, value))
    if isinstance(value, dict):
        return {key: record(item) for key, item in value.items()}
    return snapshot(value) if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def identity(value: Any) -> Any:
    """Return something hashable that is equal exactly when the values are."""
    if isinstance(value, tuple):
        return tuple(map(identity, value))
    if isinstance(value, Mapping):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    try:
        hash(value)
    except TypeError:
        return type(value), id(value)
    return (type(value), id(value)) if is_traced(value) else value


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{value.dtype} array of shape {value.shape}>"
    return repr(np.dtype(value).name if not is_traced(value) and _is_dtype(value) else value)


def _encode(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_encode(name, item) for item in value]
    if isinstance(value, Mapping):
        return {key: _encode(name, item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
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


def decode(value: Any, nested: Callable[[Mapping[str, Any]], Any]) -> Any:
    """Undo `to_config` and YAML for one option. `nested` reads an initializer's config."""
    if isinstance(value, list | tuple):
        return tuple(decode(item, nested) for item in value)
    if isinstance(value, str) and _NUMBER_AS_TEXT.fullmatch(value):
        return float(value)
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"array", "dtype"}:
        return np.array(decode(value["array"], nested), jnp.dtype(value["dtype"]))
    if value.keys() == {"complex"}:
        return complex(*decode(value["complex"], nested))
    if "name" in value:
        return nested(value)
    return {key: decode(item, nested) for key, item in value.items()}
