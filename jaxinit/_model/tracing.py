"""A model's own initialization, traced where that is possible and run where it is not."""

import contextlib
import dataclasses
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

import jax

from jaxinit._model.trees import Flat, substituted
from jaxinit._sampling.rounding import is_traced


@dataclasses.dataclass(frozen=True)
class Traced:
    """A result whose leaves at `pending` are shapes, for which `jaxpr` gives the values."""

    flat: Flat
    pending: tuple[int, ...] = ()
    jaxpr: Any = None
    arguments: tuple[Any, ...] = ()


def trace(
    function: Callable[..., Any],
    key: Any,
    *rest: Any,
    context: Callable[[], Any] = contextlib.nullcontext,
) -> Traced:
    """Trace `function(key, *rest)` over its keys and its `ShapeDtypeStruct`s.

    Everything else stays as it is, so NumPy inputs and flags behave as in a direct call. The first
    attempt runs in `context`.
    """
    arguments: list[Any] = []

    def with_values(replace: Callable[[Any], Any]) -> tuple[Any, ...]:
        keys = substituted(key, (jax.Array, jax.ShapeDtypeStruct), replace)
        return keys, *substituted(rest, (jax.ShapeDtypeStruct,), replace)

    def collect(leaf: Any) -> Any:
        arguments.append(leaf)
        return leaf

    with_values(collect)

    def attempt(context: Callable[[], Any]) -> Traced:
        outcome: list[Any] = []

        def outputs(*tracers: Any) -> list[Any]:
            remaining = iter(tracers)
            given = with_values(lambda _: next(remaining))
            with context():
                flat = Flat.of(function(*given))
            pending = {i: leaf for i, leaf in enumerate(flat.leaves) if is_traced(leaf)}
            shapes = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in pending.items()}
            outcome.extend([flat.updated(shapes), tuple(pending)])
            return list(pending.values())

        jaxpr = jax.make_jaxpr(outputs)(*arguments)
        if _holds_tracer(outcome[0]):
            raise TypeError("The model keeps an array outside its leaves, as in a closure.")
        return Traced(outcome[0], outcome[1], jaxpr, tuple(arguments))

    # The second way runs whatever does not depend on the key, as in `float(jnp.linspace(...)[i])`.
    errors = []
    for way in (context, jax.ensure_compile_time_eval):
        try:
            return attempt(way)
        except Exception as error:
            errors.append(error)
    if any(isinstance(argument, jax.ShapeDtypeStruct) for argument in arguments):
        errors[0].add_note("jaxinit traced the model because an input is a jax.ShapeDtypeStruct.")
        raise errors[0]
    # If the model itself is at fault, its own error comes from here.
    return Traced(Flat.of(function(key, *rest)))


def _holds_tracer(result: Flat) -> bool:
    """Whether a tracer of the finished trace can be reached from the result's static parts."""
    # Not `jax.checking_leaks`, which takes seconds to explain a leak once it finds one.
    seen = {id(getattr(module, "__dict__", None)) for module in list(sys.modules.values())}
    shared = (type, types.ModuleType, types.CodeType, jax.ShapeDtypeStruct)
    layer: list[Any] = [result]
    while layer:
        fresh = {id(item): item for item in layer if id(item) not in seen}
        seen.update(fresh)
        kinds = set(map(type, fresh.values()))
        if any(issubclass(kind, jax.core.Tracer) for kind in kinds):
            return True
        layer = gc.get_referents(*(x for x in fresh.values() if not isinstance(x, shared)))
    return False
