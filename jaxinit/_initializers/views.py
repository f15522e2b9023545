"""A layer's parameter seen as (*taps, inputs, outputs), whatever order the layer stores it in."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.request import Request
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.program import Program


def through_matrix(request: Request, program: Callable[[Request], Program]) -> Program:
    """Run `program` on the standard layout, and store its result in the layer's."""
    layer = request.layer
    if layer is None or not layer.out_axis:
        return program(request)
    channels = layer.in_axis + layer.out_axis
    taps = tuple(
        axis for axis in range(len(request.shape)) if axis not in channels + layer.batch_axis
    )
    groups = [*((axis,) for axis in taps), *filter(None, (layer.in_axis, layer.out_axis))]
    shape = tuple(map(request.size, groups))
    in_axis = (len(taps),) if layer.in_axis else ()
    matrix = dataclasses.replace(layer, in_axis=in_axis, out_axis=(len(shape) - 1,), batch_axis=())
    inner = program(dataclasses.replace(request, shape=shape, layer=matrix))
    return stacked(inner, request.shape, layer.batch_axis, taps + channels)


def stacked(inner: Program, shape: Shape, axes: tuple[int, ...], order: tuple[int, ...]) -> Program:
    """Return `shape`, with a draw of its own, running over `order`, at each index of `axes`."""
    if axes:
        count = math.prod(shape[axis] for axis in axes)
        inner = Program.of(_repeat, inner, random=inner.random, count=count)
    return rearranged(inner, shape, axes + order)


def _repeat(key: Array | None, inner: Program, *, count: int) -> Array:
    keys = jax.random.split(key, count) if key is not None else None
    return jax.vmap(inner, axis_size=count)(keys)


def rearranged(inner: Program, shape: Shape, order: tuple[int, ...]) -> Program:
    """Return `shape`, from a program whose values run over its axes in `order`."""
    return Program.of(_rearrange, inner, random=inner.random, shape=shape, order=order)


def _rearrange(key: Array, inner: Program, *, shape: Shape, order: tuple[int, ...]) -> Array:
    values = inner(key).reshape([shape[axis] for axis in order])
    return values.transpose(np.argsort(order).tolist())


@value
class Structured(Initializer):
    """An initializer whose entries depend on where the inputs and the outputs lie."""

    own_axes: bool = dataclasses.field(default=False, kw_only=True)

    def program(self, request: Request) -> Program:
        if self.own_axes:
            return self.matrix_program(request)
        return through_matrix(request, self.matrix_program)

    def matrix_program(self, request: Request) -> Program:
        """`program`, for the layout (*taps, inputs, outputs) or for the initializer's own axes."""
        raise NotImplementedError
