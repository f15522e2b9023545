"""Uniformly distributed (Haar) matrices with orthonormal columns, with no factorization.

Householder reflectors built from Gaussian vectors of falling length, with their signs, have the
distribution of the sign-corrected QR of a Gaussian matrix (Stewart, 1980).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._sampling.draws import normal

_FEWEST_BLOCKED_COLUMNS = 2000  # below this, compiling the blocks costs more than they save
_BLOCKS = 5


def _contract(a: Array, b: Array, axis: int) -> Array:
    return lax.dot_general(a, b, (((axis,), (0,)), ((), ())), precision=lax.Precision.HIGHEST)


def _multiply_in_blocks(vectors: Array, taus: Array) -> Array:
    """`householder_product` by matrix products, which XLA's CPU backend does faster than LAPACK."""
    columns = vectors.shape[1]
    size = -(-columns // _BLOCKS)
    q = None
    for start in reversed(range(0, columns, size)):
        v, tau = vectors[start:, start : start + size], taus[start : start + size]
        width = v.shape[1]
        # A block of reflectors is I − V·T·Vᴴ, where T's inverse is triangular.
        inverse = jnp.triu(_contract(v.conj(), v, 0), 1) + jnp.diag(1 / tau)
        t = lax.linalg.triangular_solve(inverse, jnp.eye(width, dtype=v.dtype), left_side=True)
        reached = v[:width].conj().T
        before = jnp.eye(len(v), width, dtype=v.dtype)
        if q is not None:
            reached = jnp.hstack([reached, _contract(v[width:].conj(), q, 0)])
            before = jnp.hstack([before, jnp.pad(q, ((width, 0), (0, 0)))])
        q = before - _contract(v, _contract(t, reached, 1), 1)
    assert q is not None
    return q


def haar(key: Array, shape: tuple[int, int], dtype: np.dtype) -> Array:
    """A Haar matrix with orthonormal columns, or rows if it is wide."""
    if shape[0] < shape[1]:
        return haar(key, (shape[1], shape[0]), dtype).T
    gaussian = normal(key, shape, dtype)
    row, column = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
    lower = jnp.where(row >= column, gaussian, 0)
    length = jnp.sqrt(jnp.sum((lower * lower.conj()).real, axis=0)).astype(dtype)
    head = jnp.diagonal(lower)
    phase = jnp.sign(head)  # never 0: no draw falls on the median
    vectors = jnp.where(row == column, 1, lower / (head + phase * length)[None])
    taus = 1 + jnp.abs(head).astype(dtype) / length
    if shape[1] < _FEWEST_BLOCKED_COLUMNS:
        q = lax.linalg.householder_product(vectors, taus)
    else:
        # On a GPU, tuning each new matrix product takes far longer than the blocks save.
        q = lax.platform_dependent(
            vectors, taus, cpu=_multiply_in_blocks, default=lax.linalg.householder_product
        )
    return q * -phase[None]
