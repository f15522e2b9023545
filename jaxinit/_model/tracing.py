"""A model's own initialization, traced where that is possible and run where it is not."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxinit._model.trees import Flat
from jaxinit._sampling.rounding import is_traced


@dataclasses.dataclass(frozen=True)
class Traced:
    """A result whose leaves at `pending` are shapes, for which `jaxpr` gives the values."""

    flat: Flat
    pending: tuple[int, ...] = ()
    jaxpr: Any = None
    arguments: tuple[Any, ...] = ()


def trace(function: Callable[..., Any], key: Any, *rest: Any, check_leaks: bool = False) -> Traced:
    """Trace `function(key, *rest)` over its keys and its `ShapeDtypeStruct`s.

    Everything else stays as it is, so NumPy inputs and flags behave as in a direct call.
    """
    leaves, structure = jax.tree.flatten((key, *rest))
    abstract = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]
    keys = [i for i, leaf in enumerate(jax.tree.leaves(key)) if isinstance(leaf, jax.Array)]
    positions = sorted({*keys, *abstract})

    def attempt(context: Callable[[], Any]) -> Traced:
        outcome: list[Any] = []

        def outputs(*tracers: Any) -> list[Any]:
            given = dict(zip(positions, tracers, strict=True))
            arguments = jax.tree.unflatten(
                structure, [given.get(i, x) for i, x in enumerate(leaves)]
            )
            with context():
                flat = Flat.of(function(*arguments))
            pending = {i: leaf for i, leaf in enumerate(flat.leaves) if is_traced(leaf)}
            shapes = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in pending.items()}
            outcome.extend([flat.updated(shapes), tuple(pending)])
            return list(pending.values())

        arguments = tuple(leaves[i] for i in positions)
        # An array that the model keeps outside its leaves, as in a closure, would stay a tracer.
        with jax.checking_leaks() if check_leaks else contextlib.nullcontext():
            jaxpr = jax.make_jaxpr(outputs)(*arguments)
        return Traced(outcome[0], outcome[1], jaxpr, arguments)

    # The second way runs whatever does not depend on the key, as in `float(jnp.linspace(...)[i])`.
    errors = []
    for context in (contextlib.nullcontext, jax.ensure_compile_time_eval):
        try:
            return attempt(context)
        except Exception as error:
            errors.append(error)
    if abstract:
        errors[0].add_note("jaxinit traced the model because an input is a jax.ShapeDtypeStruct.")
        raise errors[0]
    # If the model itself is at fault, its own error comes from here.
    return Traced(Flat.of(function(key, *rest)))
