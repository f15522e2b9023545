"""`with_init`: a layer class that initializes itself by a scheme."""

import copyreg
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn, TypeVar, cast

import jax

from jaxinit._model.core import params_key, plan
from jaxinit._model.models import parameters_of
from jaxinit._model.parameters import describe_parameters
from jaxinit._model.reinit import redrawn
from jaxinit._model.rules import NoMatchError, Scheme, Steps, as_steps
from jaxinit._model.trees import Flat, is_linen, nnx_types

_Layer = TypeVar("_Layer", bound=type)
_ORIGIN = "_jaxinit_origin"


def with_init(layer: _Layer, scheme: Scheme) -> _Layer:
    """Return a linen or nnx layer class whose parameters start as a scheme says.

    It has the layer's name, arguments and parameter paths, so checkpoints load either way. Where
    the scheme matches, it wins over the layer's own `kernel_init` and `bias_init`.

    Args:
        layer: The class.
        scheme: A name such as BigDL's "Xavier", a `Rule`, a preset, or a list of these.

    Example:
        >>> import flax.linen as nn
        >>> PReLU = jaxinit.with_init(nn.PReLU, "Default")
        >>> float(PReLU().init(jax.random.key(0), jnp.ones(3))["params"]["negative_slope"])
        0.25
    """
    linen_module = getattr(sys.modules.get("flax.linen"), "Module", ())
    if not isinstance(layer, type) or not issubclass(layer, (linen_module, *nnx_types()[:1])):
        raise TypeError(f"with_init needs a linen or nnx class, such as nn.Dense, got {layer!r}.")
    steps = as_steps(scheme)
    if not steps:
        raise ValueError(f"with_init needs a scheme, got {scheme!r}.")
    return _subclass(cast(Hashable, layer), steps)


@functools.cache
def _subclass(layer: type, steps: Steps) -> Any:
    # Cached, because two modules are equal only if their classes are the same.
    is_nnx = issubclass(layer, nnx_types())
    methods = _nnx_methods(layer, steps) if is_nnx else _linen_methods(layer, steps)
    names = {"__module__": __name__, "__qualname__": layer.__qualname__, "__doc__": layer.__doc__}
    cls = _picklable(type(layer))(layer.__name__, (layer,), methods | names)
    setattr(cls, _ORIGIN, (layer, steps))
    return cls


@functools.cache
def _picklable(metaclass: type) -> type:
    """A metaclass whose classes pickle as the `with_init` call that made them."""

    def reduce(cls: type) -> Any:
        return (_subclass, vars(cls)[_ORIGIN]) if _ORIGIN in vars(cls) else cls.__qualname__

    made = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(made, reduce)
    return made


def _nnx_methods(layer: type, steps: Steps) -> dict[str, Any]:
    from flax import nnx

    from jaxinit._model.nnx import walk

    construct = layer.__init__  # type: ignore[misc]
    arguments = inspect.signature(construct).parameters
    takes_rngs = "rngs" in arguments or any(a.kind == a.VAR_KEYWORD for a in arguments.values())

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        rngs = next((a for a in (*args, *kwargs.values()) if isinstance(a, nnx.Rngs)), None)
        if not takes_rngs:
            kwargs.pop("rngs", None)
        construct(self, *args, **kwargs)
        # A module that was passed in, such as LoRA's base, is not this layer's to change.
        given = {id(node) for _, node, _ in walk((args, tuple(kwargs.values())))}
        own = {"/".join(path): node for path, node, _ in walk(self) if id(node) not in given}
        flat = Flat.of(self)
        every = parameters_of(flat)
        parameters = [parameter for parameter in every if parameter.path in own]
        if every and not parameters:
            _refuse_wrapper(self)
        draws = plan(parameters, steps)
        random = any(draw.program.random for draw in draws)
        if random and rngs is None:
            raise TypeError(
                f"{layer.__name__} needs rngs= to draw its parameters by {list(steps)}."
            )
        leaves = redrawn(flat, draws, rngs.params() if rngs and random else None).leaves
        for draw in draws:
            own[draw.parameter.path][...] = leaves[draw.parameter.index]

    return {"__init__": __init__}


def _linen_methods(layer: type, steps: Steps) -> dict[str, Any]:
    import flax.linen as nn

    names = {name for cls in layer.__mro__[: layer.__mro__.index(nn.Module)] for name in vars(cls)}
    methods = {name: inspect.getattr_static(layer, name) for name in names}
    # Flax marks the methods that can make parameters, and does not wrap a marked one again.
    return {
        name: _initializing_first(method, steps, whole=name == "__call__")
        for name, method in methods.items()
        if inspect.isfunction(method) and hasattr(method, "method_handler_wrapped")
    }


def _busy_flag(steps: Steps) -> str:
    """Marks a module inside its outermost call. Each scheme has its own, so that they can nest."""
    return f"_jaxinit_busy_{id(steps)}"


def _refuse_wrapper(layer: Any) -> NoReturn:
    raise NoMatchError(
        f"{type(layer).__name__} from with_init has no parameters of its own, only layers that it "
        "was given. Use with_init on the classes of those layers."
    )


def _initializing_first(method: Callable[..., Any], steps: Steps, *, whole: bool) -> Any:
    busy = _busy_flag(steps)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        may_initialize = self.scope is not None and self.is_mutable_collection("params")
        if not may_initialize or not self.has_rng("params") or busy in vars(self):
            return method(self, *args, **kwargs)
        _make_parameters(self, lambda probe: method(probe, *args, **kwargs), steps, whole)
        vars(self)[busy] = True
        try:
            return method(self, *args, **kwargs)
        finally:
            del vars(self)[busy]

    return wrapper


def _make_parameters(module: Any, call: Callable[[Any], Any], steps: Steps, whole: bool) -> None:
    """Run the call on a twin, keep only the parameters that it makes, and redraw those."""
    from jaxinit._model.linen import leaves_by_path, observe

    before, counters = _copy(module.variables), _copy(module.scope.rng_counters)

    def run() -> Flat:
        probe = module.clone(parent=module.scope.rewound())
        vars(probe)[_busy_flag(steps)] = True
        call(probe)
        for name, collection in module.variables.items():
            if name != "params" and module.is_mutable_collection(name):
                _restore(collection, before.get(name, {}))
        _rewind(module.scope.rng_counters, counters)
        return Flat.of(module.variables.get("params", {}))

    flat, found = observe(run, Flat.outline, module.path)
    fields = [getattr(module, f.name) for f in dataclasses.fields(module) if f.name != "parent"]
    if whole and not found and any(map(is_linen, jax.tree.leaves(fields))):
        _refuse_wrapper(module)
    old = leaves_by_path(before.get("params", {}))
    new = {item.index for item in found if item.path not in old}
    # Another method than __call__ may make only some of the parameters that the scheme is for.
    draws = plan(describe_parameters(found), steps, partial=not whole) if new else []
    draws = [draw for draw in draws if draw.parameter.index in new]
    if draws:
        key = params_key(module.scope.rngs["params"].as_jax_rng())
        for name, value in redrawn(flat, draws, key).build().items():
            module.put_variable("params", name, value)


def _copy(tree: Any) -> Any:
    return {k: _copy(v) for k, v in tree.items()} if isinstance(tree, Mapping) else tree


def _restore(tree: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Undo changes in place, because scopes hold on to these dicts."""
    for name, value in list(tree.items()):
        if name not in saved:
            del tree[name]
        elif isinstance(value, dict):
            _restore(value, saved[name])
        else:
            tree[name] = saved[name]


def _rewind(counters: dict[Any, Any], saved: Mapping[Any, Any]) -> None:
    """Give back the keys that the twin drew, but for those that became parameters."""
    for name, value in counters.items():
        if isinstance(value, dict):
            _rewind(value, saved.get(name, {}))
        elif name != "params":
            counters[name] = saved.get(name, 0)
