"""One way in for the three kinds of model: a linen module, an nnx model, a function of a key."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from jaxinit._model.parameters import Found, Parameter, describe_parameters
from jaxinit._model.tracing import Traced, trace
from jaxinit._model.trees import Flat, Slot, holds_nnx, is_linen, path_names


def trace_model(
    model: Any, key: Any, inputs: Any, kwargs: Mapping[str, Any], *, read: bool
) -> tuple[Traced, list[Parameter]]:
    """Trace a linen module's or a function's initialization. Describe its parameters if `read`."""
    if is_linen(model):
        from jaxinit._model import linen

        traced, found = linen.trace_init(model, key, inputs, kwargs, read=read)
        return traced, describe_parameters(found)
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            f"Expected a linen module or a function from a key to a model, got {model!r}. "
            "Write Module(...) for linen, or lambda key: Model(..., rngs=nnx.Rngs(key)) for nnx."
        )

    def make(key: Any, inputs: Any, kwargs: Any) -> Any:
        return model(key, *inputs, **kwargs)

    from jaxinit._model.counters import concrete_counters

    traced = trace(make, key, inputs, kwargs, context=concrete_counters)
    return traced, parameters_of(traced.flat) if read else []


def parameters_of(flat: Flat) -> list[Parameter]:
    """Describe an nnx model's parameters, or the floating-point arrays of any other pytree."""
    outline = flat.outline()
    if holds_nnx(outline):
        from jaxinit._model import nnx

        return describe_parameters(nnx.found(outline))
    return describe_parameters(
        [
            Found(slot.index, path_names(keys), slot.shape, slot.dtype, (), None)
            for keys, slot in jax.tree.leaves_with_path(outline)
            if isinstance(slot, Slot) and jax.dtypes.issubdtype(slot.dtype, jax.numpy.inexact)
        ]
    )


def declared_shardings(flat: Flat) -> dict[int, Any]:
    """The shardings that a model's boxes or metadata ask for, by leaf index."""
    tree = flat.slotted().tree()
    if holds_nnx(tree):
        from jaxinit._model import nnx

        return nnx.shardings(tree)
    if "flax.linen" not in sys.modules:
        return {}
    from jaxinit._model import linen

    return linen.shardings(tree)


def refuse_inputs(who: str, inputs: Any, kwargs: Mapping[str, Any]) -> None:
    if inputs or kwargs:
        raise TypeError(
            f"{who} takes no example input or keywords for an nnx model, which knows its shapes; "
            f"got {len(inputs)} inputs and the keywords {list(kwargs)}."
        )
