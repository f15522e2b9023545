"""`reinit`: new values for the parameters that a scheme matches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinit._initializers.arguments import Axes
from jaxinit._model.core import Draw, draw_all, params_key, plan
from jaxinit._model.models import parameters_of, refuse_inputs, trace_model
from jaxinit._model.parameters import Parameter
from jaxinit._model.rules import Scheme, as_steps
from jaxinit._model.runner import Runner
from jaxinit._model.trees import Flat, holds_nnx, is_linen, placement


def reinit(
    model: Any,
    key: Any,
    /,
    *inputs: Any,
    scheme: Scheme,
    variables: Any = None,
    stack_axis: Axes | None = None,
    **kwargs: Any,
) -> Any:
    """Draw again the parameters that a scheme matches, and keep everything else as it is.

    A draw's key comes from `key` and the parameter's path. Dtypes, boxes, shardings and ties
    survive, and no argument is changed.

    Args:
        model: A linen module or an nnx model.
        key: A key.
        inputs: For linen, example inputs, which may be `jax.ShapeDtypeStruct`s.
        scheme: A name, a `Rule`, a preset, or a list of these, in which the first match wins.
        variables: For linen, the variables to start from.
        stack_axis: The axis of a stack of layers, where the shapes leave it open.
        kwargs: For linen, keywords for `module.init`.

    Returns:
        New variables for linen, or a new model for nnx.

    Example:
        >>> import flax.linen as nn
        >>> layer, key, x = nn.Dense(2), jax.random.key(0), jnp.ones(3)
        >>> rule = jaxinit.Rule(jaxinit.ones, role="bias")
        >>> new = jaxinit.reinit(layer, key, x, variables=layer.init(key, x), scheme=rule)
        >>> new["params"]["bias"].tolist()
        [1.0, 1.0]
    """
    steps, root = as_steps(scheme), params_key(key)
    if not steps:
        raise ValueError(f"reinit needs a scheme, got {scheme!r}, which would change nothing.")
    if is_linen(model):
        if not isinstance(variables, Mapping) or "params" not in variables:
            got = list(variables) if isinstance(variables, Mapping) else variables
            raise TypeError(
                f"reinit needs variables={{'params': ...}} for a linen module, got {got!r}. "
                "To start from nothing, use jaxinit.init."
            )
        flat = Flat.of(variables)
        parameters = _in_variables(trace_model(model, key, inputs, kwargs, read=True)[1], flat)
    elif holds_nnx(model):
        refuse_inputs("reinit", inputs, kwargs if variables is None else {"variables": variables})
        flat = Flat.of(model)
        parameters = parameters_of(flat)
    else:
        raise TypeError(f"reinit needs a linen module or an nnx model, got {type(model).__name__}.")
    return redrawn(flat, plan(parameters, steps, stack_axis), root).build()


def redrawn(flat: Flat, draws: Sequence[Draw], key: Any) -> Flat:
    """Return the model with the draws in place, each sharded as the leaf that it replaces."""
    with Runner() as runner:
        return flat.updated(draw_all(draws, key, list(map(placement, flat.leaves)), runner))


def _in_variables(parameters: Sequence[Parameter], flat: Flat) -> list[Parameter]:
    """Point a module's parameters at the leaves of the given variables."""
    from jaxinit._model.linen import leaves_by_path

    params = leaves_by_path(flat.outline()["params"])
    slots = {"/".join(path): slot for path, slot in params.items() if hasattr(slot, "shape")}
    expected = {parameter.path: parameter.shape for parameter in parameters}
    problems = [f"{path} is not the module's" for path in slots if path not in expected]
    for path, shape in expected.items():
        if path not in slots:
            problems.append(f"{path} is missing")
        elif slots[path].shape != shape:
            problems.append(f"{path} has shape {slots[path].shape}, not {shape}")
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise ValueError(
            f"variables do not belong to this module and input: {'; '.join(problems[:4])}{more}."
        )
    return [
        dataclasses.replace(p, index=slots[p.path].index, dtype=slots[p.path].dtype)
        for p in parameters
    ]
