"""The gain of an activation."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jax import Array

from jaxinit._base.arguments import choice, number
from jaxinit._base.compat import eval_context

_ACTIVATIONS = (
    "celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "identity",
    "leaky_relu", "linear", "log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu",
    "sin", "soft_sign", "softplus", "squareplus", "swish", "tanh",
)  # fmt: skip
_LINEAR_IN_PYTORCH = (
    "linear", "identity", "sigmoid", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
)  # fmt: skip
_PYTORCH = dict.fromkeys(_LINEAR_IN_PYTORCH, 1.0) | {"tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


def gain(
    activation: str | Callable[[Array], Array],
    *,
    negative_slope: float | None = None,
    convention: Literal["variance", "pytorch"] = "variance",
) -> float:
    """Return 1 / √E[f(z)²] for z ~ N(0, 1): the gain that keeps unit variance through one layer.

    Args:
        activation: The name of an activation in `jax.nn`, or any elementwise function.
        negative_slope: The slope of "leaky_relu", 0.01 unless given.
        convention: "variance", or "pytorch" for the table of `torch.nn.init.calculate_gain`.

    Returns:
        The gain.

    Examples:
        >>> round(jaxinit.gain("gelu"), 4), jaxinit.gain("tanh", convention="pytorch") == 5 / 3
        (1.5335, True)
    """
    pytorch = choice("convention", convention, ("variance", "pytorch")) == "pytorch"
    if activation is jax.nn.leaky_relu:
        activation = "leaky_relu"
    if pytorch:
        name = getattr(activation, "__name__", activation)
        activation = choice("activation in PyTorch's table", name, (*_PYTORCH, "leaky_relu"))
    elif not callable(activation):
        activation = choice("activation", activation, _ACTIVATIONS)
    if activation == "leaky_relu":
        slope = 0.01 if negative_slope is None else number("negative_slope", negative_slope)
        return math.sqrt(2 / (1 + slope**2))
    if negative_slope is not None:
        raise ValueError(f"negative_slope is only for 'leaky_relu', got activation={activation!r}.")
    if callable(activation):
        return _by_quadrature(activation)
    return _PYTORCH[activation] if pytorch else _by_name(activation)


def _by_name(name: str) -> float:
    if name in ("linear", "identity", "relu"):
        return _PYTORCH[name]
    if name == "gelu":  # JAX's default is the tanh approximation
        return _by_quadrature(lambda z: jax.nn.gelu(z, approximate=False))
    return _by_quadrature(jax.numpy.sin if name == "sin" else getattr(jax.nn, name))


def _by_quadrature(activation: Callable[[Array], Array]) -> float:
    # The midpoint rule, with cell borders on the integers, where activations have their kinks.
    step = 2.0**-11
    z = np.arange(-12 + step / 2, 12, step)
    with eval_context():
        outputs = np.asarray(activation(jax.numpy.asarray(z)), np.float64)
        few = np.asarray(activation(jax.numpy.asarray(z[::-97])), np.float64)
    if outputs.shape != z.shape or not np.allclose(outputs[::-97], few, 1e-4, 1e-6, True):
        raise ValueError(f"activation must work elementwise, but {activation!r} does not.")
    power = float(np.sum(outputs**2 * np.exp(-z * z / 2))) * step / math.sqrt(math.tau)
    if not 0 < power < math.inf:
        raise ValueError(f"activation {activation!r} has no gain: E[f(z)²] is {power}.")
    return power**-0.5
