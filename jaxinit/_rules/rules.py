"""Rules and presets: the steps of a scheme."""

import contextlib
import dataclasses
import enum
import fnmatch
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, Literal, ParamSpec, TypeAlias, get_args

from jaxinit._base.arguments import choice, several, spelling
from jaxinit._base.config import Call, as_data, identity
from jaxinit._base.registry import Registry
from jaxinit._base.types import Globs, Role
from jaxinit._frameworks.known import layer_kinds
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.registry import INITIALIZERS, InitializerLike, as_initializer
from jaxinit._parameters.parameter import Parameter, nearest

_P = ParamSpec("_P")


class Keep(enum.Enum):
    """In a rule, `jaxinit.keep` leaves a parameter alone, and no later step touches it.

    In `init` it has the model's own start, and in `reinit` its present value.

    Example:
        >>> jaxinit.Rule(jaxinit.keep, path="head/*")
        Rule(keep, path='head/*')
    """

    KEEP = "keep"

    def __repr__(self) -> str:
        return "keep"

    __str__ = __repr__


keep: Final = Keep.KEEP
Choices: TypeAlias = Mapping[str, InitializerLike | Keep | None]
Chooser: TypeAlias = Callable[[Sequence[Parameter]], Choices]


def as_choice(argument: str, init: object) -> NamedInitializer | Keep:
    is_keep = init is keep or (isinstance(init, str) and spelling(init) == "keep")
    return keep if is_keep else as_initializer(argument, init)


class NoMatchError(ValueError):
    """A scheme needs a parameter that the model does not have."""


def globs(name: str, value: Globs | None) -> tuple[str, ...]:
    if not all(isinstance(glob, str) for glob in several(value)):
        raise TypeError(
            f"{name} must be a glob such as 'head/*', or a list of them, got {value!r}."
        )
    return several(value)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a path fits one of the globs, in which `*` also crosses `/`."""
    return any(path == glob or fnmatch.fnmatchcase(path, glob) for glob in patterns)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Rule:
    """An initializer for the parameters that meet all the given conditions.

    Each condition may also be a list, any item of which will do.

    Args:
        init: Any JAX initializer, the name or config of one of jaxinit's, or `keep`.
        path: A glob over "a/b/kernel", in which `*` also crosses `/`.
        layer: A kind of layer, such as "dense", or the class of a module around the parameter.
        role: "kernel", "bias", "scale", "embedding", "recurrent_kernel" and so on. Without it, to
            overwrite a norm's scale or give a bias random values is an error; "*" allows it.

    Example:
        >>> jaxinit.Rule(jaxinit.zeros, path="head/*")
        Rule(zeros, path='head/*')
    """

    init: NamedInitializer | Keep
    path: tuple[str, ...]
    layer: tuple[str | type, ...]
    role: tuple[str, ...]

    def __init__(
        self,
        init: InitializerLike | Keep,
        *,
        path: Globs | None = None,
        layer: str | type | Sequence[str | type] | None = None,
        role: Role | Literal["*"] | Sequence[Role | Literal["*"]] | None = None,
    ) -> None:
        for name, given in (("path", path), ("layer", layer), ("role", role)):
            if given is not None and not several(given):
                raise ValueError(f"{name} is empty, so the rule would match nothing.")
        vars(self).update(
            init=as_choice("init", init),
            path=globs("path", path),
            layer=tuple(
                k if isinstance(k, type) else choice("layer", k, layer_kinds())
                for k in several(layer)
            ),
            role=tuple(choice("role", each, (*get_args(Role), "*")) for each in several(role)),
        )

    def __repr__(self) -> str:
        conditions = {"path": self.path, "layer": self.layer, "role": self.role}
        shown = (f", {k}={v[0] if len(v) == 1 else v!r}" for k, v in conditions.items() if v)
        return f"Rule({self.init}{''.join(shown)})"

    def user_functions(self) -> list[Callable[..., object]]:
        return [] if self.init is keep else self.init.recipe.user_functions()

    def may_match(self, path: str) -> bool:
        return matches(path, self.path or ["*"])

    def _fits(self, parameter: Parameter) -> bool:
        if self.role and "*" not in self.role and parameter.role not in self.role:
            return False
        classes = tuple(layer for layer in self.layer if isinstance(layer, type))
        in_class = classes and any(issubclass(cls, classes) for cls in parameter.classes)
        if "custom" in self.layer and parameter.source != "known":
            return True
        return bool(not self.layer or parameter.layer in self.layer or in_class)

    def choose(self, parameters: Sequence[Parameter], *, partial: bool = False) -> Choices:
        """Each glob must match, unless these are only a `partial` list of the parameters."""
        fitting = [p.path for p in parameters if self._fits(p)]
        chosen: dict[str, NamedInitializer | Keep] = {}
        for glob in self.path or ("*",):
            hits = [path for path in fitting if matches(path, [glob])]
            if not hits and not partial:
                who = f"The glob {glob!r} of {self}" if len(self.path) > 1 else self
                raise NoMatchError(
                    f"{who} matches no parameter. The nearest: {nearest([glob], parameters)}."
                )
            chosen |= dict.fromkeys(hits, self.init)
        return chosen


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Preset:
    """A scheme that computes its choices from the model's description; see `register_scheme`."""

    call: Call
    chooser: Chooser
    layer: str | None = None  # the kind of layer that it exists for

    def choose(self, parameters: Sequence[Parameter], *, partial: bool = False) -> Choices:
        """Unless these are only a `partial` list of the parameters, all that it needs is there."""
        with contextlib.suppress(*[NoMatchError] if partial else []):
            return self.chooser(parameters)
        return {}

    def user_functions(self) -> list[Callable[..., object]]:
        is_built_in = self.call.factory.__module__.startswith("jaxinit.")
        return [] if is_built_in else [self.chooser]

    def may_match(self, path: str) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self.call)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preset) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[object, ...]:
        return Call.replay, (self.call,)

    def _identity(self) -> Hashable:
        return self.call.factory, identity(self.call.options)


PRESETS = Registry[Preset]("scheme", INITIALIZERS)


def register_scheme(
    name: str, *aliases: str, layer: str | None = None
) -> Callable[[Callable[_P, Chooser]], Callable[_P, Preset]]:
    """Register a preset: a factory of functions from a model's parameters to `{path: init}`.

    Parameters that the function leaves out, or maps to None, are left to later rules.

    Args:
        name: Its name as a scheme. Letter case, `-` and `_` are ignored.
        aliases: Other names for it.
        layer: The kind of layer that it exists for. It is then an error, not a fallback, if no
            kernel of that kind is left to it.

    Example:
        >>> @jaxinit.register_scheme("small_kernels")
        ... def small_kernels(gain=0.1):
        ...     init = jaxinit.lecun_normal(gain=gain)
        ...     return lambda parameters: {p.path: init for p in parameters if p.role == "kernel"}
        >>> small_kernels(gain=0.5)
        small_kernels(gain=0.5)
    """
    kind = None if layer is None else choice("layer", layer, layer_kinds())
    return lambda function: PRESETS.add(
        (name, *aliases), function, lambda chooser, call: Preset(call, chooser, kind)
    )


Step: TypeAlias = Rule | Preset
Scheme: TypeAlias = str | Step | Callable[[], Preset] | Sequence["Scheme"]


def as_steps(scheme: Scheme | None) -> tuple[Step, ...]:
    """Return a scheme's rules and presets, in order."""
    return tuple(_steps(as_data(scheme)))


def _steps(scheme: Any) -> Iterator[Step]:
    if isinstance(scheme, Rule | Preset):
        yield scheme
    elif isinstance(scheme, str):
        yield PRESETS.get(scheme, {})
    elif scheme is None or isinstance(scheme, tuple):
        for item in scheme or ():
            yield from _steps(item)
    elif scheme in PRESETS:
        yield scheme()
    else:
        hint = f" Write Rule({scheme}, role='kernel')." if callable(scheme) else ""
        raise TypeError(
            f"scheme must be a name, a Rule, a preset or a list of them, got {scheme!r}.{hint}"
        )
