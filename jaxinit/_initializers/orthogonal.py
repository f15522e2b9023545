"""Orthogonal initializers."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import (
    OUT_AXIS,
    any_given,
    as_dtype,
    axes,
    axis_in,
    number,
    one_axis,
    violated,
)
from jaxinit._base.layout import Layout
from jaxinit._base.types import Axes, Number
from jaxinit._initializers.affine import affine
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.identity import at_centre
from jaxinit._initializers.named_scaling import Gain, read_gain
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import Structured, rearranged, through_matrix
from jaxinit._sampling.haar import haar
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import wide


@dataclasses.dataclass(frozen=True, eq=False)
class Orthogonal(Structured):
    scale: Number
    column_axis: int | None  # None leaves it to the layer
    batch_axis: tuple[int, ...] = ()

    @property
    def is_symmetric(self) -> bool:
        return True

    def program(self, request: Request) -> Program:
        if self.batch_axis:
            column = -1 if self.column_axis is None else self.column_axis
            named = Layout("kernel", out_axis=column, batch_axis=self.batch_axis)
            request = dataclasses.replace(request, layout=named.resolved(request.shape))
            return through_matrix(request, Orthogonal(self.scale, None).matrix_program)
        given = self.column_axis is not None
        return self.matrix_program(request) if given else super().program(request)

    def matrix_program(self, request: Request) -> Program:
        request.need_rank(2, "of at least 2 axes")
        shape = request.shape
        axis = axis_in("column_axis", -1 if self.column_axis is None else self.column_axis, shape)
        matrix = math.prod(shape) // shape[axis], shape[axis]
        order = (*(other for other in range(len(shape)) if other != axis), axis)
        standard = rearranged(
            Program.of(haar, shape=matrix, dtype=wide(request.dtype)), shape, order
        )
        return self._scaled(request, standard, max(matrix))

    def _scaled(self, request: Request, standard: Program, length: int) -> Program:
        return affine(
            request, standard, scale=self.scale, low=-self.scale, high=self.scale,
            spread=self.scale / math.sqrt(length), bounded=False,
        )  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class DeltaOrthogonal(Orthogonal):
    def matrix_program(self, request: Request) -> Program:
        request.need_rank(3, "(*taps, inputs, outputs)")
        inputs, outputs = request.shape[-2:]
        axis_in("column_axis", self.column_axis or 0, (inputs, outputs))
        groups = request.layout.groups if request.layout else 1
        if inputs > outputs // groups:
            raise ValueError(
                f"{request.who} cannot keep norms with more inputs than outputs, got shape "
                f"{request.shape}. Use orthogonal() for a layer that narrows."
            )
        shape = inputs, outputs // groups
        matrix = Program.of(_in_groups, shape=shape, groups=groups, dtype=wide(request.dtype))
        return self._scaled(request, at_centre(request, matrix), shape[1])


def _in_groups(key: Array, *, shape: tuple[int, int], groups: int, dtype: np.dtype) -> Array:
    if groups == 1:
        return haar(key, shape, dtype)
    each = jax.vmap(lambda k: haar(k, shape, dtype), out_axes=1)(jax.random.split(key, groups))
    return each.reshape(shape[0], -1)


@register("orthogonal")
def orthogonal(
    scale: ArrayLike = 1.0,
    column_axis: int = OUT_AXIS,
    dtype: DTypeLike | None = None,
    *,
    gain: Gain = None,
    batch_axis: Axes = (),
) -> NamedInitializer:
    """Draw a uniformly distributed (Haar) matrix with orthonormal columns, or rows if it is wide.

    It has the distribution of JAX's `orthogonal`, but not its values.

    Args:
        scale: The length of each column or row.
        column_axis: The axis of the columns. All the others make up the rows.
        dtype: The dtype for calls that name none. It may be complex.
        gain: `scale` under its other name: a number, or an activation for `jaxinit.gain`.
        batch_axis: The axis or axes along which independent matrices lie, as experts do.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> q = jaxinit.orthogonal()(jax.random.key(0), (5, 3))
        >>> bool(jnp.allclose((q[:, :, None] * q[:, None]).sum(0), jnp.eye(3), atol=1e-5))
        True

    Reference: [Saxe et al., 2014](https://arxiv.org/abs/1312.6120).
    """
    if gain is not None and violated(lambda s: s != 1, number("scale", scale)):
        raise ValueError(f"orthogonal takes scale or gain, got scale={scale} and gain={gain!r}.")
    scale = scale if gain is None else read_gain(gain)
    return _make(Orthogonal, scale, column_axis, dtype, axes("batch_axis", batch_axis))


@register("delta_orthogonal")
def delta_orthogonal(
    scale: ArrayLike = 1.0, column_axis: int = OUT_AXIS, dtype: DTypeLike | None = None
) -> NamedInitializer:
    """Draw a convolution kernel that keeps norms: orthogonal at its centre tap, and 0 elsewhere.

    Args:
        scale: The factor by which it multiplies norms.
        column_axis: As in JAX, where it does not change the distribution either.
        dtype: The dtype for calls that name none. It may be complex.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> w = jaxinit.delta_orthogonal()(jax.random.key(0), (3, 4, 4))
        >>> [round(float(x)) for x in (w**2).sum((1, 2))]
        [0, 4, 0]

    Reference: [Xiao et al., 2018](https://arxiv.org/abs/1806.05393).
    """
    return _make(DeltaOrthogonal, scale, column_axis, dtype)


def _make(
    kind: type[Orthogonal],
    scale: Number,
    column_axis: int,
    dtype: DTypeLike | None,
    batch: tuple[int, ...] = (),
) -> NamedInitializer:
    axis = one_axis("column_axis", column_axis) if any_given(column_axis) else None
    return NamedInitializer(kind(number("scale", scale), axis, batch), as_dtype(dtype))
