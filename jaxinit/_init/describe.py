"""`describe`: a model's parameters as their layers see them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import overload

import jax

from jaxinit._base.types import Axes, Module
from jaxinit._display import table
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example
from jaxinit._init.reinit import refuse_inputs
from jaxinit._init.tracing import sketch
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.assign import assign
from jaxinit._rules.plan import plan
from jaxinit._rules.rules import Scheme, as_steps

_COLUMNS = ("path", "layer", "role", "shape", "dtype", "fan_in", "fan_out", "initializer")


class Description(Sequence[Parameter]):
    """A model's `Parameter`s, by position or by path. It prints as a table."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = tuple(parameters)
        self._by_path = {parameter.path: parameter for parameter in parameters}

    @overload
    def __getitem__(self, where: int | str) -> Parameter: ...
    @overload
    def __getitem__(self, where: slice) -> Sequence[Parameter]: ...
    def __getitem__(self, where: int | str | slice) -> Parameter | Sequence[Parameter]:
        if not isinstance(where, str):
            return self._parameters[where]
        if where not in self._by_path:
            raise KeyError(f"No parameter {where!r}. The nearest: {nearest((where,), self)}.")
        return self._by_path[where]

    def __contains__(self, item: object) -> bool:
        return item in (self._by_path if isinstance(item, str) else self._parameters)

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
    model: Module,
    /,
    *inputs: object,
    scheme: Scheme | None = None,
    stack_axis: Axes | None = None,
    **kwargs: object,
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
    adapter = adapter_for(model)
    if adapter.holds_values(model):
        refuse_inputs("describe", inputs, kwargs)
        parameters = adapter(model).parameters()
    else:
        parameters = sketch(model, jax.random.key(0), Example(inputs, kwargs)).parameters()
    draws = plan(assign(parameters, steps), None, stack_axis)
    chosen = {draw.parameter.index: draw.parameter.initializer for draw in draws}
    return Description(
        [dataclasses.replace(p, initializer=chosen.get(p.index)) for p in parameters]
    )
