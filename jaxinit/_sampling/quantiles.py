"""Float32 quantiles of the normal distribution, from 23 random bits.

They cost a fraction of `erf_inv`. tools/fit_quantiles.py fits the coefficients, which are listed
lowest power first.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

_TWO_SIGMA_P = (1.99999989, 24.4426306, 75.9235126, 56.1294432, 4.61606533)
_TWO_SIGMA_Q = (1, 13.9311411, 53.3008912, 56.9190803, 11.1970204)
_NORMAL_P = (1.25331449, 0.345362804, 0.0491538243, 0.00455654943, 0.000263819539, 1.67963564e-06)
_NORMAL_Q = (1, 0.0940990761, 0.015868419, 0.00105820523, 2.82486414e-05)
_LOG_P = (
    -1.44269898,
    0.72137471,
    -0.480496291,
    0.358997458,
    -0.296945782,
    0.27240179,
    -0.171271849,
)

_f32, _i32 = np.float32, np.int32
_SQRT_HALF_BITS = _f32(0.5**0.5).view(_i32)


def horner(coefficients: Sequence[float | Array], x: Array) -> Array:
    """Evaluate a polynomial whose coefficients are listed lowest power first."""
    *others, total = (c if isinstance(c, Array) else _f32(c) for c in coefficients)
    for coefficient in reversed(others):
        total = lax.add(lax.mul(total, x), coefficient)
    return total  # type: ignore[return-value]


def _signed_unit(draw: Array, offset: int) -> Array:
    """Map a draw to (4·draw + offset) / 2²⁴ − 1, exactly."""
    # In integers, because XLA merges float constants and would lose the offset.
    steps = lax.add(lax.shift_left(draw.astype(_i32), _i32(2)), _i32(offset - 2**24))
    return lax.mul(steps.astype(_f32), _f32(2**-24))


def _minus_log2(x: Array) -> Array:
    """−log₂ x for a positive normal x, without `log`'s handling of special values."""
    bits = lax.bitcast_convert_type(x, _i32)
    exponent = lax.shift_right_arithmetic(lax.sub(bits, _SQRT_HALF_BITS), _i32(23))
    mantissa = lax.bitcast_convert_type(lax.sub(bits, lax.shift_left(exponent, _i32(23))), _f32)
    m = lax.sub(mantissa, _f32(1))
    return lax.sub(lax.mul(m, horner(_LOG_P, m)), exponent.astype(_f32))


def two_sigma_quantile(draw: Array) -> Array:
    """The quantile of N(0, 1) cut at ±2, at draw / 2²³."""
    v = _signed_unit(draw, 0)
    z = lax.sub(_f32(1), lax.mul(v, v))
    return lax.div(lax.mul(v, horner(_TWO_SIGMA_P, z)), horner(_TWO_SIGMA_Q, z))


def normal_quantile(draw: Array) -> Array:
    """The quantile of N(0, 1) at (draw + ¼) / 2²³, which is where JAX takes it."""
    v = _signed_unit(draw, 1)
    w = _minus_log2(lax.mul(lax.sub(_f32(1), v), lax.add(_f32(1), v)))
    return lax.div(lax.mul(v, horner(_NORMAL_P, w)), horner(_NORMAL_Q, w))
