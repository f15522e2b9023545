"""Initializers by name."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec

import jax
import numpy as np

from jaxinit._initializers.arguments import choice, spelling
from jaxinit._initializers.base import Initializer
from jaxinit._initializers.config import Call, decode, identity, record
from jaxinit._initializers.foreign import Foreign

_P = ParamSpec("_P")
InitializerLike = Callable[..., Any] | str | Mapping[str, Any]

_FACTORIES: dict[str, Callable[..., Initializer]] = {}


def register(
    name: str, *aliases: str
) -> Callable[[Callable[_P, Callable[..., Any]]], Callable[_P, Initializer]]:
    """Register a factory of initializers under a name.

    What the factory returns gains equality, a repr, pickling and `to_config`.

    Args:
        name: Its name for `get`. Letter case, `-` and `_` are ignored.
        aliases: Other names for it.

    Example:
        >>> @jaxinit.register("signs")
        ... def signs(size=1.0):
        ...     return lambda key, shape, dtype: size * jax.random.rademacher(key, shape, dtype)
        >>> jaxinit.get("Signs", size="1e-1")
        signs(size=0.1)
    """
    if not isinstance(name, str):
        raise TypeError(f"register needs a name, got {name!r}. Write @jaxinit.register('name').")

    def decorate(function: Callable[_P, Callable[..., Any]]) -> Callable[_P, Initializer]:
        bind = binder(name, function)

        @functools.wraps(function)
        def factory(*args: _P.args, **kwargs: _P.kwargs) -> Initializer:
            if _is_draw(args):
                raise TypeError(
                    f"{name} makes an initializer, but was called as one, with a key and a shape. "
                    f"Write kernel_init={name}(), with the parentheses."
                )
            given = [tuple(a) if isinstance(a, Iterator) else a for a in (*args, *kwargs.values())]
            positional: Any = given[: len(args)]
            named: Any = dict(zip(kwargs, given[len(args) :], strict=True))
            options = {k: _own(v) for k, v in bind(*positional, **named).items()}
            init = function(*positional, **named)
            if not callable(init):
                raise TypeError(f"{name} must return a function (key, shape, dtype), got {init!r}.")
            if not isinstance(init, Initializer):
                init = Foreign.of(init, (function, identity(options)))
            return init.made_by(Call(name, factory, options))

        for each in (name, *aliases):
            claim(_FACTORIES, each, factory)
        return factory

    return decorate


def binder(name: str, function: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """Return a function from a call's arguments to a record of them by name."""
    signature = inspect.signature(function)
    rest = None
    for parameter in signature.parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise TypeError(f"{name} must take {parameter.name} by keyword, as a config gives it.")
        if parameter.name == "name":
            raise TypeError(f"{name} cannot have an argument 'name', which a config reserves.")
        if parameter.kind == parameter.VAR_KEYWORD:
            rest = parameter.name

    def bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no arguments"
            raise TypeError(f"{name}(): {error}. It takes {takes}.") from None
        extra = given.pop(rest, {}) if rest else {}
        return record(given | extra)

    return bind


def claim(table: dict[str, Any], name: str, factory: Callable[..., Any]) -> None:
    """Enter a factory in a table. Only its own redefinition, as in a notebook, may replace one."""
    for taken, owner in list(table.items()):
        if spelling(taken) == spelling(name):
            if (owner.__module__, owner.__qualname__) != (factory.__module__, factory.__qualname__):
                raise ValueError(f"The name {name!r} is taken by {taken!r}. Choose another.")
            del table[taken]
    table[name] = factory


def _is_draw(args: tuple[Any, ...]) -> bool:
    dtype = getattr(args[0], "dtype", None) if len(args) > 1 else None
    if dtype is None or not isinstance(args[1], tuple | list):
        return False
    return dtype == np.uint32 or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _own(option: Any) -> Any:
    """Replace JAX's zeros and ones by ours, which have a config."""
    if isinstance(option, tuple):
        return tuple(map(_own, option))
    for name in ("zeros", "ones"):
        if option is getattr(jax.nn.initializers, name):
            return get(name)
    return option


def names() -> list[str]:
    """Return every name that `get` knows, sorted.

    Example:
        >>> "trunc_normal" in jaxinit.names()
        True
    """
    return sorted(_FACTORIES)


def get(name: str | Mapping[str, Any], /, **options: Any) -> Initializer:
    """Make an initializer from its name and options, or from a `to_config()` dict.

    Args:
        name: A registered name, in any letter case, or a dict `{"name": ..., **options}`.
        options: The factory's arguments. They may be as YAML delivers them, and win over a dict's.

    Example:
        >>> jaxinit.get("Xavier") == jaxinit.xavier_uniform()
        True
        >>> jaxinit.get({"name": "normal", "stddev": "2e-2"})
        normal(stddev=0.02)
    """
    if isinstance(name, Mapping):
        if "name" not in name:
            raise ValueError(f"A config needs a 'name', got the keys {list(name)}.")
        options = {**name, **options}
        name = options.pop("name")
    factory = _FACTORIES[choice("initializer", name, names())]
    return factory(**{key: decode(option, get) for key, option in options.items()})


def as_initializer(argument: str, init: InitializerLike) -> Initializer:
    """Return an `Initializer`, from one, from any JAX initializer, a name or a config."""
    init = _own(init)
    if isinstance(init, Initializer):
        return init
    if isinstance(init, str | Mapping):
        return get(init)
    if not callable(init):
        raise TypeError(
            f"{argument} must be an initializer, got {init!r}. For a value, use jaxinit.constant."
        )
    name = getattr(init, "__name__", "")
    if init in _FACTORIES.values() or init is getattr(jax.nn.initializers, name, None):
        raise TypeError(f"{argument} got the factory {name}. Write {name}(), with the parentheses.")
    return Foreign.of(init)
