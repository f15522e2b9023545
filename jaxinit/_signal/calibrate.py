"""`calibrate`: rescale each layer until its output has a given std on a batch."""

import functools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.arguments import number
from jaxinit._base.types import Leaf, Module, PyTree
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example, Forward
from jaxinit._init.reading import forward_of
from jaxinit._sampling.chunks import is_committed
from jaxinit._signal.sites import Site, sites_of
from jaxinit._signal.statistics import first_entries, is_zero, moments, quickly_jitted, wide
from jaxinit._signal.tapping import State, Tapping
from jaxinit._signal.trace import traced

logger = logging.getLogger("jaxinit")

_TOLERANCE, _MOST_PASSES = 0.005, 30
_ROUNDING = 1e-6  # of its mean, by which a constant output may vary


def calibrate(
    model: Module,
    /,
    *inputs: object,
    variables: PyTree = None,
    forward: Forward | None = None,
    std: float = 1.0,
    **kwargs: object,
) -> PyTree:
    """Rescale each layer's kernel and bias, in call order, until its output has this std.

    This is LSUV ([Mishkin and Matas, 2016](https://arxiv.org/abs/1511.06422)), in one compiled
    pass, which then runs again to check the result. Each step of a scanned stack gets its own
    factor. A shared kernel is set at its first use. A zero kernel and an embedding stay as they
    are. Under a weight norm, its scale changes.

    Args:
        model: A linen module, an nnx model, or any pytree of weights.
        *inputs: A batch of real inputs.
        variables: For linen, its variables.
        forward: The call to measure, such as `lambda model: jax.vmap(model)(x)`, in place of
            `inputs`. For linen it gets the variables.
        std: The std that each layer's output is to have.
        **kwargs: For the model's call, such as `train=True`.

    Returns:
        New variables for linen, and otherwise a new model. The arguments do not change.

    Raises:
        ValueError: If a layer's output is constant or not finite, or cannot be observed.

    Examples:
        >>> import flax.linen as nn
        >>> net, x = nn.Dense(8), 50 * jax.random.normal(jax.random.key(0), (32, 64))
        >>> variables = jaxinit.calibrate(net, x, variables=net.init(jax.random.key(1), x))
        >>> print(f"{net.apply(variables, x).std():.3f}")
        1.000
    """
    if (std := number("std", std)) <= 0:
        raise ValueError(f"std must be positive, got {std}.")
    given, example = adapter_for(model).existing(model, variables), Example(inputs, kwargs)
    forward = forward_of(given, forward, None)

    def call(arrays: dict[int, Leaf], key: Array) -> list[Array]:
        given.watched(arrays, key, example, forward, lambda _, __, output: output)
        return []

    trace = traced(given, example, jax.random.key(0), call)
    sites = sites_of(trace)
    parts = [part for site in sites.values() for part in (*site.kernels, *site.biases)]
    varying = defaultdict[int, set[int]](set)
    for part in parts:
        varying[part.parameter.index].update(part.scanned, part.sliced)

    shapes = {
        i: tuple(n if axis in kept else 1 for axis, n in enumerate(given.leaves[i].shape))
        for i, kept in varying.items()
    }
    kernels = {part.parameter.index for site in sites.values() for part in site.kernels}

    @jax.jit
    def run(start: dict[int, Array], arguments: list[Leaf], is_check: bool) -> PyTree:
        scaling = _Scaling(sites, dict(start.items()), std, is_check)
        scaling.walk(trace.jaxpr, arguments)
        weights = {i: arguments[trace.positions[i]] for i in start}
        factors = {i: scaling.state[i] for i in start}
        corners = {i: first_entries(weights[i], shapes[i]) for i in kernels}
        return factors, corners

    # A factor of 0 is not set yet. That of a zero kernel must be 1 from the start, but to test
    # every kernel in full would cost more than the pass.
    start = {i: np.zeros(shape, np.float32) for i, shape in shapes.items()}
    factors, corners = run(start, trace.arguments, False)
    for i in (i for i, corner in jax.device_get(corners).items() if not corner.all()):
        start[i] = np.asarray(is_zero(given.leaves[i], kept=tuple(varying[i])), np.float32)
    if any(factor.any() for factor in start.values()):
        factors, _ = run(start, trace.arguments, False)

    # A pass misses what reads a layer's weights or its product by another way, so it is checked.
    arguments, weights = list(trace.arguments), {i: given.leaves[i] for i in shapes}
    for _ in range(_MOST_PASSES):
        _check(sites.values(), factors := jax.device_get(factors))
        weights = {i: _with_factor(weights[i], factor) for i, factor in factors.items()}
        for i, weight in weights.items():
            arguments[trace.positions[i]] = weight
        factors = jax.device_get(run(start, arguments, True)[0])
        if all(np.isin(factors[i], (0, 1)).all() for i in kernels):
            break
    else:
        logger.warning("calibrate did not settle in %d passes. See jaxinit.diagnose.", _MOST_PASSES)
    return given.rebuilt(weights)


def _with_factor(weight: Leaf, factor: np.ndarray) -> Array:
    new = _rescaled(weight, factor)
    return jax.device_put(new, weight.sharding) if is_committed(weight) else new


class _Scaling(Tapping[Site]):
    """Corrects each layer's output before the next reads it. The state holds the factors.

    A check leaves alone what is close enough, so that one with no correction has seen the model.
    """

    def __init__(
        self, sites: Mapping[int, Site], factors: State, std: float, is_check: Leaf
    ) -> None:
        super().__init__(sites, factors)
        self._std, self._is_check = std, is_check

    def entries(self, site: Site) -> Iterable[Hashable]:
        return [part.parameter.index for part in (*site.kernels, *site.biases)]

    def tap(self, site: Site, value: Array) -> Array:
        known = (self.state[k.parameter.index][k.at(self.steps)].min() for k in site.kernels)
        factor = _factor(value, functools.reduce(jnp.minimum, known), self._std, self._is_check)
        for part in (*site.kernels, *site.biases):
            old = self.state[part.parameter.index]
            is_whole = old.size == 1
            new = factor.reshape(old.shape) if is_whole else old.at[part.at(self.steps)].set(factor)
            self.state[part.parameter.index] = new
        return _corrected(value, factor)


def _check(sites: Iterable[Site], factors: Mapping[int, np.ndarray]) -> None:
    for part in (part for site in sites for part in site.kernels):
        own = factors[part.parameter.index][part.at(np.indices(part.loops, sparse=True))]
        if not (np.isfinite(own) & (own > 0)).all():
            how = "constant" if (own == 0).any() else "not finite"
            raise ValueError(
                f"The output of the layer with {part.parameter} is {how} on this batch, so no "
                "factor gives it a std. jaxinit.diagnose shows where the signal fails."
            )


def _times(x: Array, factor: Array) -> Array:
    wider = x if x.dtype.itemsize > 2 else wide(x)
    return (wider * jnp.where(factor == 0, 1, factor).astype(wider.dtype)).astype(x.dtype)


_corrected, _rescaled = jax.jit(_times), quickly_jitted()(_times)


@jax.jit
def _factor(value: Array, known: Array, wanted: float, is_check: Array) -> Array:
    """The known factor, or the one that gives this std: 0 for a constant, NaN if not finite."""
    mean, std = moments(value)
    new = jnp.where(std <= _ROUNDING * abs(mean), 0, wanted / std)
    tolerance = max(_TOLERANCE, float(jnp.finfo(value.dtype).eps))
    new = jnp.where(is_check & (abs(new - 1) <= tolerance), 1, new)
    return jnp.where(known != 0, known, jnp.where(jnp.isfinite(std), new, np.nan))
