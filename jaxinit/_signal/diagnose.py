"""`diagnose`: what an initialization does to the signal, layer by layer."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinit._base.arguments import is_float, number
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example
from jaxinit._initializers.normal import normal
from jaxinit._sampling.program import typed_key
from jaxinit._signal import marks
from jaxinit._signal.measure import measure
from jaxinit._signal.report import Report
from jaxinit._signal.verdict import find_problems


def diagnose(
    model: Any,
    /,
    *inputs: Any,
    variables: Any = None,
    key: Any = None,
    loss: Callable[[Any], Any] | None = None,
    limit: float = 1000.0,
    **kwargs: Any,
) -> Report:
    """Measure each layer's weights, output and gradient, and name where the signal first fails.

    It runs one jitted forward and backward pass, sees inside scan, remat and jit, and changes
    nothing.

    Args:
        model: A linen module or an nnx model.
        inputs: A batch of real inputs.
        variables: For linen, its variables.
        key: The key of the random cotangent, and of a linen module's dropout.
        loss: A function from the model's output to a scalar. Left out, the gradients are those
            of a standard normal cotangent.
        limit: The factor by which a signal must shrink or grow to count as vanishing or
            exploding. Activations are compared with the inputs, by root mean square; gradients
            with the last layer's, by norm.
        kwargs: For the model's call, such as `train=True`.

    Example:
        >>> import flax.linen as nn
        >>> net = nn.Sequential([nn.Dense(64, kernel_init=jaxinit.normal(0.01)) for _ in range(4)])
        >>> x = jax.random.normal(jax.random.key(0), (32, 64))
        >>> print(jaxinit.diagnose(net, x, variables=net.init(jax.random.key(1), x)).problem)
        The forward signal (activations) vanishes at layers_2.
    """
    if (limit := number("limit", limit)) <= 1:
        raise ValueError(f"limit must be more than 1, got {limit}.")
    given = adapter_for(model).existing(model, variables)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(inputs)):
        raise TypeError("diagnose needs real inputs, got a jax.ShapeDtypeStruct.")
    root = jax.random.key(0) if key is None else typed_key(key)
    layers: set[str] = set()

    arrays = {i: x for i, x in enumerate(given.leaves) if isinstance(x, jax.Array | np.ndarray)}

    def objective(root: Any, arrays: dict[int, Any]) -> Any:
        # Folded in, so that an input drawn with the same key is not also the cotangent.
        model_key, loss_key = jax.random.split(jax.random.fold_in(root, 0xD1A6))
        output, paths = given.watched(arrays, model_key, Example(inputs, kwargs), marks.mark)
        layers.update(map(marks.label, paths))
        value = _random_projection(output, loss_key) if loss is None else loss(output)
        if not is_float(value) or value.shape:
            raise ValueError(f"loss must return one floating-point number, got {value!r}.")
        return value

    try:
        closed = jax.make_jaxpr(objective)(root, arrays)
    except jax.errors.ConcretizationTypeError:  # as in `float(jnp.linspace(...)[i])`
        closed = jax.make_jaxpr(jax.ensure_compile_time_eval()(objective))(root, arrays)
    rows, seen = measure(closed, root, *arrays.values())
    problems = find_problems(rows, _input_size(inputs), limit)
    return Report(tuple(rows), tuple(problems), tuple(sorted(layers - seen)))


def _random_projection(output: Any, key: Any) -> Any:
    leaves = [leaf for leaf in jax.tree.leaves(output) if is_float(leaf)]
    keys = jax.random.split(key, len(leaves))
    terms = (
        leaf * normal(1.0)(k, leaf.shape, leaf.dtype) for leaf, k in zip(leaves, keys, strict=True)
    )
    return sum((term.real.astype(np.float32).sum() for term in terms), jnp.float32(0))


@jax.jit
def _root_mean_square(x: Any) -> Any:
    return jnp.sqrt(jnp.mean(jnp.abs(x).astype(np.float32) ** 2))


def _input_size(inputs: Any) -> float:
    """The root mean square of the first floating-point input, or 1."""
    for leaf in jax.tree.leaves(inputs):
        if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact):
            size = float(_root_mean_square(leaf))
            return size if 0 < size < math.inf else 1.0
    return 1.0
