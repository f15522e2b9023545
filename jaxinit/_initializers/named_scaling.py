"""Xavier's, He's and LeCun's initializers: `variance_scaling` with a gain, under JAX's names."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import IN_AXIS, OUT_AXIS, non_negative
from jaxinit._base.compat import is_traced
from jaxinit._base.types import Axes, Distribution, FanMode, Number
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.compose import scaled
from jaxinit._initializers.gain import gain as gain_of
from jaxinit._initializers.registry import register
from jaxinit._initializers.variance import variance_scaling

Gain: TypeAlias = ArrayLike | str | Callable[[Array], Array] | None
_P = ParamSpec("_P")


def read_gain(gain: object) -> Number:
    """Return a gain from a number or an activation."""
    if callable(gain) or (isinstance(gain, str) and gain.strip()[:1].isalpha()):
        return gain_of(gain)
    return non_negative("gain", gain)


def _with_gain(scale: float, gain: Gain, *args: Any, **fans: Number) -> NamedInitializer:
    if gain is None:
        return variance_scaling(scale, *args, **fans)
    if is_traced(gain := read_gain(gain)):  # the root of its square has no derivative at 0
        return scaled(variance_scaling(1, *args, **fans), gain)
    return variance_scaling(gain**2, *args, **fans)


def _synonym(name: str, factory: Callable[_P, NamedInitializer]) -> Callable[_P, NamedInitializer]:
    """The same function, which prints and pickles under another name."""
    renamed = functools.wraps(factory)(functools.partial(factory))
    renamed.__name__ = renamed.__qualname__ = name
    return register(name)(renamed)


@register("xavier_uniform", "Xavier")
def xavier_uniform(
    in_axis: Axes = IN_AXIS, out_axis: Axes = OUT_AXIS, batch_axis: Axes = (),
    dtype: DTypeLike | None = None, *, gain: Gain = None, mode: FanMode = "fan_avg",
    distribution: Distribution = "uniform", fan_in: ArrayLike | None = None,
    fan_out: ArrayLike | None = None,
) -> NamedInitializer:  # fmt: skip
    """Draw uniformly with std gain / √fan_avg: `variance_scaling` with scale 1.

    Args:
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those to leave out. Any other axis counts as a receptive field.
        dtype: The dtype for calls that name none.
        gain: A number, or an activation or its name. Left out, it is 1.
        mode: The fan: "fan_in", "fan_out", their mean "fan_avg", or "fan_geo_avg".
        distribution: "truncated_normal", "normal" or "uniform".
        fan_in: The fan-in, in place of the shape's.
        fan_out: The fan-out, likewise.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> print(f"{jaxinit.xavier_uniform()(jax.random.key(0), (400, 400)).std():.3f}")
        0.050

    Reference: [Glorot and Bengio, 2010](https://proceedings.mlr.press/v9/glorot10a.html).
    """
    arguments = mode, distribution, in_axis, out_axis, batch_axis, dtype
    return _with_gain(1, gain, *arguments, fan_in=fan_in, fan_out=fan_out)


@register("xavier_normal")
def xavier_normal(
    in_axis: Axes = IN_AXIS, out_axis: Axes = OUT_AXIS, batch_axis: Axes = (),
    dtype: DTypeLike | None = None, *, gain: Gain = None, mode: FanMode = "fan_avg",
    distribution: Distribution = "truncated_normal", fan_in: ArrayLike | None = None,
    fan_out: ArrayLike | None = None,
) -> NamedInitializer:  # fmt: skip
    """Draw from a truncated normal with std gain / √fan_avg: `variance_scaling` with scale 1.

    Args:
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those to leave out. Any other axis counts as a receptive field.
        dtype: The dtype for calls that name none.
        gain: A number, or an activation or its name. Left out, it is 1.
        mode: The fan: "fan_in", "fan_out", their mean "fan_avg", or "fan_geo_avg".
        distribution: "truncated_normal", "normal" or "uniform".
        fan_in: The fan-in, in place of the shape's.
        fan_out: The fan-out, likewise.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> print(f"{jaxinit.xavier_normal()(jax.random.key(0), (400, 400)).std():.3f}")
        0.050

    Reference: [Glorot and Bengio, 2010](https://proceedings.mlr.press/v9/glorot10a.html).
    """
    arguments = mode, distribution, in_axis, out_axis, batch_axis, dtype
    return _with_gain(1, gain, *arguments, fan_in=fan_in, fan_out=fan_out)


@register("he_uniform")
def he_uniform(
    in_axis: Axes = IN_AXIS, out_axis: Axes = OUT_AXIS, batch_axis: Axes = (),
    dtype: DTypeLike | None = None, *, gain: Gain = None, mode: FanMode = "fan_in",
    distribution: Distribution = "uniform", fan_in: ArrayLike | None = None,
    fan_out: ArrayLike | None = None,
) -> NamedInitializer:  # fmt: skip
    """Draw uniformly with std gain / √fan_in: `variance_scaling` with scale 2.

    Args:
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those to leave out. Any other axis counts as a receptive field.
        dtype: The dtype for calls that name none.
        gain: A number, or an activation or its name. Left out, it is √2.
        mode: The fan: "fan_in", "fan_out", their mean "fan_avg", or "fan_geo_avg".
        distribution: "truncated_normal", "normal" or "uniform".
        fan_in: The fan-in, in place of the shape's.
        fan_out: The fan-out, likewise.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> print(f"{jaxinit.he_uniform()(jax.random.key(0), (400, 400)).std():.3f}")
        0.071

    Reference: [He et al., 2015](https://arxiv.org/abs/1502.01852).
    """
    arguments = mode, distribution, in_axis, out_axis, batch_axis, dtype
    return _with_gain(2, gain, *arguments, fan_in=fan_in, fan_out=fan_out)


@register("he_normal")
def he_normal(
    in_axis: Axes = IN_AXIS, out_axis: Axes = OUT_AXIS, batch_axis: Axes = (),
    dtype: DTypeLike | None = None, *, gain: Gain = None, mode: FanMode = "fan_in",
    distribution: Distribution = "truncated_normal", fan_in: ArrayLike | None = None,
    fan_out: ArrayLike | None = None,
) -> NamedInitializer:  # fmt: skip
    """Draw from a truncated normal with std gain / √fan_in: `variance_scaling` with scale 2.

    Args:
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those to leave out. Any other axis counts as a receptive field.
        dtype: The dtype for calls that name none.
        gain: A number, or an activation or its name. Left out, it is √2.
        mode: The fan: "fan_in", "fan_out", their mean "fan_avg", or "fan_geo_avg".
        distribution: "truncated_normal", "normal" or "uniform".
        fan_in: The fan-in, in place of the shape's.
        fan_out: The fan-out, likewise.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> print(f"{jaxinit.he_normal()(jax.random.key(0), (400, 400)).std():.3f}")
        0.071

    Reference: [He et al., 2015](https://arxiv.org/abs/1502.01852).
    """
    arguments = mode, distribution, in_axis, out_axis, batch_axis, dtype
    return _with_gain(2, gain, *arguments, fan_in=fan_in, fan_out=fan_out)


@register("lecun_uniform")
def lecun_uniform(
    in_axis: Axes = IN_AXIS, out_axis: Axes = OUT_AXIS, batch_axis: Axes = (),
    dtype: DTypeLike | None = None, *, gain: Gain = None, mode: FanMode = "fan_in",
    distribution: Distribution = "uniform", fan_in: ArrayLike | None = None,
    fan_out: ArrayLike | None = None,
) -> NamedInitializer:  # fmt: skip
    """Draw uniformly with std gain / √fan_in: `variance_scaling` with scale 1.

    Args:
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those to leave out. Any other axis counts as a receptive field.
        dtype: The dtype for calls that name none.
        gain: A number, or an activation or its name. Left out, it is 1.
        mode: The fan: "fan_in", "fan_out", their mean "fan_avg", or "fan_geo_avg".
        distribution: "truncated_normal", "normal" or "uniform".
        fan_in: The fan-in, in place of the shape's.
        fan_out: The fan-out, likewise.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> print(f"{jaxinit.lecun_uniform()(jax.random.key(0), (400, 400)).std():.3f}")
        0.050

    Reference: [LeCun et al., 1998](https://doi.org/10.1007/3-540-49430-8_2).
    """
    arguments = mode, distribution, in_axis, out_axis, batch_axis, dtype
    return _with_gain(1, gain, *arguments, fan_in=fan_in, fan_out=fan_out)


@register("lecun_normal")
def lecun_normal(
    in_axis: Axes = IN_AXIS, out_axis: Axes = OUT_AXIS, batch_axis: Axes = (),
    dtype: DTypeLike | None = None, *, gain: Gain = None, mode: FanMode = "fan_in",
    distribution: Distribution = "truncated_normal", fan_in: ArrayLike | None = None,
    fan_out: ArrayLike | None = None,
) -> NamedInitializer:  # fmt: skip
    """Draw from a truncated normal with std gain / √fan_in: `variance_scaling` with scale 1.

    Args:
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those to leave out. Any other axis counts as a receptive field.
        dtype: The dtype for calls that name none.
        gain: A number, or an activation or its name. Left out, it is 1.
        mode: The fan: "fan_in", "fan_out", their mean "fan_avg", or "fan_geo_avg".
        distribution: "truncated_normal", "normal" or "uniform".
        fan_in: The fan-in, in place of the shape's.
        fan_out: The fan-out, likewise.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> print(f"{jaxinit.lecun_normal()(jax.random.key(0), (400, 400)).std():.3f}")
        0.050

    Reference: [LeCun et al., 1998](https://doi.org/10.1007/3-540-49430-8_2).
    """
    arguments = mode, distribution, in_axis, out_axis, batch_axis, dtype
    return _with_gain(1, gain, *arguments, fan_in=fan_in, fan_out=fan_out)


glorot_uniform = _synonym("glorot_uniform", xavier_uniform)
"""Another name for `xavier_uniform`."""
glorot_normal = _synonym("glorot_normal", xavier_normal)
"""Another name for `xavier_normal`."""
kaiming_uniform = _synonym("kaiming_uniform", he_uniform)
"""Another name for `he_uniform`."""
kaiming_normal = _synonym("kaiming_normal", he_normal)
"""Another name for `he_normal`."""
