"""A layer's parameter seen as (*taps, inputs, outputs), whatever order the layer stores it in."""

import abc
import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.types import Shape
from jaxinit._initializers.base import NamedInitializer, Recipe
from jaxinit._initializers.request import Request, UnknownLayoutError
from jaxinit._sampling.program import Program


def through_matrix(request: Request, program: Callable[[Request], Program]) -> Program:
    """Run `program` on the standard layout, and store its result in the layer's."""
    layout = request.layout
    if layout is None or not layout.out_axis:
        return program(request)
    channels = layout.in_axis + layout.out_axis
    taps = tuple(a for a in range(len(request.shape)) if a not in channels + layout.batch_axis)
    groups = [*((axis,) for axis in taps), *filter(None, (layout.in_axis, layout.out_axis))]
    shape = tuple(map(request.size, groups))
    in_axis = (len(taps),) if layout.in_axis else ()
    matrix = layout.changed(in_axis=in_axis, out_axis=(len(shape) - 1,), batch_axis=())
    inner = dataclasses.replace(request, shape=shape, layout=matrix)
    return stacked(lambda: program(inner), request.shape, layout.batch_axis, taps + channels)


def stacked(
    plan: Callable[[], Program], shape: Shape, axes: tuple[int, ...], order: tuple[int, ...]
) -> Program:
    """Return `shape`, with a draw of its own, running over `order`, at each index of `axes`."""
    inner, count = plan(), math.prod(shape[axis] for axis in axes)
    if axes:
        each = [inner, *(plan() for _ in range(count - 1))] if inner.fresh else [inner]
        inner = Program.of(_repeat, *each, random=any(p.random for p in each), count=count)
    return rearranged(inner, shape, axes + order)


def _repeat(key: Array | None, *each: Program, count: int) -> Array:
    keys = jax.random.split(key, count) if key is not None else None
    if len(each) == 1:
        return jax.vmap(each[0], axis_size=count)(keys)
    if len(set(map(jax.tree.structure, each))) == 1:  # one compiled copy serves them all
        together = jax.tree.map(lambda *operands: jnp.stack(operands), *each)
        return jax.vmap(Program.__call__, axis_size=count)(together, keys)
    return jnp.stack([p(None if keys is None else keys[i]) for i, p in enumerate(each)])


def side_by_side(init: NamedInitializer, request: Request, axis: int, count: int) -> Program:
    """Draw `count` equal blocks along an axis, each by itself."""
    block = request.resized(axis, request.shape[axis] // count)
    shape = (*request.shape[:axis], count, *block.shape[axis:])
    order = tuple(other for other in range(len(shape)) if other != axis)
    apart = stacked(lambda: init.plan(block), shape, (axis,), order)
    return rearranged(apart, request.shape, tuple(range(len(request.shape))))


def rearranged(inner: Program, shape: Shape, order: tuple[int, ...]) -> Program:
    """Return `shape`, from a program whose values run over its axes in `order`."""
    return Program.of(_rearrange, inner, random=inner.random, shape=shape, order=order)


def _rearrange(key: Array, inner: Program, *, shape: Shape, order: tuple[int, ...]) -> Array:
    values = inner(key).reshape([shape[axis] for axis in order])
    return values.transpose(np.argsort(order).tolist())


class Structured(Recipe):
    """A recipe whose entries depend on where the inputs and the outputs lie."""

    @abc.abstractmethod
    def matrix_program(self, request: Request) -> Program:
        """`program`, for the order (*taps, inputs, outputs)."""

    def program(self, request: Request) -> Program:
        layout, rank = request.layout, len(request.shape)
        if layout and layout.sizes is None and rank > 1 + self.is_symmetric:
            raise UnknownLayoutError(
                f"{request.who} needs to know the axes of the inputs and outputs."
            )
        return through_matrix(request, self.matrix_program)
