"""Normal and truncated normal initializers."""

from typing import Literal

from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import as_dtype, choice, flag, literal, non_negative, number, violated
from jaxinit._base.types import Number, Units
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.laws import Normal, Window
from jaxinit._initializers.registry import register


def _window(**bounds: Number) -> tuple[Number, Number]:
    (low_name, low), (high_name, high) = (
        (name, number(name, bound, infinite=True)) for name, bound in bounds.items()
    )
    if violated(lambda a, b: a >= b, low, high):
        raise ValueError(
            f"{low_name} must be less than {high_name}, got {low_name}={low} and "
            f"{high_name}={high}. Give the lower bound first."
        )
    return low, high


@register("normal")
def normal(
    stddev: ArrayLike = 0.01, dtype: DTypeLike | None = None, *, mean: ArrayLike = 0.0
) -> NamedInitializer:
    """Draw from N(mean, stddev²).

    Args:
        stddev: The standard deviation.
        dtype: The dtype for calls that name none. It may be complex.
        mean: The mean.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> w = jaxinit.normal(0.02, mean=1)(jax.random.key(0), (300, 300))
        >>> print(f"{w.mean():.3f} {w.std():.3f}")
        1.000 0.020
    """
    dtype = as_dtype(dtype, meant=f"normal({dtype}, mean={stddev})")
    return NamedInitializer(Normal(number("mean", mean), non_negative("stddev", stddev)), dtype)


@register("trunc_normal")
def trunc_normal(
    mean: ArrayLike = 0.0,
    std: ArrayLike = 1.0,
    a: ArrayLike = -2.0,
    b: ArrayLike = 2.0,
    *,
    units: Units | None = None,
    method: Literal["exact", "clamp"] = "exact",
    exact_std: bool = False,
    dtype: DTypeLike | None = None,
) -> NamedInitializer:
    """Draw from N(mean, std²) cut to [mean + a·std, mean + b·std], as ViT does.

    Any window works: lopsided, one-sided, infinite, narrow, or far in a tail.

    Args:
        mean: The mean before the cut.
        std: The standard deviation before the cut: 0.02 at ±2σ measures 0.0176.
        a: The lower bound.
        b: The upper bound.
        units: "std", or "absolute" to read a and b as values, as PyTorch does. Left out, it is
            "std", but a call that looks ported from PyTorch (std ≠ 1 and b − a < 2) is refused.
        method: "exact", or "clamp" to pile the outside mass on the bounds.
        exact_std: Stretch the distribution, bounds too, until it measures `std`. The window must
            be in σ and hold the mean.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> w = jaxinit.trunc_normal(std=0.02)(jax.random.key(0), (768, 768))
        >>> print(f"{w.std():.4f} {abs(w).max():.4f}")
        0.0176 0.0400

    Reference: [Dosovitskiy et al., 2021](https://arxiv.org/abs/2010.11929).
    """
    mean, std = number("mean", mean), non_negative("std", std)
    a, b = _window(a=a, b=b)
    if units is None and violated(lambda std, a, b: (std != 1) & (b - a < 2), std, a, b):
        call = f"trunc_normal({mean}, {std}, {a}, {b}"
        raise ValueError(
            f"{call}) is ambiguous. If the bounds are values, as in PyTorch, write "
            f'{call}, units="absolute"). If they are in standard deviations, write '
            f'{call}, units="std").'
        )
    absolute = units is not None and literal("units", units, Units) == "absolute"
    clamp = choice("method", method, ("exact", "clamp")) == "clamp"
    exact_std = flag("exact_std", exact_std)
    if exact_std and (absolute or violated(lambda a, b: (a > 0) | (b < 0), a, b)):
        raise ValueError(
            f'exact_std=True needs units="std" and a ≤ 0 ≤ b, got units={units!r}, a={a} and '
            f"b={b}. Leave exact_std out, or give such a window."
        )
    if absolute and violated(lambda m, s, a, b: (s == 0) & ((m < a) | (m > b)), mean, std, a, b):
        raise ValueError(f"With std=0 the mean must lie in [{a}, {b}], got mean={mean}.")
    return NamedInitializer(Window(mean, std, a, b, absolute, clamp, exact_std), as_dtype(dtype))


@register("truncated_normal")
def truncated_normal(
    stddev: ArrayLike = 0.01,
    dtype: DTypeLike | None = None,
    lower: ArrayLike = -2.0,
    upper: ArrayLike = 2.0,
) -> NamedInitializer:
    """Draw from N(0, stddev²) cut to [lower, upper]·stddev: JAX's spelling of `trunc_normal`.

    Args:
        stddev: The standard deviation before the cut.
        dtype: The dtype for calls that name none.
        lower: The lower bound, in standard deviations.
        upper: The upper bound, in standard deviations.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> jaxinit.truncated_normal(0.02) == jaxinit.trunc_normal(std=0.02)
        True
    """
    dtype = as_dtype(dtype, meant=f"trunc_normal(mean={stddev}, std={dtype})")
    a, b = _window(lower=lower, upper=upper)
    return NamedInitializer(Window(0.0, non_negative("stddev", stddev), a, b), dtype)
