"""Rules, presets, and the choice of an initializer for each parameter."""

import contextlib
import dataclasses
import difflib
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

from jaxinit._initializers.arguments import choice
from jaxinit._initializers.base import Initializer
from jaxinit._initializers.config import Call, identity
from jaxinit._initializers.registry import InitializerLike, as_initializer, binder, claim
from jaxinit._model.layers import KINDS, ROLES
from jaxinit._model.parameters import Parameter

_P = ParamSpec("_P")
Choices = Mapping[str, InitializerLike | None]
Chooser = Callable[[Sequence[Parameter]], Choices]
Globs = str | Sequence[str]

_PRESETS: dict[str, Callable[..., "Preset"]] = {}


class NoMatchError(ValueError):
    """A scheme needs a parameter that the model does not have."""


def several(value: Any) -> tuple[Any, ...]:
    """Return a tuple, from None, one item or a list of them."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


def globs(name: str, value: Globs | None) -> tuple[str, ...]:
    if not all(isinstance(glob, str) for glob in several(value)):
        raise TypeError(
            f"{name} must be a glob such as 'head/*', or a list of them, got {value!r}."
        )
    return several(value)


def matches(path: str, patterns: tuple[str, ...]) -> bool:
    """Whether a path fits one of the globs, in which `*` also crosses `/`."""
    return any(path == glob or fnmatch.fnmatchcase(path, glob) for glob in patterns)


def nearest(patterns: tuple[str, ...], parameters: Sequence[Parameter]) -> str:
    """The paths most like the globs, for an error."""
    described = {p.path: f"{p.path} ({p.layer} {p.role})" for p in parameters}
    target = " ".join(patterns).replace("*", "")
    paths = difflib.get_close_matches(target, described, n=5, cutoff=0) if target else [*described]
    return ", ".join(described[path] for path in paths[:5]) or "none: the model has no parameters"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Rule:
    """An initializer for the parameters that meet all the given conditions.

    Each condition may also be a list, any item of which will do.

    Args:
        init: Any JAX initializer, or the name or config of one of jaxinit's.
        path: A glob over "a/b/kernel", in which `*` also crosses `/`.
        layer: A kind of layer, such as "dense", or the class of a module around the parameter.
        role: "kernel", "bias", "scale", "embedding", "recurrent_kernel" and so on. Without it, to
            overwrite a norm's scale or give a bias random values is an error; "*" allows it.

    Example:
        >>> jaxinit.Rule(jaxinit.zeros, path="head/*")
        Rule(zeros, path='head/*')
    """

    init: Initializer
    path: tuple[str, ...]
    layer: tuple[str | type, ...]
    role: tuple[str, ...]

    def __init__(
        self,
        init: InitializerLike,
        *,
        path: Globs | None = None,
        layer: str | type | Sequence[str | type] | None = None,
        role: str | Sequence[str] | None = None,
    ) -> None:
        for name, given in (("path", path), ("layer", layer), ("role", role)):
            if given is not None and not several(given):
                raise ValueError(f"{name} is empty, so the rule would match nothing.")
        vars(self).update(
            init=as_initializer("init", init),
            path=globs("path", path),
            layer=tuple(
                k if isinstance(k, type) else choice("layer", k, KINDS) for k in several(layer)
            ),
            role=tuple(choice("role", each, (*ROLES, "*")) for each in several(role)),
        )

    def __repr__(self) -> str:
        conditions = {"path": self.path, "layer": self.layer, "role": self.role}
        shown = (f", {k}={v[0] if len(v) == 1 else v!r}" for k, v in conditions.items() if v)
        return f"Rule({self.init}{''.join(shown)})"

    def _matches(self, parameter: Parameter) -> bool:
        if self.role and "*" not in self.role and parameter.role not in self.role:
            return False
        if self.path and not matches(parameter.path, self.path):
            return False
        classes = tuple(layer for layer in self.layer if isinstance(layer, type))
        in_class = classes and any(issubclass(cls, classes) for cls in parameter.classes)
        return bool(not self.layer or parameter.layer in self.layer or in_class)

    def choose(self, parameters: Sequence[Parameter]) -> Choices:
        chosen = {p.path: self.init for p in parameters if self._matches(p)}
        if not chosen:
            raise NoMatchError(
                f"{self} matches no parameter. The nearest: {nearest(self.path, parameters)}."
            )
        return chosen


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Preset:
    """A scheme that computes its choices from the model's description; see `register_scheme`."""

    call: Call
    choose: Chooser

    def __repr__(self) -> str:
        return repr(self.call)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preset) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return Call.replay, (self.call,)

    def _identity(self) -> Any:
        return self.call.factory, identity(self.call.options)


def register_scheme(
    name: str, *aliases: str
) -> Callable[[Callable[_P, Chooser]], Callable[_P, Preset]]:
    """Register a preset: a factory of functions from a model's parameters to `{path: init}`.

    Parameters that the function leaves out, or maps to None, are left to later rules.

    Args:
        name: Its name as a scheme. Letter case, `-` and `_` are ignored.
        aliases: Other names for it.

    Example:
        >>> @jaxinit.register_scheme("small_kernels")
        ... def small_kernels(gain=0.1):
        ...     init = jaxinit.lecun_normal(gain=gain)
        ...     return lambda parameters: {p.path: init for p in parameters if p.role == "kernel"}
        >>> small_kernels(gain=0.5)
        small_kernels(gain=0.5)
    """

    def decorate(function: Callable[_P, Chooser]) -> Callable[_P, Preset]:
        bind = binder(name, function)

        @functools.wraps(function)
        def factory(*args: _P.args, **kwargs: _P.kwargs) -> Preset:
            return Preset(Call(name, factory, bind(*args, **kwargs)), function(*args, **kwargs))

        for each in (name, *aliases):
            claim(_PRESETS, each, factory)
        return factory

    return decorate


Scheme = str | Rule | Preset | Sequence["Scheme"]
Steps = tuple[Rule | Preset, ...]


def as_steps(scheme: Scheme | None) -> Steps:
    """Return a scheme's rules and presets, in order."""
    if isinstance(scheme, Rule | Preset):
        return (scheme,)
    if isinstance(scheme, str):
        return (_PRESETS[choice("scheme", scheme, sorted(_PRESETS))](),)
    if scheme is None or isinstance(scheme, list | tuple):
        return tuple(step for item in scheme or () for step in as_steps(item))
    if scheme in _PRESETS.values():
        return (scheme(),)  # type: ignore[operator]
    hint = f" Write Rule({scheme}, role='kernel')." if callable(scheme) else ""
    raise TypeError(
        f"scheme must be a name, a Rule, a preset or a list of them, got {scheme!r}.{hint}"
    )


def assign(
    parameters: Sequence[Parameter], steps: Steps, *, partial: bool
) -> list[tuple[Parameter, Rule | Preset]]:
    """Return each matched weight once, with its initializer and the step that chose it.

    If these are only a `partial` list of the model's parameters, a step may match none of them.
    """
    known = {parameter.path for parameter in parameters}
    first: dict[str, tuple[int, Initializer]] = {}
    for position, step in enumerate(steps):
        choices: Choices = {}
        with contextlib.suppress(*[NoMatchError] if partial else []):
            choices = step.choose(parameters)
        for path, init in choices.items():
            if path not in known:
                raise ValueError(f"{step} chose {path!r}, which is not a parameter's path.")
            if init is not None and path not in first:
                first[path] = position, as_initializer(f"{step}'s choice for {path}", init)

    only_custom = {parameter.layer for parameter in parameters} == {"custom"}
    if steps and only_custom and not first and not partial:
        raise NoMatchError(
            f"{list(steps)} would change nothing, because jaxinit knows none of this model's "
            f"layers: {nearest((), parameters)}. Use Rule(init, path=...), or register_layer."
        )

    weights = defaultdict(list)
    for parameter in parameters:
        if parameter.path in first:
            position, init = first[parameter.path]
            weights[parameter.index].append((position, parameter, init))
    assigned = []
    for aliases in weights.values():
        (position, parameter, init), *others = sorted(aliases, key=lambda a: (a[0], a[1].path))
        step = steps[position]
        for later, alias, other in others:
            settled = isinstance(step, Rule) and isinstance(steps[later], Preset)
            if other != init and not settled:
                raise ValueError(
                    f"{parameter.path} and {alias.path} are one tied weight, but {step} gives it "
                    f"{init} and {steps[later]} gives it {other}. Put a rule for both first."
                )
        assigned.append((dataclasses.replace(parameter, initializer=init), step))
    return assigned
