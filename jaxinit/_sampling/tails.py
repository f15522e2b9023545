"""The quantile of a normal window that does not hold the mean, right at any distance and width.

`erf` rounds to 1 out there, so this solves for the offset t from the window's near edge a instead.
With M the Mills ratio, the cumulative hazard from a to a + t is

    H(t) = t·(a + t/2) + log(M(a) / M(a + t)).

M(x)·(x + c) is a polynomial P in y = (x − c)/(x + c). The ratio comes from P's divided difference,
so nothing cancels, however small t is.
"""

from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_CENTRE = 4.0
_DEGREE = {32: 10, 64: 24}
_NEWTON_STEPS = {32: 2, 64: 4}
_WIDEST = 40.0  # no float64 draw reaches this far past the near edge


@cache
def _mills_polynomial(degree: int) -> list[float]:
    from numpy.polynomial import chebyshev
    from scipy.special import erfcx

    def scaled_mills(y: Any) -> Any:
        x = _CENTRE * (1 + y) / (1 - y)
        return np.sqrt(np.pi / 2) * erfcx(x / np.sqrt(2)) * (x + _CENTRE)

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled_mills, degree)).tolist()


def tail_offset(below: Array, above: Array, edge: Array, width: Array) -> Array:
    """Return how far past `edge` ≥ 0 the quantile lies, in the window (edge, edge + width).

    `below` and `above` are the probabilities on either side of the quantile. They sum to 1, and
    both are given because the small one is the precise one.
    """
    bits = jnp.finfo(below.dtype).bits
    near = 1 / (edge + _CENTRE)
    y_edge = (edge - _CENTRE) * near
    # Horner's partial sums at the edge are the coefficients of the divided difference.
    *others, leading = _mills_polynomial(_DEGREE[bits])
    sums = [jnp.full_like(edge, leading)]
    for coefficient in reversed(others):
        sums.append(sums[-1] * y_edge + coefficient)
    *difference, p_edge = sums
    rate = (edge + _CENTRE) / p_edge

    def hazard(t: Array) -> tuple[Array, Array]:
        """Return H(t) and its slope."""
        dy = 2 * _CENTRE * near * t / (edge + _CENTRE + t)
        slope = difference[0]
        for coefficient in difference[1:]:
            slope = slope * (y_edge + dy) + coefficient
        change = dy * slope / p_edge
        growth = (t * near - change) / (1 + change)
        return t * (edge + t / 2) + jnp.log1p(growth), rate * (1 + growth)

    total, _ = hazard(jnp.minimum(width, _WIDEST))
    lost = below * jnp.expm1(-total)
    target = -jnp.where(lost > -0.5, jnp.log1p(lost), jnp.log(above + below * jnp.exp(-total)))

    # Start from a hazard that grows linearly, at the mean of its slopes at the edge and far out.
    bend = jnp.clip((2 * rate * (rate - edge) + 1) / 3, 0.7, 1)
    t = 2 * target / (rate + jnp.sqrt(rate * rate + 2 * bend * target))
    for _ in range(_NEWTON_STEPS[bits]):
        value, slope = hazard(t)
        t = t - (value - target) / slope
    return t
