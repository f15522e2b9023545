"""What a floating-point dtype can hold, for bounds that are NumPy values or tracers."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinit._base.compat import is_traced
from jaxinit._base.types import Number


def namespace(*values: object) -> ModuleType:
    """Return `jax.numpy` if there is a JAX value, or else NumPy, which keeps float64."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype to draw in, before rounding once to `dtype`."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def smallest(dtype: np.dtype) -> float:
    """The smallest positive value that survives: XLA flushes the subnormals of the wide dtype."""
    return max(float(jnp.finfo(dtype).smallest_subnormal), float(jnp.finfo(wide(dtype)).tiny))


def spacing(x: Number, dtype: np.dtype) -> Number:
    """The gap between the neighbouring values of `dtype` at x."""
    xp = namespace(x)
    size = xp.asarray(abs(x))
    digits = jnp.finfo(size.dtype).nmant
    power_of_two = (size.view(f"int{8 * size.dtype.itemsize}") >> digits << digits).view(size.dtype)
    return xp.maximum(power_of_two * 2.0 ** -jnp.finfo(dtype).nmant, smallest(dtype))


def round_down(x: Number, dtype: np.dtype, *, strictly: bool = False) -> Number:
    """The largest value of `dtype` at or, if `strictly`, below x. Its derivative is x's."""
    # By arithmetic, because XLA may drop a round trip through a narrow dtype.
    xp = namespace(x)
    value = lax.stop_gradient(x) if is_traced(x) else x
    limit = xp.nextafter(value, -np.inf) if strictly else value
    gap = spacing(limit, dtype)
    return xp.floor(limit / gap) * gap + (x - value)
