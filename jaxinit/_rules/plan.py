"""The plan of each draw: one gate or one layer, then all of the stack. Nothing is drawn here."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jax import Array, lax

from jaxinit._base.layout import Layout
from jaxinit._base.types import Leaf, Role
from jaxinit._initializers.base import Extent
from jaxinit._initializers.request import Request, UnknownLayoutError
from jaxinit._initializers.views import side_by_side, stacked
from jaxinit._parameters.parameter import Parameter
from jaxinit._rules.assign import why_unread
from jaxinit._rules.rules import Rule, Step
from jaxinit._sampling.program import Program


@dataclasses.dataclass(frozen=True)
class Draw:
    """A checked plan for one weight. `seed` names its key."""

    parameter: Parameter
    program: Program
    seed: str


def plan(
    assigned: Sequence[tuple[Parameter, Step]],
    key: Leaf,
    twins: Mapping[int, Parameter],
) -> list[Draw]:
    """Check each weight's initializer against it. Only the type of the key matters.

    A weight takes the key of its entry in `twins`, if it has one.
    """
    draws = []
    for parameter, step in assigned:
        try:
            draws.append(_draw(parameter, twins.get(parameter.index, parameter), key))
        except ValueError as error:
            is_unread = isinstance(error, UnknownLayoutError) and parameter.source == "unread"
            raise ValueError(
                f"{parameter}: {error}{f' {why_unread(parameter)}' * is_unread}"
            ) from error
        if isinstance(step, Rule) and not step.role and not step.preset:
            _need_harmless(step, draws[-1], (p for p, other in assigned if other is step))
    return draws


def _draw(parameter: Parameter, twin: Parameter, key: Leaf) -> Draw:
    init, layout, shape = parameter.initializer, parameter.layout, parameter.layer_shape
    assert init is not None
    extent = init.extent(len(shape))
    if extent is Extent.STACK or 0 in shape:
        fans = Layout(layout.role, fan_in=layout.fan_in, fan_out=layout.fan_out)
        if (
            parameter.source == "unread"
            and not parameter.note
            and len(shape) == 2
            and init.recipe.is_symmetric
        ):
            fans = Layout(layout.role, fan_in=shape[0], fan_out=shape[1])  # both readings agree
        request = Request(parameter.shape, parameter.dtype, fans, key=key)
        return Draw(parameter, init.plan(request), twin.path)

    # The layout has the fans of one gate, and a request those of all that it asks for.
    axis, held, every = (
        layout.gate_axis % max(len(shape), 1),
        parameter.gates,
        parameter.layer_gates,
    )
    request = Request(shape, parameter.dtype, layout.resized(axis, layout.gates), key=key)
    is_part_of_cell = extent is Extent.CELL and held != every

    def one_layer() -> Program:
        if is_part_of_cell:  # each gate takes its columns from the same draw
            cell = init.plan(request.resized(axis, shape[axis] * len(every)))
            start = np.int32(every.index(held[0]) * shape[axis])
            return Program.of(_part, cell, start, random=cell.random, size=shape[axis], axis=axis)
        if extent is Extent.GATE and len(held) > 1:
            return side_by_side(init, request, axis, len(held))
        return init.plan(request)

    stack = _stack(parameter)
    order = tuple(other for other in range(len(parameter.shape)) if other not in stack)
    seed = f"{twin.layer_path}/<{twin.role}>" if is_part_of_cell else twin.path
    return Draw(parameter, stacked(one_layer, parameter.shape, stack, order), seed)


def _part(key: Array, cell: Program, start: Array, *, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(cell(key), start, size, axis)


def _stack(parameter: Parameter) -> tuple[int, ...]:
    if len(parameter.stacks) > 1:
        options = " or ".join(str(s[0] if len(s) == 1 else s) for s in parameter.stacks)
        raise ValueError(
            f"shape {parameter.shape} is a stack of layers of shape {parameter.layer_shape}, but "
            f"along which axis? Pass stack_axis={options}."
        )
    return parameter.stacks[0]


_HARMS: dict[Role, str] = {
    "scale": "overwrite a norm's scale",
    "bias": "give a bias random values",
    "lora_b": "give an adapter's second factor random values",
}


def _need_harmless(rule: Rule, draw: Draw, matched: Iterable[Parameter]) -> None:
    role = draw.parameter.role
    if role == "scale" or (role in _HARMS and draw.program.random):
        others = sorted({p.role for p in matched} - _HARMS.keys())
        spare = f"role={others[0] if len(others) == 1 else others!r} to spare it, or " * bool(
            others
        )
        raise ValueError(
            f"{rule} has no role, and would {_HARMS[role]}: {draw.parameter}. "
            f"Add {spare}role='*' if that is meant."
        )
