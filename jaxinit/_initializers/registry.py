"""Initializers by name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxinit._base.arguments import is_key_dtype, is_mapping
from jaxinit._base.config import Call, identity
from jaxinit._base.registry import Registry
from jaxinit._base.types import Leaf
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.foreign import foreign

_P = ParamSpec("_P")
InitializerLike: TypeAlias = Callable[..., ArrayLike] | str | Mapping[str, Any]
"""An initializer of any library, or the name or config of one of jaxinit's."""

INITIALIZERS = Registry("initializer", NamedInitializer)


def register(
    name: str, *aliases: str
) -> Callable[[Callable[_P, Callable[..., ArrayLike]]], Callable[_P, NamedInitializer]]:
    """Register a factory of initializers under a name.

    What the factory returns gains equality, a repr, pickling and `to_config`.

    Args:
        name: Its name for `get`. Letter case, `-` and `_` are ignored.
        *aliases: Other names for it.

    Returns:
        A decorator for the factory.

    Examples:
        >>> @jaxinit.register("signs")
        ... def signs(size=1.0):
        ...     return lambda key, shape, dtype: size * jax.random.rademacher(key, shape, dtype)
        >>> jaxinit.get("Signs", size="1e-1")
        signs(size=0.1)
    """
    if not isinstance(name, str):
        raise TypeError(f"register needs a name, got {name!r}. Write @jaxinit.register('name').")

    def refuse_draw(args: tuple[Leaf, ...]) -> None:
        dtype = getattr(args[0], "dtype", None) if len(args) > 1 else None
        is_key = dtype is not None and (dtype == np.uint32 or is_key_dtype(dtype))
        if is_key and isinstance(args[1], tuple | list):
            raise TypeError(
                f"{name} makes an initializer, but was called as one, with a key and a shape. "
                f"Write kernel_init={name}(), with the parentheses."
            )

    def finish(init: Callable[..., ArrayLike], call: Call) -> NamedInitializer:
        if not callable(init):
            raise TypeError(f"{name} must return a function (key, shape, dtype), got {init!r}.")
        call = dataclasses.replace(call, options={k: _own(v) for k, v in call.options.items()})
        if not isinstance(init, NamedInitializer):
            init = foreign(init, (call.factory, identity(call.options)))
        return NamedInitializer(init.recipe, init.dtype, call)

    return lambda function: INITIALIZERS.add((name, *aliases), function, finish, refuse_draw)


def _own(option: object) -> object:
    """Replace JAX's zeros and ones by ours, which have a config."""
    if isinstance(option, tuple):
        return tuple(map(_own, option))
    for name in ("zeros", "ones"):
        if option is getattr(jax.nn.initializers, name):
            return get(name)
    return option


def names() -> list[str]:
    """Return every name that `get` knows, sorted.

    Returns:
        A list of names.

    Examples:
        >>> "trunc_normal" in jaxinit.names()
        True
    """
    return INITIALIZERS.names()


def get(name: str | Mapping[str, Any], /, **options: object) -> NamedInitializer:
    """Make an initializer from its name and options, or from a `to_config()` dict.

    Args:
        name: A registered name, in any letter case, or a dict `{"name": ..., **options}`.
        **options: The factory's arguments. They may be text, as from YAML, and win over a dict's.

    Returns:
        The initializer.

    Examples:
        >>> jaxinit.get("Xavier") == jaxinit.xavier_uniform()
        True
        >>> jaxinit.get({"name": "normal", "stddev": "2e-2"})
        normal(stddev=0.02)
    """
    return INITIALIZERS.get(name, options)


def as_initializer(argument: str, init: object) -> NamedInitializer:
    """Return an `NamedInitializer`, from one, from any JAX initializer, a name or a config."""
    init = _own(init)
    if isinstance(init, NamedInitializer):
        return init
    if isinstance(init, str) or is_mapping(init):
        return INITIALIZERS.get(init, {})
    if not callable(init):
        raise TypeError(
            f"{argument} must be an initializer, got {init!r}. For a value, use jaxinit.constant."
        )
    name = getattr(init, "__name__", "")
    if init in INITIALIZERS or init is getattr(jax.nn.initializers, name, None):
        raise TypeError(f"{argument} got the factory {name}. Write {name}(), with the parentheses.")
    return foreign(init)
