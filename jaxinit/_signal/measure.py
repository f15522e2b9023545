"""Run a trace forward and backward, and bring back only statistics."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.types import Leaf, PyTree
from jaxinit._parameters.parameter import Parameter
from jaxinit._signal import statistics
from jaxinit._signal.activations import Activation
from jaxinit._signal.layers import Layer, is_bias
from jaxinit._signal.tapping import Tapping
from jaxinit._signal.trace import Trace


class Summary(NamedTuple):
    """A parameter's statistics, with one entry for each layer of a stack."""

    mean: np.ndarray
    std: np.ndarray
    gradient: np.ndarray

    @property
    def is_zero(self) -> np.ndarray:
        return (self.mean == 0) & (self.std == 0)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One pass. A layer's arrays have an axis for each scan around it.

    Attributes:
        moments: Each layer's mean and std.
        gradients: Those of its gradient, if the model has a reverse mode.
        variety: Each layer's `statistics.Variety`.
        outputs: The mean and std of the loss, and of each of the model's outputs.
        weights: By each parameter's index.
    """

    moments: dict[Layer, np.ndarray]
    gradients: dict[Layer, np.ndarray] | None
    variety: dict[Layer, np.ndarray]
    outputs: list[np.ndarray]
    weights: dict[int, Summary]


@jax.custom_vjp
def _probed(x: Array, probe: Array) -> Array:
    """Return x. The probe's gradient is the mean and std of x's."""
    return x


_probed.defvjp(lambda x, _: (x, None), lambda _, gradient: (gradient, statistics.moments(gradient)))


class _Probing(Tapping[Layer]):
    def __init__(self, layers: Mapping[int, Layer], probes: Mapping[Layer, Array]) -> None:
        def empty(layer: Layer) -> list[Array]:
            shapes = (2,), statistics.sample_shape(layer.shape, layer.unit_axis)
            return [jnp.zeros(layer.loops + shape, np.float32) for shape in shapes]

        super().__init__(layers, {layer: empty(layer) for layer in layers.values() if layer.loops})
        self._probes = probes

    def entries(self, site: Layer) -> Iterable[Hashable]:
        return [site]

    def tap(self, site: Layer, value: Array) -> Array:
        x = lax.stop_gradient(value)
        seen, probe = (
            [statistics.moments(x), statistics.sample(x, site.unit_axis)],
            self._probes[site],
        )
        if self.steps:
            pairs = zip(self.state[site], seen, strict=True)
            seen, probe = [old.at[self.steps].set(new) for old, new in pairs], probe[self.steps]
        self.state[site] = seen
        return _probed(value, probe)


def measure(
    trace: Trace,
    layers: Mapping[int, Layer],
    activations: Mapping[Layer, Activation | None],
    trained: Collection[int],
) -> tuple[Measurement, Measurement]:
    """Measure a trace whose results are a loss and the model's outputs.

    Return the start, and the pass after each zero among the `trained` weights has moved that can.
    """
    order = list(layers.values())
    probes = [np.zeros((*layer.loops, 2), np.float32) for layer in order]
    parameters = {p.index: p for p in trace.parameters}
    weights = {index: trace.arguments[trace.positions[index]] for index in parameters}
    taken = set(trace.positions.values())
    others = {i: x for i, x in enumerate(trace.arguments) if i not in taken}

    def loss(probes: list[Array], weights: dict[int, Array], others: dict[int, Leaf]) -> PyTree:
        probing = _Probing(layers, dict(zip(order, probes, strict=True)))
        given = others | {trace.positions[index]: x for index, x in weights.items()}
        outputs = probing.walk(trace.jaxpr, [given[i] for i in range(len(given))])
        return outputs[0], (
            [probing.state[x] for x in order],
            list(map(statistics.moments, outputs)),
        )

    try:
        traced = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).trace(probes, weights, others)
    except (ValueError, NotImplementedError):  # a while loop or a callback has no reverse mode
        traced = jax.jit(lambda *a: ((None, None), loss(*a)[1])).trace(probes, weights, others)

    def by_stack(arrays: Mapping[int, Array]) -> dict[int, tuple[Array, Array]]:
        return {
            i: statistics.stacked_moments(x, stack=_stack(parameters[i])) for i, x in arrays.items()
        }

    program, own = traced.lower().compile(), by_stack(weights)

    def run() -> tuple[Measurement, dict[int, Array]]:
        (backward, gradients), (seen, outputs) = program(probes, weights, others)
        edges = [(activations.get(layer) or Activation("dies", 0.0)).edge for layer in order]
        variety = [statistics.variety(x, edge) for (_, x), edge in zip(seen, edges, strict=True)]
        columns = jax.device_get([[moments for moments, _ in seen], backward, variety])
        by_layer = [x and dict(zip(order, x, strict=True)) for x in columns]
        outputs, values, slopes = jax.device_get((outputs, own, by_stack(gradients or {})))
        summaries = {i: Summary(x[0], x[1], np.hypot(*slopes.get(i, x))) for i, x in values.items()}
        return Measurement(by_layer[0], by_layer[1], by_layer[2], outputs, summaries), gradients

    last, gradients = run()
    first, zeros = last, np.inf
    while last.gradients is not None:
        movable = {
            i: (last.weights[i].is_zero & (last.weights[i].gradient > 0)).sum()
            for i in trained
            if not is_bias(parameters[i])
        }
        left = sum(last.weights[i].is_zero.sum() for i in movable)
        if not any(movable.values()) or left == zeros:  # a step may be too small for the dtype
            break
        for i in (i for i, count in movable.items() if count):
            is_zero = statistics.is_zero(weights[i], kept=_stack(parameters[i]))
            moved = statistics.stepped(
                weights[i], gradients[i], is_zero, float(parameters[i].fan_in or 1)
            )
            weights[i] = jax.device_put(moved, program.input_shardings[0][1][i])
            own |= by_stack({i: weights[i]})
        (last, gradients), zeros = run(), left
    return first, last


def _stack(p: Parameter) -> tuple[int, ...]:
    return p.stacks[0] if len(p.stacks) == 1 else ()
