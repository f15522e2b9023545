"""Factories by name, for initializers and for presets."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from jaxinit._base.arguments import choice, is_mapping, spelling
from jaxinit._base.config import Call, Config, as_data, decode, record
from jaxinit._base.text import plain

_Made = TypeVar("_Made")


class Registry(Generic[_Made]):
    """One namespace. What its factories make remembers the call, and so has a config.

    Args:
        noun: What it holds, for errors.
        made: Their class.
        options_from: The namespace of configs that stand among the options, if not this one.
    """

    def __init__(
        self, noun: str, made: type[_Made], options_from: "Registry[Any] | None" = None
    ) -> None:
        self._noun, self._made, self._options_from = noun, made, options_from or self
        self._factories: dict[str, Callable[..., _Made]] = {}

    def __contains__(self, factory: object) -> bool:
        return any(factory is each for each in self._factories.values())

    def names(self) -> list[str]:
        return sorted(self._factories)

    def get(self, name: object, options: Mapping[str, object]) -> _Made:
        """Call a factory, given by its name or by a config, over which the options win."""
        config = as_data(name) if is_mapping(name) else {"name": name}
        return self._make(config | as_data(options))

    def _make(self, config: Config) -> _Made:
        options = {"name" if spelling(str(k)) == "name" else k: v for k, v in config.items()}
        if "name" not in options:
            raise ValueError(f"A config needs a 'name', got the keys {list(config)}.")
        factory = self._factories[choice(self._noun, options.pop("name"), self.names())]
        taken = inspect.signature(factory).parameters
        spelt = {spelling(name): name for name in taken}
        names = [
            key if key in taken else spelt.get(spelling(str(key)), str(key)) for key in options
        ]
        values = (decode(value, self._options_from._make) for value in options.values())
        return factory(**dict(zip(names, values, strict=True)))

    def add(
        self,
        names: Sequence[str],
        function: Callable[..., object],
        finish: Callable[[Any, Call], _Made],
        check: Callable[[tuple[object, ...]], None] = lambda _: None,
    ) -> Callable[..., _Made]:
        """Enter a function, and return the factory that stands for it.

        Args:
            names: Its name, then its aliases.
            function: It takes every argument by keyword too.
            finish: Makes the factory's result from the function's, and from the call.
            check: Sees the positional arguments first.
        """
        name, signature = names[0], inspect.signature(function)
        for parameter in signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(
                    f"{name} must take {parameter.name} by keyword, as a config gives it."
                )
            if parameter.name == "name":
                raise TypeError(f"{name} cannot have an argument 'name', which a config reserves.")
        rest = next((p.name for p in signature.parameters.values() if p.kind == p.VAR_KEYWORD), "")

        @functools.wraps(function)
        def factory(*args: object, **kwargs: object) -> _Made:
            check(args)
            args, kwargs = tuple(map(_kept, args)), {k: _kept(v) for k, v in kwargs.items()}
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                takes = ", ".join(signature.parameters) or "no arguments"
                raise TypeError(plain(f"{name}(): {error}. It takes {takes}.")) from None
            given |= given.pop(rest, {})
            call = Call(name, factory, {key: record(value) for key, value in given.items()})
            return finish(function(*args, **kwargs), call)

        # `help` shows what the factory returns, not what the function does.
        vars(factory)["__signature__"] = signature.replace(return_annotation=self._made.__name__)
        for each in names:
            self._claim(each, factory)
        return factory

    def _claim(self, name: str, factory: Callable[..., _Made]) -> None:
        """Only a factory's own redefinition, as in a notebook, may replace it."""
        for taken, owner in list(self._factories.items()):
            if spelling(taken) == spelling(name):
                same = ("__module__", "__qualname__")
                if any(getattr(owner, each) != getattr(factory, each) for each in same):
                    raise ValueError(f"The name {name!r} is taken by {taken!r}. Choose another.")
                del self._factories[taken]
        self._factories[name] = factory


def _kept(argument: object) -> object:
    return tuple(argument) if isinstance(argument, Iterator) else argument
