"""`diagnose`: what an initialization does to the signal, layer by layer."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.arguments import is_float, number
from jaxinit._base.types import Leaf, Module, PyTree
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example, Forward
from jaxinit._init.reading import forward_of
from jaxinit._initializers.normal import normal
from jaxinit._jaxpr.walk import type_of
from jaxinit._sampling.program import typed_key
from jaxinit._signal import statistics, verdict
from jaxinit._signal.activations import activations
from jaxinit._signal.graph import Graph, Weight, graph_of, rows_in
from jaxinit._signal.layers import Layer, Marks, label, layers_of
from jaxinit._signal.measure import Measurement, measure
from jaxinit._signal.report import Report
from jaxinit._signal.rows import LayerStats, row_of
from jaxinit._signal.trace import Trace, traced


def diagnose(
    model: Module,
    /,
    *inputs: object,
    variables: PyTree = None,
    forward: Forward | None = None,
    key: Array | None = None,
    loss: Callable[[PyTree], Array] | None = None,
    limit: float = 1000.0,
    **kwargs: object,
) -> Report:
    """Measure each layer's weights, output and gradient, and name where the signal first fails.

    It compiles one forward and backward pass, sees inside scan, remat and jit, and changes nothing.

    Args:
        model: A linen module, an nnx model, or any pytree of weights.
        *inputs: A batch of real inputs.
        variables: For linen, its variables.
        forward: The call to measure, such as `lambda model: jax.vmap(model)(x)`, in place of
            `inputs`. For linen it gets the variables.
        key: The key of the random cotangent, and of a linen module's dropout.
        loss: A function from the model's output to a scalar. Left out, the gradients are those
            of a standard normal cotangent.
        limit: The factor by which a signal must shrink or grow to count as vanishing or
            exploding.
        **kwargs: For the model's call, such as `train=True`.

    Returns:
        A `Report`, which prints its verdict and a table.

    Raises:
        ValueError: If no layer could be observed.

    Examples:
        >>> import flax.linen as nn
        >>> net = nn.Sequential([nn.Dense(64, kernel_init=jaxinit.normal(0.01)) for _ in range(4)])
        >>> x = jax.random.normal(jax.random.key(0), (32, 64))
        >>> print(jaxinit.diagnose(net, x, variables=net.init(jax.random.key(1), x)).problem)
        The forward signal (activations) vanishes at layers_2.
        Its output's root mean square is 0.0005..., where the model's scale is 1.
        Use larger kernels, such as he_normal before a ReLU, or jaxinit.calibrate.
    """
    if (limit := number("limit", limit)) <= 1:
        raise ValueError(f"limit must be more than 1, got {limit}.")
    given, example, marks = (
        adapter_for(model).existing(model, variables),
        Example(inputs, kwargs),
        Marks(),
    )
    forward, modules = forward_of(given, forward, None), set[str]()

    def objective(arrays: dict[int, Leaf], root: Array) -> list[Array]:
        # Folded in, so that an input drawn with the same key is not also the cotangent.
        model_key, loss_key = jax.random.split(jax.random.fold_in(root, 0xD1A6))
        output, paths = given.watched(arrays, model_key, example, forward, marks)
        modules.update(map(label, paths))
        leaves = [leaf for leaf in jax.tree.leaves(output) if is_float(leaf) and leaf.size]
        value = _random_projection(leaves, loss_key) if loss is None else loss(output)
        if not is_float(value) or value.shape:
            raise ValueError(f"loss must return one floating-point number, got {value!r}.")
        return [value, *leaves]

    trace = traced(given, example, jax.random.key(0) if key is None else typed_key(key), objective)
    layers, sizes = layers_of(trace, marks), _input_sizes(trace, example)
    flow, returns = (graph_of(trace, layers, sizes, gradients=each) for each in (False, True))
    if not flow.calls:
        raise ValueError(
            "diagnose observed no layer. The call must use the model's parameters, outside cond, "
            "while_loop, shard_map and custom derivatives; forward= must use its argument."
        )
    following, trained = activations(trace.jaxpr, layers), _trained(returns)
    first, last = measure(trace, layers, following, trained)

    def rows_of(measured: Measurement) -> list[LayerStats]:
        return [row_of(call, measured, following.get(call.layer)) for call in flow.calls]

    rows = rows_of(first)
    moved = rows if last is first else rows_of(last)
    lengths = [(1, *type_of(atom).shape)[-1] for atom in trace.jaxpr.outvars]
    outputs = [(float(m), float(s), n) for (m, s), n in zip(first.outputs, lengths, strict=True)]
    case = verdict.Case(rows, moved, flow, returns, outputs, list(sizes.values()), limit)
    problems = (
        verdict.forward_problem(case),
        verdict.stuck_zero(case, last, trace.parameters, trained) or verdict.backward_problem(case),
    )
    unobserved = _unobserved(trace, list(layers.values()), modules)
    stds = tuple(std for _, std, _ in outputs[1:])
    return Report(tuple(rows), tuple(filter(None, problems)), unobserved, stds)


def _random_projection(leaves: Sequence[Array], key: Array) -> Array:
    keys = jax.random.split(key, len(leaves))
    terms = (x * normal(1.0)(k, x.shape, x.dtype) for x, k in zip(leaves, keys, strict=True))
    return sum((term.real.astype(np.float32).sum() for term in terms), jnp.float32(0))


def _input_sizes(trace: Trace, example: Example) -> dict[int, float]:
    """The root mean square of each floating-point input, by its position among the arguments."""
    given = jax.tree.leaves((example.inputs, dict(example.kwargs)))
    counts = {x.size for x in given if is_float(x)}  # a mask that the model makes has another
    return {
        position: math.hypot(*statistics.moments(x).tolist())
        for position, x in enumerate(trace.arguments[: trace.closed_over])
        if is_float(x) and (x.size in counts if given else x.size > 1)
    }


def _trained(returns: Graph) -> set[int]:
    """The indices of the parameters to which the program leads a gradient."""
    calls = returns.ancestors(rows_in(returns.results[0]))
    sources = returns.results[0].union(*(returns.calls[row].sources for row in calls))
    return {source.leaf for source in sources if isinstance(source, Weight)}


def _unobserved(trace: Trace, layers: Sequence[Layer], modules: set[str]) -> tuple[str, ...]:
    seen = {p.index for layer in layers for p in layer.parameters}
    homes = {p.path: p.path.rpartition("/")[0] or "(model)" for p in trace.parameters}
    covered = {homes[p.path] for p in trace.parameters if p.index in seen}
    # With no modules to go by, every matrix should be a layer's.
    missing = modules or {
        p.path
        for p in trace.parameters
        if p.index not in seen and (p.is_unread_matrix or p.role in ("kernel", "embedding"))
    }
    return tuple(sorted(missing - covered - {layer.name for layer in layers}))
