"""A linen subclass that makes its parameters before it uses them, so they can be drawn anew."""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core import unfreeze

from jaxinit._base.types import Module, Path, PyTree
from jaxinit._frameworks.linen_modules import leaves_by_path, observed, widen_orthogonal
from jaxinit._frameworks.pytree import Example, KeySource, Model, Redraw, refuse_wrapper

# The path of the outermost module that is running again, with its parameters made.
_REPLAYING = contextvars.ContextVar[Path | None]("replaying", default=None)


def methods_with(layer: type, redraw: Redraw, adapter: Callable[..., Model]) -> dict[str, object]:
    busy = f"_jaxinit_busy_{id(redraw)}"  # one for each scheme, so that they can nest

    def initializing_first(method: Callable[..., PyTree], whole: bool) -> Callable[..., PyTree]:
        @functools.wraps(method)
        def wrapper(self: Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
            widen_orthogonal(self)  # Flax traces an initializer in `apply` too, for its shape
            if busy in vars(self) or not _may_make_parameters(self):
                return method(self, *args, **kwargs)

            def call(twin: Module) -> PyTree:
                twin.__dict__[busy] = True
                return method(twin, *args, **kwargs)

            _make_parameters(self, call, redraw, adapter, whole)
            self.__dict__[busy], token = True, _REPLAYING.set(self.path)
            try:
                with nn.intercept_methods(_widening):
                    return method(self, *args, **kwargs)
            finally:
                del self.__dict__[busy]
                _REPLAYING.reset(token)

        return wrapper

    names = {name for cls in layer.__mro__[: layer.__mro__.index(nn.Module)] for name in vars(cls)}
    methods = {name: inspect.getattr_static(layer, name) for name in names}
    # Flax marks the methods that can make parameters, and does not wrap a marked one again.
    return {
        name: initializing_first(method, name == "__call__")
        for name, method in methods.items()
        if inspect.isfunction(method) and hasattr(method, "method_handler_wrapped")
    }


def _widening(call: Callable[..., PyTree], args: PyTree, kwargs: PyTree, context: Any) -> PyTree:
    widen_orthogonal(context.module)
    return call(*args, **kwargs)


def _may_make_parameters(module: Module) -> bool:
    if module.scope is None or not module.is_mutable_collection("params"):
        return False
    above = _REPLAYING.get()
    made = (
        above is not None and module.path[: len(above)] == above and module.variables.get("params")
    )
    return module.has_rng("params") and not made


def _make_parameters(
    module: Module,
    call: Callable[[Module], PyTree],
    redraw: Redraw,
    adapter: Callable[..., Model],
    whole: bool,
) -> None:
    """Run the call on a twin, keep only the parameters that it makes, and redraw those."""
    before, counters = unfreeze(dict(module.variables)), unfreeze(module.scope.rng_counters)

    def run() -> PyTree:
        call(module.clone(parent=module.scope.rewound()))
        for name, collection in module.variables.items():
            if name != "params" and module.is_mutable_collection(name):
                _restore(collection, before.get(name, {}))
        _rewind(module.scope.rng_counters, counters)
        return {**before, "params": module.variables.get("params", {})}

    fields = [getattr(module, f.name) for f in dataclasses.fields(module) if f.name != "parent"]
    stream = module.scope.rngs["params"]
    with redraw.starting(type(module), fields, stream.rng):
        variables, seen = observed(run, module.path)
    model = adapter(variables, module, seen)
    old, sites = leaves_by_path(before.get("params", {})), model.sites()
    if whole and not sites and any(isinstance(x, nn.Module) for x in jax.tree.leaves(fields)):
        refuse_wrapper(module)
    new = {site.index for site in sites if site.path not in old}
    example = Example(kwargs={"method": call}) if whole else None
    if new and (
        drawn := redraw(model, new, KeySource(stream.as_jax_rng, stream.rng), example, whole)
    ):
        for name, value in model.rebuilt(drawn)["params"].items():
            module.put_variable("params", name, value)


def _restore(tree: dict[str, PyTree], saved: Mapping[str, PyTree]) -> None:
    """Undo changes in place, because scopes hold on to these dicts."""
    for name, value in list(tree.items()):
        if name not in saved:
            del tree[name]
        elif isinstance(value, dict):
            _restore(value, saved[name])
        else:
            tree[name] = saved[name]


def _rewind(counters: dict[object, PyTree], saved: Mapping[object, PyTree]) -> None:
    """Give back the keys that the twin drew, but for those that became parameters."""
    for name, value in counters.items():
        if isinstance(value, dict):
            _rewind(value, saved.get(name, {}))
        elif name != "params":
            counters[name] = saved.get(name, 0)
