"""Initializers whose variance follows the layer's fans."""

import dataclasses
import math

from jax.typing import ArrayLike, DTypeLike

from jaxinit._base.arguments import (
    IN_AXIS,
    OUT_AXIS,
    any_given,
    as_dtype,
    axes,
    axis_in,
    flag,
    literal,
    non_negative,
    positive,
)
from jaxinit._base.types import Axes, Distribution, FanMode, Number
from jaxinit._initializers.affine import affine, together
from jaxinit._initializers.base import Extent, NamedInitializer
from jaxinit._initializers.laws import Elementwise, Law, Normal, Uniform, Window
from jaxinit._initializers.registry import register
from jaxinit._initializers.request import Request, UnknownLayoutError
from jaxinit._sampling import draws
from jaxinit._sampling.program import Program

_FANS: dict[FanMode, tuple[str, ...]] = {
    "fan_in": ("fan_in",),
    "fan_out": ("fan_out",),
    "fan_avg": ("fan_in", "fan_out"),
    "fan_geo_avg": ("fan_in", "fan_out"),
}
# The std that is left after the cut at 2, on the line and in the plane.
_CUT_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(math.tau) / math.erf(math.sqrt(2)))
_COMPLEX_CUT_STD = math.sqrt(1 - 4 / math.expm1(4))


@dataclasses.dataclass(frozen=True, eq=False)
class VarianceScaling(Elementwise):
    """Variance scale / fan ** power."""

    scale: Number
    mode: FanMode
    distribution: Distribution
    fan_in: Number | None
    fan_out: Number | None
    axes: tuple[tuple[int, ...], ...] | None = None  # inputs, outputs, batch; None if not given
    power: int = 1

    @property
    def extent(self) -> Extent:
        return Extent.STACK if self.axes is None else Extent.GATE

    @property
    def is_symmetric(self) -> bool:
        return len(_FANS[self.mode]) == 2 and self.fan_in is None and self.fan_out is None

    def program(self, request: Request) -> Program:
        if request.dtype.kind != "c" or self.distribution == "normal":
            return super().program(request)
        is_cut = self.distribution == "truncated_normal"
        scale = self._std(request) / (_COMPLEX_CUT_STD if is_cut else 1)
        standard, reach = draws.truncated_disk if is_cut else draws.disk, draws.COMPLEX_CUT * scale
        return affine(request, standard, scale=scale, low=-reach, high=reach, spread=scale)

    def law(self, request: Request) -> Law:
        std = self._std(request)
        if self.distribution == "normal":
            return Normal(0.0, std)
        if self.distribution == "uniform":
            return Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)
        return Window(0.0, std / _CUT_STD, -2.0, 2.0)

    def _std(self, request: Request) -> Number:
        fans = (self._fan(name, request) for name in _FANS[self.mode])
        scale, first, *others = together(request, self.scale, *fans)
        last = others[0] if others else first
        fan = (first * last) ** 0.5 if self.mode == "fan_geo_avg" else (first + last) / 2
        return (scale / fan**self.power) ** 0.5

    def _fan(self, name: str, request: Request) -> Number:
        if getattr(self, name) is not None:
            return getattr(self, name)
        if request.layout is not None and self.axes is None:
            if getattr(request.layout, name) is None:
                raise UnknownLayoutError(
                    f"{request.who} needs {name}, which cannot be known for this parameter. "
                    f"Pass {name}=, or in_axis= and out_axis=."
                )
            return getattr(request.layout, name)
        shape = request.shape
        in_axis, out_axis, batch_axis = self.axes or ((-2,), (-1,), ())
        if len(shape) < 2 and in_axis == (-2,):
            raise ValueError(
                f"{request.who} cannot read {name} from shape {shape}, "
                "which needs at least 2 axes. For "
                f"a bias, pass {name}=, or use a scheme, which knows the layer's fans."
            )
        inputs, outputs, batch = (
            request.size(tuple(axis_in(label, axis, shape) for axis in each))
            for label, each in (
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
    scale: ArrayLike,
    mode: FanMode,
    distribution: Distribution,
    in_axis: Axes = IN_AXIS,
    out_axis: Axes = OUT_AXIS,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    *,
    fan_in: ArrayLike | None = None,
    fan_out: ArrayLike | None = None,
) -> NamedInitializer:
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

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> init = jaxinit.variance_scaling(2, "fan_in", "normal")
        >>> print(f"{init(jax.random.key(0), (200, 500)).std():.2f}")
        0.10

    Reference: [Glorot and Bengio, 2010](https://proceedings.mlr.press/v9/glorot10a.html).
    """
    given = axes("in_axis", in_axis), axes("out_axis", out_axis), axes("batch_axis", batch_axis)
    recipe = VarianceScaling(
        non_negative("scale", scale),
        literal("mode", mode, FanMode),
        literal("distribution", distribution, Distribution),
        _optional_fan("fan_in", fan_in),
        _optional_fan("fan_out", fan_out),
        given if any_given(in_axis, out_axis) or given[2] else None,
    )
    return NamedInitializer(recipe, as_dtype(dtype))


@register("fan_in_uniform", "Default")
def fan_in_uniform(
    *, fan_in: ArrayLike | None = None, dtype: DTypeLike | None = None
) -> NamedInitializer:
    """Draw uniformly from ±1/√fan_in, as BigDL and PyTorch do by default.

    Args:
        fan_in: Inputs to one unit. Read from the kernel's shape unless given; a bias needs it.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> w = jaxinit.fan_in_uniform()(jax.random.key(0), (100, 8))
        >>> bool(abs(w).max() <= 0.1)
        True
    """
    return variance_scaling(1 / 3, "fan_in", "uniform", dtype=dtype, fan_in=fan_in)


@register("siren")
def siren(
    omega: ArrayLike = 30.0,
    first: bool = False,
    *,
    fan_in: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> NamedInitializer:
    """Draw uniformly from ±√(6/fan_in)/omega, for a layer that computes sin(omega·(Wx + b)).

    Args:
        omega: The frequency factor.
        first: Draw from ±1/fan_in instead, for the network's first layer.
        fan_in: Inputs to one unit. Read from the kernel's shape unless given.
        dtype: The dtype for calls that name none.

    Returns:
        An initializer, `(key, shape, dtype=None) -> array`.

    Examples:
        >>> print(f"{jaxinit.siren(first=True)(jax.random.key(0), (2, 999)).max():.2f}")
        0.50

    Reference: [Sitzmann et al., 2020](https://arxiv.org/abs/2006.09661).
    """
    omega = positive("omega", omega)
    scale, power = (1 / 3, 2) if flag("first", first) else (2 / omega**2, 1)
    fan = _optional_fan("fan_in", fan_in)
    recipe = VarianceScaling(scale, "fan_in", "uniform", fan, None, None, power)
    return NamedInitializer(recipe, as_dtype(dtype))
