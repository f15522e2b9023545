"""Operations that NumPy does exactly as XLA would, with no wait for the compiler."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.compat import is_traced
from jaxinit._base.types import Leaf

_LARGEST = 2**20  # elements; beyond it, a copy from the host loses to compiling


def on_host(name: str, operands: Sequence[Leaf], params: Mapping[str, Any]) -> np.ndarray | None:
    """The result of casting a number or of filling an array with it, or else None."""
    if name not in ("convert_element_type", "broadcast_in_dim") or len(operands) != 1:
        return None
    (number,), kind = operands, jax.typeof(operands[0])
    if kind.ndim or is_traced(number) or getattr(number, "committed", False):
        return None
    if is_key_dtype(kind.dtype) or kind.dtype == jax.dtypes.float0 or params.get("sharding"):
        return None
    if name == "broadcast_in_dim":
        fits = not kind.weak_type and math.prod(params["shape"]) <= _LARGEST
        return np.full(params["shape"], np.asarray(number), kind.dtype) if fits else None
    exact = np.asarray(number, kind.dtype)
    is_exact = params["new_dtype"] == kind.dtype or (exact.dtype.kind != "c" and exact in (0, 1))
    return exact.astype(params["new_dtype"]) if is_exact and not params["weak_type"] else None
