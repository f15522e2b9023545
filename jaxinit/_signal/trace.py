"""A trace of a model with its values, read for the use of each parameter."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxinit._base.arguments import is_float
from jaxinit._base.compat import Jaxpr, JaxprEqn
from jaxinit._base.types import Leaf, PyTree
from jaxinit._frameworks.pytree import Example, Model
from jaxinit._jaxpr.rewrite import mapped
from jaxinit._jaxpr.walk import assembled, opened
from jaxinit._parameters.parameter import Parameter
from jaxinit._parameters.reader import read
from jaxinit._parameters.uses import Use

_MAY_END_A_LAYER = (
    "dot_general", "ragged_dot_general", "conv_general_dilated", "gather", "add", "mul", "div",
    "name",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced call, in which no two layers share an equation.

    Attributes:
        arguments: The jaxpr's: first what the call closed over, such as its inputs.
        closed_over: How many of them that is.
        positions: Where each parameter is among them, by its index.
    """

    jaxpr: Jaxpr
    arguments: list[Leaf]
    closed_over: int
    positions: dict[int, int]
    parameters: list[Parameter]
    uses: list[Use]


def traced(
    model: Model,
    example: Example,
    key: Array,
    call: Callable[[dict[int, Leaf], Array], Sequence[PyTree]],
) -> Trace:
    """Trace a function of the model's arrays, by index, and of a key."""
    if any(
        isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((example.inputs, model.leaves))
    ):
        raise TypeError("Measuring needs real inputs and weights, got a jax.ShapeDtypeStruct.")
    arrays = {i: x for i, x in enumerate(model.leaves) if isinstance(x, Array | np.ndarray)}
    with model.observing():
        try:
            closed = jax.make_jaxpr(call)(arrays, key)
        except jax.errors.ConcretizationTypeError:  # as in `float(jnp.linspace(...)[i])`
            closed = jax.make_jaxpr(jax.ensure_compile_time_eval()(call))(arrays, key)
    jaxpr, consts = opened(mapped(closed, _unshared))
    jaxpr = assembled([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
    parameters = [p for p in model.parameters() if p.index in arrays and is_float(arrays[p.index])]
    indices = {p.index for p in parameters}
    positions = {i: len(consts) + at for at, i in enumerate(arrays) if i in indices}
    arguments = [*consts, *arrays.values(), key]
    roles = [*[None] * len(consts), *(i if i in indices else None for i in arrays), None]
    return Trace(
        jaxpr, arguments, len(consts), positions, *read(jaxpr, arguments, roles, parameters)
    )


def _unshared(equation: JaxprEqn) -> JaxprEqn:
    """JAX gives equal calls of a jitted function one jaxpr, though they are different layers."""
    return equation.replace() if equation.primitive.name in _MAY_END_A_LAYER else equation
