"""Rules and presets: the steps of a scheme."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Final, Literal, ParamSpec, TypeAlias, cast, get_args

from jaxinit._base.arguments import choice, several, spelling
from jaxinit._base.config import Call, Config, as_data, identity
from jaxinit._base.registry import Registry
from jaxinit._base.types import Globs, Role
from jaxinit._frameworks.known import layer_kinds
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.registry import INITIALIZERS, InitializerLike, as_initializer
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.checkpoint import Checkpoint
from jaxinit._rules.globs import globs, matches

_P = ParamSpec("_P")


class Keep(enum.Enum):
    """In a rule, `jaxinit.keep` leaves a parameter alone, and no later step touches it.

    In `init` it has the model's own start, and in `reinit` its present value.

    Examples:
        >>> jaxinit.Rule(jaxinit.keep, path="head/*")
        Rule(keep, path='head/*')
    """

    KEEP = "keep"

    def __repr__(self) -> str:
        return "keep"

    __str__ = __repr__


keep: Final = Keep.KEEP
"""`Rule(jaxinit.keep, path="head/*")` leaves those parameters alone, whatever comes later."""
Choices: TypeAlias = Mapping[str, InitializerLike | Keep | Checkpoint | None]
Chooser: TypeAlias = Callable[[Sequence[Parameter]], Choices]


Choice: TypeAlias = NamedInitializer | Keep | Checkpoint


def as_choice(argument: str, init: object) -> Choice:
    if isinstance(init, Checkpoint):
        return init
    is_keep = init is keep or (isinstance(init, str) and spelling(init) == "keep")
    return keep if is_keep else as_initializer(argument, init)


class NoMatchError(ValueError):
    """A scheme needs a parameter that the model does not have."""


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Rule:
    """An initializer for the parameters that meet all the given conditions.

    Each condition may also be a list, any item of which will do.

    Args:
        init: Any JAX initializer, the name or config of one of jaxinit's, or `keep`. A
            preset, such as `schemes.pytorch()`, is confined to what the rule matches.
        path: A glob over "a/b/kernel", in which `*` also crosses `/`.
        layer: A kind of layer, such as "dense", or the class of a module around the parameter.
        role: "kernel", "bias", "scale", "embedding", "recurrent_kernel" and so on. Without it, to
            overwrite a norm's scale or give a bias random values is an error; "*" allows it.

    Examples:
        >>> jaxinit.Rule(jaxinit.zeros, path="head/*")
        Rule(zeros, path='head/*')
    """

    init: "Choice | Preset"
    path: tuple[str, ...]
    layer: tuple[str | type, ...]
    role: tuple[str, ...]

    def __init__(
        self,
        init: "InitializerLike | Keep | Preset | Callable[[], Preset]",
        *,
        path: Globs | None = None,
        layer: str | type | Sequence[str | type] | None = None,
        role: Role | Literal["*"] | Sequence[Role | Literal["*"]] | None = None,
    ) -> None:
        for name, value in (("path", path), ("layer", layer), ("role", role)):
            if value is not None and not several(value):
                raise ValueError(f"{name} is empty, so the rule would match nothing.")
        given: Any = init() if init in PRESETS and callable(init) else init
        vars(self).update(
            init=given if isinstance(given, Preset) else as_choice("init", given),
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

    def to_config(self) -> Config:
        """Return a JSON-safe dict that stands for this rule in a scheme.

        Raises:
            TypeError: If it names a class, or holds a checkpoint or an unregistered function.
        """
        if any(isinstance(layer, type) for layer in self.layer):
            raise TypeError(f"{self} has no config, because a config never imports a class.")
        inner = "keep" if isinstance(self.init, Keep | Checkpoint) else self.init.to_config()
        conditions = {"path": self.path, "layer": self.layer, "role": self.role}
        given = {k: v[0] if len(v) == 1 else list(v) for k, v in conditions.items() if v}
        return {"preset" if self.preset else "init": inner, **given}

    @property
    def preset(self) -> "Preset | None":
        return self.init if isinstance(self.init, Preset) else None

    def user_functions(self) -> list[Callable[..., object]]:
        if isinstance(self.init, NamedInitializer):
            return self.init.recipe.user_functions()
        return self.preset.user_functions() if self.preset else []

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
        fitting = {p.path: self.init for p in parameters if self._fits(p)}
        offered: Choices = cast(Choices, fitting)
        if self.preset:  # it sees only its part of the model, but whole layers of that
            layers = {p.layer_path for p in parameters if self.may_match(p.path)}
            part = [p for p in parameters if p.layer_path in layers]
            choices = self.preset.choose(part, partial=partial) if part else {}
            offered = {path: choices[path] for path in fitting if choices.get(path) is not None}
        chosen: dict[str, Any] = {}
        for glob in self.path or ("*",):
            hits = {path: init for path, init in offered.items() if matches(path, [glob])}
            if not hits and not partial:
                who = f"The glob {glob!r} of {self}" if len(self.path) > 1 else self
                raise NoMatchError(
                    f"{who} matches no parameter. The nearest: {nearest([glob], parameters)}."
                )
            chosen |= hits
        return chosen


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Preset:
    """A scheme that computes its choices from the model's description; see `register_scheme`.

    The functions in `jaxinit.schemes` return these. One is a value that compares and pickles.

    Examples:
        >>> jaxinit.schemes.vit(std=0.01).to_config()
        {'name': 'vit', 'std': 0.01}
    """

    call: Call
    chooser: Chooser
    layer: str | None = None  # the kind of layer that it exists for

    def choose(self, parameters: Sequence[Parameter], *, partial: bool = False) -> Choices:
        """Unless these are only a `partial` list of the parameters, all that it needs is there."""
        with contextlib.suppress(*[NoMatchError] if partial else []):
            return self.chooser(parameters)
        return {}

    def to_config(self) -> Config:
        """Return a JSON-safe dict that `schemes.get`, or any `scheme=`, turns into this again."""
        return self.call.to_config()

    @property
    def preset(self) -> "Preset":
        return self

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pretrained(Preset):
    checkpoint: Checkpoint = dataclasses.field(kw_only=True)

    def to_config(self) -> Config:
        raise TypeError("A checkpoint has no config. Store its location, and restore it yourself.")

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(Pretrained, checkpoint=self.checkpoint), (self.call, self.chooser)

    def _identity(self) -> Hashable:
        return self.checkpoint


PRESETS = Registry("scheme", Preset, INITIALIZERS)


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

    Returns:
        A decorator for the factory.

    Examples:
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
Scheme: TypeAlias = str | Step | Callable[[], Preset] | Mapping[str, Any] | Sequence["Scheme"]
"""A rule, a preset, the name or config of a preset, the config of a rule, or a list of these."""


def as_steps(scheme: Scheme | None) -> tuple[Step, ...]:
    """Return a scheme's rules and presets, in order."""
    return tuple(_steps(as_data(scheme)))


def _steps(scheme: Any) -> Iterator[Step]:
    if isinstance(scheme, Rule | Preset):
        yield scheme
    elif isinstance(scheme, str):
        yield PRESETS.get(scheme, {})
    elif isinstance(scheme, dict):
        yield _from_config(scheme)
    elif scheme is None or isinstance(scheme, tuple):
        for item in scheme or ():
            yield from _steps(item)
    elif scheme in PRESETS:
        yield scheme()
    else:
        hint = f" Write Rule({scheme}, role='kernel')." if callable(scheme) else ""
        raise TypeError(
            "scheme must be a name, a Rule, a preset, a config or a list of them, "
            f"got {scheme!r}.{hint}"
        )


def _from_config(config: Config) -> Step:
    if "name" in map(spelling, map(str, config)):
        return PRESETS.get(config, {})
    known = ("init", "preset", "path", "layer", "role", "name")
    given = {choice("key in a rule's config", key, known): value for key, value in config.items()}
    init, preset = given.pop("init", None), given.pop("preset", None)
    if (init is None) == (preset is None):
        raise ValueError(
            f"A scheme's config needs one of 'name', 'init' and 'preset', got {list(config)}."
        )
    return Rule(init if preset is None else PRESETS.get(preset, {}), **given)
