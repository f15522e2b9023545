"""Random subsets of an exact size, with no sort."""

import numpy as np
from jax import Array, lax

from jaxinit._base.types import Shape
from jaxinit._sampling.bits import high_product, random_bits


def choose_in_rows(key: Array, shape: Shape, count: Array) -> Array:
    """A mask with exactly `count` true entries in each row, every choice equally likely."""
    rows, columns = shape

    def visit(wanted: Array, column: tuple[Array, Array]) -> tuple[Array, Array]:
        # Selection sampling: take this column with probability wanted / left.
        bits, left = column
        taken = high_product(bits, left) < wanted
        return wanted - taken.astype(np.uint32), taken

    left = columns - lax.iota(np.uint32, columns)
    bits = random_bits(key, 32, (columns, rows))
    wanted = (bits[0] & 0) + count  # from the bits, so that it varies as they do under shard_map
    return lax.scan(visit, wanted, (bits, left))[1].T
