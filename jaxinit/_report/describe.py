"""`describe`: a model's parameters as their layers see them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxinit._initializers.arguments import Axes
from jaxinit._model.core import plan
from jaxinit._model.models import parameters_of, refuse_inputs, trace_model
from jaxinit._model.parameters import Parameter
from jaxinit._model.rules import Scheme, as_steps, nearest
from jaxinit._model.trees import Flat, holds_nnx
from jaxinit._report import table

_COLUMNS = ("path", "layer", "role", "shape", "dtype", "fan_in", "fan_out", "initializer")


class Description(Sequence[Parameter]):
    """A model's `Parameter`s, by position or by path. It prints as a table."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = tuple(parameters)
        self._by_path = {parameter.path: parameter for parameter in parameters}

    def __getitem__(self, where: Any) -> Any:
        if not isinstance(where, str):
            return self._parameters[where]
        if where not in self._by_path:
            raise KeyError(f"No parameter {where!r}. The nearest: {nearest((where,), self)}.")
        return self._by_path[where]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def _rows(self) -> table.Rows:
        return [[getattr(parameter, column) for column in _COLUMNS] for parameter in self]

    def __repr__(self) -> str:
        return table.as_text(_COLUMNS, self._rows())

    def _repr_html_(self) -> str:
        return table.as_html(_COLUMNS, self._rows())


def describe(
    model: Any,
    /,
    *inputs: Any,
    scheme: Scheme | None = None,
    stack_axis: Axes | None = None,
    **kwargs: Any,
) -> Description:
    """List each parameter with its layer, role and true fans, and what a scheme would give it.

    It allocates no parameters, unless the model cannot be traced.

    Args:
        model: A linen module, an nnx model, or a function from a key to one.
        inputs: For linen, example inputs, which may be `jax.ShapeDtypeStruct`s.
        scheme: A scheme to check and show.
        stack_axis: The axis of a stack of layers, where the shapes leave it open.
        kwargs: For linen, keywords for `module.init`.

    Example:
        >>> import flax.linen as nn
        >>> jaxinit.describe(nn.ConvTranspose(16, (4, 4), (2, 2)), jnp.ones((1, 8, 8, 32)))
        path    layer           role    shape           dtype    fan_in  fan_out  initializer
        ------  --------------  ------  --------------  -------  ------  -------  -----------
        bias    conv_transpose  bias    (16,)           float32  128     256      -
        kernel  conv_transpose  kernel  (4, 4, 32, 16)  float32  128     256      -
    """
    steps = as_steps(scheme)
    if holds_nnx(model):
        refuse_inputs("describe", inputs, kwargs)
        parameters = parameters_of(Flat.of(model))
    else:
        _, parameters = trace_model(model, jax.random.key(0), inputs, kwargs, read=True)
    chosen = {
        d.parameter.index: d.parameter.initializer for d in plan(parameters, steps, stack_axis)
    }
    return Description(
        [dataclasses.replace(p, initializer=chosen.get(p.index)) for p in parameters]
    )
