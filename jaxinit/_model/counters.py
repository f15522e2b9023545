"""Keeps nnx's RNG counters concrete while a model is traced, on JAX before 0.11.2.

Flax asks each new count for its sharding. A tracer refuses, with a message for which those versions
search the whole trace, so tracing a model would take time quadratic in its parameters.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import set_current_trace, take_current_trace

from jaxinit._sampling.rounding import is_traced


def _is_count(value: Any) -> bool:
    return not is_traced(value) and getattr(value, "dtype", 0) == np.uint32 and not value.shape


class _Counting(jax.core.Trace):
    """Starts and increments counts at once, and hands all else to the trace that it stands for."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.parent, self.requires_low = parent, parent.requires_low
        for name in dir(parent):
            if name.startswith(("process_", "stage_")) and name != "process_primitive":
                setattr(self, name, getattr(parent, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent, name)

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        if operands and _is_count(operands[0]) and not is_traced(*operands):
            unchanged = params.get("new_dtype") == np.uint32 and not params.get("weak_type")
            if primitive.name == "convert_element_type" and unchanged:
                return jax.device_put(np.uint32(operands[0]))
            if primitive.name == "jit" and params["name"] == "add":
                return primitive.bind(*operands, **params)  # JAX calls us outside every trace
        return self.parent.process_primitive(primitive, operands, params)


@contextlib.contextmanager
def concrete_counters() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if jax.__version_info__ < (0, 11, 2) and "flax.nnx" in sys.modules:
            with take_current_trace() as parent:
                counting = _Counting(parent)
            stack.enter_context(set_current_trace(counting))
        yield
