"""Layers that return their input."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import Default, any_given, as_dtype, integer, number
from jaxinit._base.types import Number, Shape
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.constant import Constant
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import Structured
from jaxinit._sampling.program import Program

_ONE_GROUP = Default(1)


@dataclasses.dataclass(frozen=True, eq=False)
class Identity(Structured):
    gain: Number

    @property
    def is_symmetric(self) -> bool:
        return True

    def matrix_program(self, request: Request) -> Program:
        if len(request.shape) != 2:
            raise ValueError(
                f"{request.who} needs a shape (inputs, outputs), got {request.shape}. "
                "For a convolution, use dirac()."
            )
        return routed(request, Constant(self.gain).program(request))


@dataclasses.dataclass(frozen=True, eq=False)
class Dirac(Structured):
    groups: int | None

    def matrix_program(self, request: Request) -> Program:
        request.need_rank(3, "(*taps, inputs, outputs)")
        groups = self.groups or (request.layout.groups if request.layout else 1)
        if request.shape[-1] % groups:
            raise ValueError(
                f"{request.who} needs outputs that its groups divide, "
                f"got {request.shape[-1]} outputs."
            )
        matrix = dataclasses.replace(request, shape=request.shape[-2:])
        return at_centre(request, routed(matrix, Constant(1.0).program(matrix), groups))


def routed(
    request: Request,
    weights: Program,
    groups: int = 1,
    *,
    wrap: bool = False,
    axes: tuple[int, int] = (-2, -1),
) -> Program:
    """Keep the weights from input i to output i of each group, or to every o ≡ i if `wrap`."""
    in_axis, out_axis = (axis % len(request.shape) for axis in axes)
    return Program.of(
        _route, weights, random=False, groups=groups, wrap=wrap, in_axis=in_axis, out_axis=out_axis
    )


def _route(
    _: None, weights: Program, *, groups: int, wrap: bool, in_axis: int, out_axis: int
) -> Array:
    values = weights(None)
    source, target = (lax.broadcasted_iota(np.int32, values.shape, a) for a in (in_axis, out_axis))
    if groups > 1:
        target = lax.rem(target, np.int32(values.shape[out_axis] // groups))
    if wrap and values.shape[out_axis] > values.shape[in_axis]:
        target = lax.rem(target, np.int32(values.shape[in_axis]))
    return lax.select(source == target, values, jnp.zeros_like(values))


def at_centre(request: Request, matrix: Program) -> Program:
    """Put a matrix at the tap that a `SAME` convolution lines up with its output."""
    layout = request.layout
    # An even kernel has two middle taps. A transposed convolution pads the other side more.
    late = bool(layout and layout.transposed and not layout.mirrored)
    centre = tuple((size - 1 + late) // 2 for size in request.shape[:-2])
    return Program.of(_pad, matrix, random=matrix.random, shape=request.shape, centre=centre)


def _pad(key: Array, matrix: Program, *, shape: Shape, centre: tuple[int, ...]) -> Array:
    values = jnp.broadcast_to(matrix(key), shape)
    for axis, tap in enumerate(centre):
        here = lax.broadcasted_iota(np.int32, shape, axis) == tap
        values = lax.select(here, values, jnp.zeros_like(values))
    return values


@register("identity")
def identity(gain: ArrayLike = 1.0, *, dtype: DTypeLike | None = None) -> NamedInitializer:
    """Make a dense layer return its input times `gain`, as far as its outputs go.

    Args:
        gain: The value on the diagonal.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.identity(2)(jax.random.key(0), (2, 3)).tolist()
        [[2.0, 0.0, 0.0], [0.0, 2.0, 0.0]]
    """
    return NamedInitializer(Identity(number("gain", gain)), as_dtype(dtype))


@register("dirac")
def dirac(groups: int = _ONE_GROUP, *, dtype: DTypeLike | None = None) -> NamedInitializer:
    """Make a `SAME` convolution return its input, as far as each group's outputs go.

    Args:
        groups: The layer's `feature_group_count`. A rule knows it.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.dirac()(jax.random.key(0), (3, 1, 1)).ravel().tolist()
        [0.0, 1.0, 0.0]
    """
    return NamedInitializer(
        Dirac(integer("groups", groups, 1) if any_given(groups) else None), as_dtype(dtype)
    )
