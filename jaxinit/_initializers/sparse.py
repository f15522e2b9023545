"""Sparse matrices."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import as_dtype, non_negative, number
from jaxinit._base.types import Number
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.laws import Normal
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._initializers.views import Structured
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import smallest
from jaxinit._sampling.subsets import choose_in_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse(Structured):
    sparsity: float
    std: Number

    def matrix_program(self, request: Request) -> Program:
        request.need_real()
        if len(request.shape) != 2:
            raise ValueError(f"{request.who} needs a shape (inputs, outputs), got {request.shape}.")
        outputs = request.shape[1]
        zeros = math.ceil(self.sparsity * outputs)
        if zeros == outputs and self.sparsity < 1:
            raise ValueError(
                f"{request.who} would zero all {outputs} outputs of each input. "
                "Use a lower sparsity."
            )
        weights = Normal(0.0, self.std).program(request)
        return Program.of(_thin, weights, np.uint32(zeros), self.std * request.factor != 0)


def _thin(key: Array, weights: Program, zeros: Array, nonzero: Array) -> Array:
    weights_key, mask_key = jax.random.split(key)
    values = weights(weights_key)
    # A weight that a narrow dtype rounds to 0 would spoil the count.
    least = jnp.where(jnp.broadcast_to(nonzero, values.shape), smallest(values.dtype), 0)
    least = jnp.where(jnp.signbit(values.astype(np.float32)), -least, least).astype(values.dtype)
    values = jnp.where(values == 0, least, values)
    return jnp.where(choose_in_rows(mask_key, values.shape, zeros), 0, values)


@register("sparse")
def sparse(
    sparsity: float, stddev: ArrayLike = 0.01, *, dtype: DTypeLike | None = None
) -> NamedInitializer:
    """Draw from N(0, stddev²), with exactly ⌈sparsity · outputs⌉ zeros for each input unit.

    Args:
        sparsity: The share of zeros, from 0 to 1.
        stddev: The standard deviation of the other weights.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> (jaxinit.sparse(0.75)(jax.random.key(0), (3, 8)) == 0).sum(1).tolist()
        [6, 6, 6]

    Reference: [Martens, 2010](https://icml.cc/Conferences/2010/papers/458.pdf).
    """
    sparsity = number("sparsity", sparsity)
    if not isinstance(sparsity, float) or not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must be one fixed number from 0 to 1, got {sparsity}.")
    return NamedInitializer(Sparse(sparsity, non_negative("stddev", stddev)), as_dtype(dtype))
