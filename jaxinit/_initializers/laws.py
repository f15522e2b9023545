"""The distributions of single entries: what each draws, and its exact density."""

import abc
import dataclasses
import math
from collections.abc import Callable
from functools import cache, lru_cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.compat import is_traced
from jaxinit._base.types import Number
from jaxinit._initializers.affine import affine, together
from jaxinit._initializers.base import Extent, Recipe
from jaxinit._initializers.request import Request
from jaxinit._sampling import draws
from jaxinit._sampling.program import Program
from jaxinit._sampling.rounding import namespace, wide
from jaxinit._sampling.tails import fit_tail

_FAR = 1e15  # stands in for an infinite bound, whose products have no derivative
_NEGLIGIBLE = 9.0  # σ; the density is 3e-18 of its peak there


class Elementwise(Recipe):
    """A recipe whose entries are independent draws from one law."""

    @abc.abstractmethod
    def law(self, request: Request) -> "Law": ...

    def program(self, request: Request) -> Program:
        return self.law(request).draw(request)

    @property
    def extent(self) -> Extent:
        return Extent.STACK


class Law(Elementwise):
    """A distribution."""

    @abc.abstractmethod
    def draw(self, request: Request) -> Program: ...

    @abc.abstractmethod
    def density(self, x: np.ndarray) -> np.ndarray:
        """The density for scalar arguments, apart from any point masses."""

    @abc.abstractmethod
    def bounds(self) -> tuple[Number, Number]: ...

    def law(self, request: Request) -> "Law":
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Uniform(Law):
    """Uniform on [low, high)."""

    low: Number
    high: Number

    def draw(self, request: Request) -> Program:
        request.need_real()
        low, high = together(request, self.low, self.high)
        width = high - low
        return affine(
            request, draws.uniform, shift=low, scale=width, low=low, high=high,
            spread=width / math.sqrt(12), half_open=True,
        )  # fmt: skip

    def density(self, x: np.ndarray) -> np.ndarray:
        return ((self.low <= x) & (x <= self.high)) / (self.high - self.low)

    def bounds(self) -> tuple[Number, Number]:
        return self.low, self.high


@dataclasses.dataclass(frozen=True, eq=False)
class Normal(Law):
    """N(mean, std²)."""

    mean: Number
    std: Number

    def draw(self, request: Request) -> Program:
        mean, std = together(request, self.mean, self.std)
        reach = draws.normal_reach(wide(request.dtype)) * std
        return affine(
            request, draws.normal, shift=mean, scale=std, low=mean - reach, high=mean + reach,
            spread=std, bounded=False,
        )  # fmt: skip

    def density(self, x: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * ((x - self.mean) / self.std) ** 2) / (self.std * math.tau**0.5)

    def bounds(self) -> tuple[Number, Number]:
        return (-math.inf, math.inf) if self.std else (self.mean, self.mean)


@dataclasses.dataclass(frozen=True, eq=False)
class Window(Law):
    """N(mean, std²) cut, or clamped, to [a, b] in σ or, if `absolute`, in values."""

    mean: Number
    std: Number
    a: Number
    b: Number
    absolute: bool = False
    clamp: bool = False
    exact_std: bool = False

    def law(self, request: Request) -> Law:
        if not self.exact_std:
            return self
        std, measured = together(request, self.std, window_std(self.a, self.b, clamp=self.clamp))
        return dataclasses.replace(self, std=std / measured, exact_std=False)

    def in_sigma(self, mean: Number, std: Number, a: Number, b: Number) -> tuple[Number, Number]:
        """The bounds in σ, made finite."""
        xp = namespace(mean, std, a, b)
        a, b = xp.clip(a, -_FAR, _FAR), xp.clip(b, -_FAR, _FAR)
        if not self.absolute:
            return a, b
        unit = xp.where(std == 0, 1, std)
        return xp.clip((a - mean) / unit, -_FAR, _FAR), xp.clip((b - mean) / unit, -_FAR, _FAR)

    def draw(self, request: Request) -> Program:
        request.need_real()
        mean, std, lower, upper = together(request, self.mean, self.std, self.a, self.b)
        xp = namespace(mean)
        # Tracers for the mean and the std leave a window in σ, and so the method, known.
        known = not self.absolute and not is_traced(self.a, self.b)
        window = (mean, std, lower, upper) if not known else (0.0, 1.0, self.a, self.b)
        a, b = self.in_sigma(*window)
        edge = _nearest_zero(a, b)
        standard, arguments = self._method(a, b, edge, wide(request.dtype))
        spread = 1.0 if is_traced(a, b) else window_std(a, b, clamp=self.clamp)
        mean, std, a, b, edge = together(request, mean, std, a, b, edge)

        # An end draw stands for a half step of the uniform, not for a bound beyond its reach.
        reach = draws.normal_reach(wide(request.dtype))
        if self.clamp and namespace(edge) is np and np.any((abs(edge) >= reach) & (std > 0)):
            raise ValueError(
                f"{request.who} would be constant: no draw reaches {reach:.1f}σ. "
                "Use method='exact'."
            )
        reach = xp.where(edge == 0, reach, xp.hypot(edge, reach + 0.4))
        low, high = mean + std * xp.maximum(a, -reach), mean + std * xp.minimum(b, reach)
        if self.absolute:
            low, high = xp.where(a > -reach, lower, low), xp.where(b < reach, upper, high)
            low, high = xp.where(std == 0, mean, low), xp.where(std == 0, mean, high)
        shift = mean if self.clamp else mean + std * edge
        return affine(
            request, standard, *arguments, shift=shift, scale=std, low=low, high=high,
            spread=std * spread,
        )  # fmt: skip

    def _method(
        self, a: Number, b: Number, edge: Number, dtype: np.dtype
    ) -> tuple[Callable[..., Array], tuple[Number, ...]]:
        if self.clamp:
            return draws.normal, ()
        known = not is_traced(a, b)
        if known and np.all((a == -2) & (b == 2)):
            return draws.two_sigma, ()
        if known and np.all(edge == 0):
            return draws.central_window, (a, b)
        fit = fit_tail(abs(edge), b - a, dtype)
        if known and np.all(edge != 0):
            return draws.tail_window, (edge, *fit)
        return draws.any_window, (a, b, edge, *fit)

    def density(self, x: np.ndarray) -> np.ndarray:
        from scipy import stats

        a, b = self.in_sigma(self.mean, self.std, self.a, self.b)
        if not self.clamp:
            return stats.truncnorm.pdf(x, a, b, self.mean, self.std)
        low, high = self.bounds()
        return Normal(self.mean, self.std).density(x) * ((low <= x) & (x <= high))

    def bounds(self) -> tuple[Number, Number]:
        if self.absolute:
            return self.a, self.b
        return self.mean + self.a * self.std, self.mean + self.b * self.std


def _nearest_zero(a: Number, b: Number) -> Number:
    # Not `clip`, whose derivative is a half where a bound is 0.
    xp = namespace(a, b)
    return xp.where(a > 0, a, xp.where(b < 0, b, xp.zeros_like(b)))


@cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(64)
    return (nodes + 1) / 2, weights


def window_std(a: Number, b: Number, *, clamp: bool = False) -> Number:
    """The std of N(0, 1) cut or clamped to [a, b]."""
    if isinstance(a, float) and isinstance(b, float):
        return _scalar_window_std(a, b, clamp)
    return _window_std(a, b, clamp)


@lru_cache(maxsize=1024)
def _scalar_window_std(a: float, b: float, clamp: bool) -> float:
    return float(_window_std(a, b, clamp))


def _window_std(a: Number, b: Number, clamp: bool) -> Number:
    # By quadrature from the point nearest 0: the closed form cancels in narrow or far windows.
    xp = namespace(a, b)
    a, b = (bound[..., None] for bound in xp.broadcast_arrays(a, b))
    nodes, weights = (xp.asarray(x).reshape((1,) * (a.ndim - 1) + (-1,)) for x in _quadrature())
    if xp is jnp:
        a, b, nodes, weights = (x.astype(jnp.result_type(a, b)) for x in (a, b, nodes, weights))
    edge = xp.zeros_like(a) if clamp else _nearest_zero(a, b)
    span = _NEGLIGIBLE**2 / (abs(edge) + xp.hypot(edge, _NEGLIGIBLE))
    start, end = xp.clip(a - edge, -span, span), xp.clip(b - edge, -span, span)
    pieces = [(-span, start), (start, end), (end, span)] if clamp else [(start, end)]
    t = xp.concatenate([left + (right - left) * nodes for left, right in pieces], axis=-1)
    mass = xp.concatenate([(right - left) * weights for left, right in pieces], axis=-1)
    mass = mass * xp.exp(-t * (edge + t / 2))
    mass, t = mass / mass.sum(-1, keepdims=True), xp.clip(t, start, end)
    centred = t - (mass * t).sum(-1, keepdims=True)
    # A window that is too far out to resolve still has a spread, which no dtype can show.
    return xp.maximum(xp.sqrt((mass * centred**2).sum(-1)), 1e-30)
