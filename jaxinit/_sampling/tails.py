"""The quantile of a normal window that does not hold the mean, right at any distance and width.

`erf` rounds to 1 out there, so this works with the offset t from the window's near edge a instead.
With M the Mills ratio, the cumulative hazard from a to a + t is

    H(t) = t·(a + t/2) + log(M(a) / M(a + t)).

`fit_tail` inverts H by Newton's method at a few nodes, once for a window, on the host unless the
bounds are traced. `tail_offset` then needs no iteration for each entry.
"""

import math
from collections.abc import Callable
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.types import Number
from jaxinit._sampling.quantiles import horner
from jaxinit._sampling.rounding import namespace

_CENTRE = 4.0
_MILLS_DEGREE = 24
_NEWTON_STEPS = 5
_TERMS = {32: 10, 64: 26}
_WIDEST = 40.0  # no float64 draw reaches this far past the near edge


@cache
def _mills_polynomial() -> list[float]:
    """P, lowest power first, with M(x)·(x + c) = P((x − c)/(x + c)) for all x ≥ 0."""
    from scipy.special import erfcx

    def scaled(y: Number) -> Number:
        x = _CENTRE * (1 + y) / (1 - y)
        return math.sqrt(math.pi / 2) * erfcx(x / math.sqrt(2)) * (x + _CENTRE)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, _MILLS_DEGREE)).tolist()


def _hazard(edge: Number) -> tuple[Number, Callable[[Number], tuple[Number, Number]]]:
    """Return H's slope at 0, and a function from t to H(t) and its slope."""
    xp = namespace(edge)
    near = 1 / (edge + _CENTRE)
    y_edge = (edge - _CENTRE) * near
    # The ratio comes from P's divided difference, so nothing cancels, however small t is. Its
    # coefficients are Horner's partial sums at the edge.
    *others, leading = _mills_polynomial()
    sums = [xp.full_like(edge, leading)]
    for coefficient in reversed(others):
        sums.append(sums[-1] * y_edge + coefficient)
    *difference, p_edge = sums
    rate = (edge + _CENTRE) / p_edge

    def hazard(t: Number) -> tuple[Number, Number]:
        dy = 2 * _CENTRE * near * t / (edge + _CENTRE + t)
        slope, y = difference[0], y_edge + dy
        for coefficient in difference[1:]:
            slope = slope * y + coefficient
        change = dy * slope / p_edge
        growth = (t * near - change) / (1 + change)
        return t * (edge + t / 2) + xp.log1p(growth), rate * (1 + growth)

    return rate, hazard


def _estimate(target: Number, rate: Number) -> Number:
    """The offset at which a hazard that grows at slope 1 reaches the target."""
    return 2 * target / (rate + namespace(target, rate).sqrt(rate * rate + 2 * target))


@cache
def _interpolation(terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices from values at the Chebyshev nodes to that series, and from it to powers."""
    chebyshev = np.polynomial.chebyshev
    values = chebyshev.chebvander(chebyshev.chebpts1(terms), terms - 1)
    powers = [
        np.pad(chebyshev.cheb2poly(row), (0, terms - 1 - i)) for i, row in enumerate(np.eye(terms))
    ]
    return values * np.r_[1, [2] * (terms - 1)] / terms, np.array(powers)


def fit_tail(edge: Number, width: Number, dtype: np.dtype) -> list[Number]:
    """The arguments of `tail_offset` for the window (edge, edge + width), where edge ≥ 0.

    The true offset over its estimate e is a polynomial in e / (e + rate + 1).
    """
    xp, info = namespace(edge, width), jnp.finfo(dtype)
    edge, width = (x[..., None] for x in xp.broadcast_arrays(edge, width))
    rate, hazard = _hazard(edge)
    total, _ = hazard(xp.minimum(width, _WIDEST))
    last = _estimate(xp.minimum(total, (info.nmant + 1) * math.log(2)), rate)
    span = last / (last + rate + 1)

    terms = _TERMS[info.bits]
    unit = (1 + np.polynomial.chebyshev.chebpts1(terms)) / 2
    nodes = span * xp.asarray(unit, edge.dtype)[(None,) * (edge.ndim - 1)]
    t = estimate = (rate + 1) * nodes / (1 - nodes)
    target = estimate * (rate + estimate / 2)
    for _ in range(_NEWTON_STEPS):
        value, slope = hazard(t)
        t = t - (value - target) / slope
    series = t / estimate - 1
    # In two steps: the Chebyshev coefficients fall fast, so the large second matrix does no harm.
    for matrix in _interpolation(terms):
        series = (
            series[..., None] * xp.asarray(matrix, edge.dtype)[(None,) * (edge.ndim - 1)]
        ).sum(-2)
    scalars = (-xp.expm1(-total), xp.exp(-total), rate, 2 / span)
    return [*(x[..., 0] for x in scalars), *xp.moveaxis(series, -1, 0)]


def tail_offset(
    below: Array, above: Array, mass: Array, beyond: Array, rate: Array, zoom: Array, *series: Array
) -> Array:
    """Return how far past the window's near edge a quantile lies.

    `below` and `above` are the probabilities on either side of it. They sum to 1, and both are
    given because the small one is the precise one. The rest come from `fit_tail`.
    """
    lost = below * mass
    target = -jnp.where(lost < 0.5, jnp.log1p(-lost), jnp.log(above + below * beyond))
    # `abs` changes nothing, but stops XLA from merging the divisions and splitting the kernel.
    estimate = abs(_estimate(target, rate))
    y = estimate / (estimate + (rate + 1)) * zoom - 1
    return estimate + estimate * horner(series, y)
