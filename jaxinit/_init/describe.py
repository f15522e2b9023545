"""`describe`: a model's parameters as their layers see them."""

from collections.abc import Callable, Iterator, Sequence
from typing import overload

import jax

from jaxinit._base.types import Axes, Module, PyTree
from jaxinit._display.table import Table
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example, Forward, Model
from jaxinit._init.deferral import Deferral
from jaxinit._init.planning import Task, described, planned
from jaxinit._init.tracing import sketch
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.rules import Scheme, as_steps

_COLUMNS = ("path", "layer", "role", "shape", "dtype", "fan_in", "fan_out", "initializer")


class Description(Sequence[Parameter]):
    """A model's `Parameter`s, by position or by path. It prints as a table.

    Examples:
        >>> import flax.linen as nn
        >>> jaxinit.describe(nn.Dense(4), jnp.ones(3))["kernel"].fan_in
        3
    """

    def __init__(self, parameters: Sequence[Parameter], model: Model) -> None:
        self._model = model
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

    def tree(self, function: Callable[[Parameter], object]) -> PyTree:
        """Map a function over the parameters, for optax's masks and labels.

        Args:
            function: What to put in the place of each parameter.

        Returns:
            A pytree like linen's `"params"`, like nnx's `Param` state, or like any other model with
            None for what is no parameter.

        Raises:
            ValueError: If the model has layers of its own, and no forward pass was given.

        Examples:
            >>> import flax.linen as nn
            >>> jaxinit.describe(nn.Dense(4), jnp.ones(3)).tree(lambda p: p.role == "kernel")
            {'kernel': True, 'bias': False}
        """
        for p in (p for p in self if p.is_unread_matrix and not p.has_place):
            raise ValueError(
                f"The role of {p} is not known without a forward pass, so the tree could be wrong. "
                "Give describe an example input, or forward=lambda model: model(x)."
            )
        first = {p.index: p for p in sorted(self, key=lambda p: p.path, reverse=True)}
        return self._model.parameter_tree({index: function(p) for index, p in first.items()})

    def _table(self) -> Table:
        extra = ["source"] * any(p.source != "known" for p in self) + ["note"] * any(
            p.note for p in self
        )
        columns = (*_COLUMNS, *extra)
        cells = [[getattr(parameter, column) for column in columns] for parameter in self]
        return Table(columns, cells, compared=True)

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()


def describe(
    model: Module,
    /,
    *inputs: object,
    scheme: Scheme | None = None,
    forward: Forward | None = None,
    stack_axis: Axes | None = None,
    **kwargs: object,
) -> Description:
    """List each parameter with its layer, role and true fans, and what a scheme would give it.

    It allocates no parameters, unless the model cannot be traced.

    Args:
        model: A linen module, a model that holds its arrays, or a function from a key to one.
        *inputs: Example inputs for its call, or the function's arguments,
            which may be `jax.ShapeDtypeStruct`s.
        scheme: A scheme to check and show.
        forward: A call that shows how the parameters are used, such as `lambda model: model(x)`.
            For linen it gets the variables, and the example input serves without it.
        stack_axis: The axis of a stack of layers, where the shapes leave it open.
        **kwargs: Keywords for that call.

    Returns:
        A `Description`, with one `Parameter` for each.

    Examples:
        >>> import flax.linen as nn
        >>> jaxinit.describe(nn.ConvTranspose(16, (4, 4), (2, 2)), jnp.ones((1, 8, 8, 32)))
        path    layer           role    shape           dtype    fan_in  fan_out  initializer
        ------  --------------  ------  --------------  -------  ------  -------  -----------
        bias    conv_transpose  bias    (16,)           float32     128      256  -
        kernel  conv_transpose  kernel  (4, 4, 32, 16)  float32     128      256  -
    """
    task, example = Task(as_steps(scheme), forward, stack_axis), Example(inputs, kwargs)
    adapter = adapter_for(model)
    start: Deferral | bool = False
    if adapter.holds_values(model):
        made, is_called = adapter(model), bool(inputs or kwargs)
    else:
        made, deferral = sketch(model, jax.random.key(0), example)
        start, is_called = deferral or True, made.is_separate
    parameters = described(made, task, example if is_called else None, fully=True)
    return Description(planned(made, parameters, task, None, start=start).parameters, made)
