"""Initializers whose variance follows the layer's fans."""

import math
from typing import Any, Protocol

from jaxinit._initializers.affine import together
from jaxinit._initializers.arguments import (
    IN_AXIS,
    OUT_AXIS,
    Axes,
    DType,
    Number,
    any_given,
    as_dtype,
    axis_in,
    choice,
    flag,
    integers,
    non_negative,
    positive,
)
from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.gain import gain as gain_of
from jaxinit._initializers.laws import Disk, Elementwise, Law, Normal, Uniform, Window
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request
from jaxinit._sampling import draws

_MODES = {
    "fan_in": ("fan_in",),
    "fan_out": ("fan_out",),
    "fan_avg": ("fan_in", "fan_out"),
    "fan_geo_avg": ("fan_in", "fan_out"),
}
_DISTRIBUTIONS = ("truncated_normal", "normal", "uniform")
# The std that is left after the cut at 2, on the line and in the plane.
_CUT_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(math.tau) / math.erf(math.sqrt(2)))
_COMPLEX_CUT_STD = math.sqrt(1 - 4 / math.expm1(4))


@value
class VarianceScaling(Elementwise):
    """Variance scale / fan ** power."""

    scale: Number
    mode: str
    distribution: str
    fan_in: Number | None
    fan_out: Number | None
    axes: tuple[tuple[int, ...], ...] | None = None  # inputs, outputs, batch; None if not given
    power: int = 1

    @property
    def entrywise(self) -> bool:
        return self.axes is None and super().entrywise

    def law(self, request: Request) -> Law:
        fans = (self._fan(name, request) for name in _MODES[self.mode])
        scale, first, *others = together(request, self.scale, *fans)
        last = others[0] if others else first
        fan = (first * last) ** 0.5 if self.mode == "fan_geo_avg" else (first + last) / 2
        std = (scale / fan**self.power) ** 0.5
        is_complex = request.dtype.kind == "c"
        if self.distribution == "normal":
            return Normal(0.0, std)
        if self.distribution == "uniform":
            limit = math.sqrt(3) * std
            return Disk(draws.disk, std) if is_complex else Uniform(-limit, limit)
        if is_complex:
            return Disk(draws.truncated_disk, std / _COMPLEX_CUT_STD)
        return Window(0.0, std / _CUT_STD, -2.0, 2.0)

    def _fan(self, name: str, request: Request) -> Number:
        if getattr(self, name) is not None:
            return getattr(self, name)
        if request.layer is not None and self.axes is None:
            if getattr(request.layer, name) is None:
                raise ValueError(
                    f"{self} needs {name}, which cannot be known for this parameter. Pass "
                    f"{name}=, or in_axis= and out_axis=, or describe it with register_layer."
                )
            return getattr(request.layer, name)
        shape = request.shape
        in_axis, out_axis, batch_axis = self.axes or ((-2,), (-1,), ())
        if len(shape) < 2 and in_axis == (-2,):
            raise ValueError(
                f"{self} cannot read {name} from shape {shape}, which needs at least 2 axes. For "
                f"a bias, pass {name}=, or use a scheme, which knows the layer's fans."
            )
        inputs, outputs, batch = (
            request.size(tuple(axis_in(label, axis, shape) for axis in axes))
            for label, axes in (
                ("in_axis", in_axis),
                ("out_axis", out_axis),
                ("batch_axis", batch_axis),
            )
        )
        return math.prod(shape) / batch / (outputs if name == "fan_in" else inputs)


def _optional_fan(name: str, fan: Number | None) -> Number | None:
    return None if fan is None else positive(name, fan)


@register("variance_scaling")
def variance_scaling(
    scale: Number,
    mode: str,
    distribution: str,
    in_axis: Axes = IN_AXIS,
    out_axis: Axes = OUT_AXIS,
    batch_axis: Axes = (),
    dtype: DType = None,
    *,
    fan_in: Number | None = None,
    fan_out: Number | None = None,
) -> Initializer:
    """Draw with mean 0 and variance scale / fan.

    Under a rule, the fans are the layer's true ones unless fans or axes are given here.

    Args:
        scale: The variance times the fan.
        mode: The fan: "fan_in", "fan_out", their mean "fan_avg", or "fan_geo_avg".
        distribution: "truncated_normal" (cut at ±2σ, then stretched to the variance), "normal"
            or "uniform".
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those to leave out. Any other axis counts as a receptive field.
        dtype: The dtype for calls that name none. It may be complex.
        fan_in: The fan-in, in place of the shape's. It makes any shape work, a bias too.
        fan_out: The fan-out, likewise.

    Example:
        >>> init = jaxinit.variance_scaling(2, "fan_in", "normal")
        >>> print(f"{init(jax.random.key(0), (200, 500)).std():.2f}")
        0.10
    """
    axes = (
        integers("in_axis", in_axis),
        integers("out_axis", out_axis),
        integers("batch_axis", batch_axis),
    )
    return VarianceScaling(
        non_negative("scale", scale),
        choice("mode", mode, _MODES),
        choice("distribution", distribution, _DISTRIBUTIONS),
        _optional_fan("fan_in", fan_in),
        _optional_fan("fan_out", fan_out),
        axes if any_given(in_axis, out_axis) or axes[2] else None,
        dtype=as_dtype(dtype),
    )


class _Preset(Protocol):
    def __call__(
        self,
        in_axis: Axes = ...,
        out_axis: Axes = ...,
        batch_axis: Axes = ...,
        dtype: DType = ...,
        *,
        gain: Number | str | None = ...,
        mode: str = ...,
        distribution: str = ...,
        fan_in: Number | None = ...,
        fan_out: Number | None = ...,
    ) -> Initializer: ...


_PRESET_DOC = """Draw from a {distribution} with std = gain / √{mode}.

    Args:
        in_axis, out_axis, batch_axis, dtype, fan_in, fan_out: As in `variance_scaling`.
        gain: √{scale:g} unless given: a number, or the name of an activation for `gain`.
        mode: Another fan than "{mode}".
        distribution: Another distribution than "{distribution}".

    Example:
        >>> print(f"{{jaxinit.{name}()(jax.random.key(0), (400, 400)).std():.3f}}")
        {std:.3f}

    Reference: {paper}.
    """


def _preset(
    name: str, scale: float, mode: str, distribution: str, paper: str, *aliases: str
) -> _Preset:
    def preset(
        in_axis: Axes = IN_AXIS,
        out_axis: Axes = OUT_AXIS,
        batch_axis: Axes = (),
        dtype: DType = None,
        *,
        gain: Number | str | None = None,
        mode: str = mode,
        distribution: str = distribution,
        fan_in: Number | None = None,
        fan_out: Number | None = None,
    ) -> Initializer:
        variance = scale if gain is None else read_gain(gain) ** 2
        return variance_scaling(
            variance, mode, distribution, in_axis, out_axis, batch_axis, dtype,
            fan_in=fan_in, fan_out=fan_out,
        )  # fmt: skip

    preset.__name__ = preset.__qualname__ = name
    preset.__doc__ = _PRESET_DOC.format(
        name=name, scale=scale, mode=mode, distribution=distribution, paper=paper,
        std=math.sqrt(scale / 400),
    )  # fmt: skip
    return register(name, *aliases)(preset)


def read_gain(gain: Any) -> Number:
    """Return a gain from a number or an activation."""
    is_activation = callable(gain) or (isinstance(gain, str) and gain.strip()[:1].isalpha())
    return gain_of(gain) if is_activation else non_negative("gain", gain)


_GLOROT = "Glorot and Bengio, AISTATS 2010"
_HE = 'He et al., 2015, "Delving Deep into Rectifiers"'
_LECUN = 'LeCun et al., 1998, "Efficient BackProp"'

xavier_uniform = _preset("xavier_uniform", 1, "fan_avg", "uniform", _GLOROT, "Xavier")
xavier_normal = _preset("xavier_normal", 1, "fan_avg", "truncated_normal", _GLOROT)
glorot_uniform = _preset("glorot_uniform", 1, "fan_avg", "uniform", _GLOROT)
glorot_normal = _preset("glorot_normal", 1, "fan_avg", "truncated_normal", _GLOROT)
he_uniform = _preset("he_uniform", 2, "fan_in", "uniform", _HE)
he_normal = _preset("he_normal", 2, "fan_in", "truncated_normal", _HE)
kaiming_uniform = _preset("kaiming_uniform", 2, "fan_in", "uniform", _HE)
kaiming_normal = _preset("kaiming_normal", 2, "fan_in", "truncated_normal", _HE)
lecun_uniform = _preset("lecun_uniform", 1, "fan_in", "uniform", _LECUN)
lecun_normal = _preset("lecun_normal", 1, "fan_in", "truncated_normal", _LECUN)


@register("fan_in_uniform", "Default")
def fan_in_uniform(*, fan_in: Number | None = None, dtype: DType = None) -> Initializer:
    """Draw uniformly from ±1/√fan_in, as BigDL and PyTorch do by default.

    Args:
        fan_in: Inputs to one unit. Read from the kernel's shape unless given; a bias needs it.
        dtype: The dtype for calls that name none.

    Example:
        >>> w = jaxinit.fan_in_uniform()(jax.random.key(0), (100, 8))
        >>> bool(abs(w).max() <= 0.1)
        True
    """
    return variance_scaling(1 / 3, "fan_in", "uniform", dtype=dtype, fan_in=fan_in)


@register("siren")
def siren(
    omega: Number = 30.0, first: bool = False, *, fan_in: Number | None = None, dtype: DType = None
) -> Initializer:
    """Draw uniformly from ±√(6/fan_in)/omega, for a layer that computes sin(omega·(Wx + b)).

    Args:
        omega: The frequency factor.
        first: Draw from ±1/fan_in instead, for the network's first layer.
        fan_in: Inputs to one unit. Read from the kernel's shape unless given.
        dtype: The dtype for calls that name none.

    Example:
        >>> print(f"{jaxinit.siren(first=True)(jax.random.key(0), (2, 999)).max():.2f}")
        0.50

    Reference: Sitzmann et al., 2020, "Implicit Neural Representations with Periodic Activation
    Functions".
    """
    omega = positive("omega", omega)
    scale, power = (1 / 3, 2) if flag("first", first) else (2 / omega**2, 1)
    fan = _optional_fan("fan_in", fan_in)
    return VarianceScaling(
        scale, "fan_in", "uniform", fan, None, None, power, dtype=as_dtype(dtype)
    )
