"""Running a program: in its shape's own kernel, or in the one that all shapes share."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxinit._base.compat import Primitive, at_top_level, compiler_options, current_trace
from jaxinit._base.types import Leaf, Placement, PyTree, Shape
from jaxinit._sampling.bits import (
    from_index,
    has_fused_bits,
    is_on_one_device,
    on_one_device,
    rejoined,
)
from jaxinit._sampling.chunks import LARGE, Span, filled, has_chunks, is_free, joined, usual_chunk
from jaxinit._sampling.program import Program, typed_key
from jaxinit._sampling.shards import checked, in_shards, is_typed, within_reach

SAMPLER_NAME = "jaxinit_draw"  # of the `jit`, or the primitive, in a trace
_ROW, _SHORTEST_AXIS = 1024, 16  # entries
_MOST_SHARED_CALLS = 8  # of one shape, before it counts as often asked for


class Job(NamedTuple):
    """A jitted function and its arguments.

    Attributes:
        shape: If given, the function takes a `Span` too, and its chunks make up this shape.
        chunk: The shape of those chunks.
        kin: Inside `jit`, only jobs with equal kin may share a loop, and so a sharding.
    """

    function: jax.stages.Wrapped
    arguments: tuple[PyTree, ...]
    shape: Shape | None = None
    chunk: Shape | None = None
    kin: Hashable = None

    def first_step(self) -> "Job":
        """The first call that it makes."""
        if self.chunk is None:
            return self
        return Job(self.function, (*self.arguments, Span(np.uint32(0), self.chunk)))

    def run(self, compiled: Callable[..., PyTree] | None = None) -> PyTree:
        function = functools.partial(compiled or self.function, *self.arguments)
        if self.shape is None:
            return function()
        return joined(function, self.shape, usual_chunk() if self.chunk is None else self.chunk)


def _among_others(program: Program, key: Any) -> Array:
    """Draw as a part of a user's program, in kernels that XLA can use for other draws too."""
    key = rejoined(key)
    may_reshape = program.is_elementwise and has_chunks(program.shape) and has_fused_bits(key)
    if not (may_reshape and is_on_one_device()):
        return program(key)
    # In rows, shapes of one size are alike. One long row, or a short last axis, would slow the CPU.
    rows, rest = divmod(math.prod(program.shape), _ROW)
    if rest or program.shape[-1] < _SHORTEST_AXIS:
        return program(key)
    return program.with_shape((rows, _ROW))(key).reshape(program.shape)


@lru_cache(maxsize=256)
def _jitted(sharding: Placement, top_level: bool, typed: bool) -> jax.stages.Wrapped:
    def jaxinit_draw(program: Program, key: Array | None) -> Array:
        key = typed_key(key) if program.random else None
        draw = Program.__call__ if top_level or key is None else _among_others
        with on_one_device(top_level and sharding is None):
            return in_shards(lambda *both: [draw(*both)], [sharding])(program, key)[0]

    options = compiler_options() if top_level else None
    return jax.jit(
        jaxinit_draw, out_shardings=None if typed else sharding, compiler_options=options
    )


def own_job(program: Program, key: Array | None, sharding: Placement = None) -> Job:
    """Run a program in the kernel of its own shape."""
    top_level, key = at_top_level(), key if program.random else None
    if sharding is None:
        return Job(_jitted(None, top_level, False), (program, key))
    sharding = checked(sharding)
    key = within_reach(key, sharding) if top_level else key
    return Job(_jitted(sharding, top_level, is_typed(sharding)), (program, key))


def chunk_of(program: Program, key: Array, span: Span) -> Array:
    """Some entries of an elementwise program."""
    return program.with_shape(span.axes)(from_index(key, span.start))


@functools.cache
def _chunk_kernel(impl: str, top_level: bool) -> jax.stages.Wrapped:
    def jaxinit_chunk(program: Program, words: Array, span: Span) -> Array:
        key = jax.random.wrap_key_data(words, impl=impl)
        return chunk_of(program, key, span).reshape(span.shape)

    return jax.jit(jaxinit_chunk, compiler_options=compiler_options() if top_level else None)


def shared_job(program: Program, words: Leaf, impl: str = "threefry2x32") -> Job:
    """Run an elementwise program in the kernel that all shapes share."""
    return Job(_chunk_kernel(impl, at_top_level()), (program.with_shape(()), words), program.shape)


def without_compiler(program: Program) -> Array:
    """The array of an elementwise program that uses no key."""
    return filled(program.operands[0], program.shape, program.dtype)


class DirectCall:
    """Direct calls of one program."""

    # How often each kernel has been asked for. A constructor may make a new initializer each time.
    _counts: ClassVar[Counter[object]] = Counter()

    def __init__(self, program: Program) -> None:
        self._program, self._is_first = program, True
        self._resident: Program | None = (
            None  # with its operands on the device, from the second call
        )
        self._has_own_kernel = not program.is_elementwise

    def __call__(self, key: Array, sharding: Placement) -> Array:
        program = self._program
        if not at_top_level():
            if program.is_elementwise and sharding is None and takes_programs():
                return _noted(program, key)
            return own_job(program, key, sharding).run()
        if sharding is not None:
            return own_job(program, key, sharding).run()
        if not self._has_own_kernel and (array := self._shared(key)) is not None:
            return array
        if self._resident is None and not self._is_first and is_free(*jax.tree.leaves(program)):
            self._resident = jax.device_put(program)
        self._is_first = False
        return _jitted(None, True, False)(
            self._resident or program, key if program.random else None
        )

    def _shared(self, key: Array) -> Array | None:
        program = self._program
        kernel = program.function, program.options
        self._counts[kernel] += 1
        count = self._counts[kernel]
        self._has_own_kernel = (
            count > _MOST_SHARED_CALLS or count * math.prod(program.shape) >= LARGE
        )
        if self._has_own_kernel or not is_free(*program.operands):
            return None
        if not program.random:
            return without_compiler(program)
        key = typed_key(key)
        if not is_free(key) or not has_fused_bits(key):
            return None
        return shared_job(program, jax.random.key_data(key), str(jax.random.key_impl(key))).run()


def takes_programs() -> bool:
    """Whether the current trace notes an elementwise program as one operation, with no tracing."""
    return getattr(current_trace(), "takes_programs", False)


def _noted(program: Program, key: Array) -> Array:
    if not program.random:
        return program(None)
    operands, structure = jax.tree.flatten(program)
    return draw_primitive().bind(typed_key(key), *operands, structure=structure)


@functools.cache
def draw_primitive() -> "Primitive":
    """An elementwise program as one operation. Any other trace sees the program itself."""
    from jaxinit._base.compat import Primitive, ShapedArray

    def run(key: Array, *operands: Leaf, structure: Any) -> Array:
        return DirectCall(structure.unflatten(operands))(key, None)

    def result(*operands: object, structure: Any) -> ShapedArray:
        program = structure.unflatten(operands[1:])
        return ShapedArray(program.shape, program.dtype)

    class Draw(Primitive):
        def bind(self, *operands: Leaf, **params: Any) -> Array:
            return (super().bind if takes_programs() else run)(*operands, **params)

    primitive = Draw(SAMPLER_NAME)
    primitive.def_impl(run)
    primitive.def_abstract_eval(result)
    return primitive
