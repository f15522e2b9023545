"""The rows of a report."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jaxinit._parameters.parameter import Parameter
from jaxinit._signal.activations import Activation
from jaxinit._signal.graph import Call
from jaxinit._signal.measure import Measurement, Summary
from jaxinit._signal.statistics import Variety, sample_shape


@dataclasses.dataclass(frozen=True)
class LayerStats:
    """What `diagnose` measured in one call of one layer.

    The shares and variations come from up to 256 evenly spaced units at up to 256 places in the
    batch. The other figures use every entry. A figure that does not apply is None.

    Attributes:
        layer: Its path. Inside a scan, the step follows in brackets.
        weight_std: The std of its kernels, or of its other weights if it has none.
        mean: The mean of its output.
        std: The std of its output.
        grad_mean: The mean of the gradient with respect to its output, or None if the model
            cannot be differentiated.
        grad_std: That gradient's std.
        size: The number of entries in its output.
        dead: The share of its units that the rectifier after it switches off for every input.
        saturated: The share of its outputs in the flat ends of the tanh or sigmoid after it.
        batch_variation: The std of its output across the batch, over its root mean square.
        token_variation: The same across tokens or pixels.
        unit_variation: The same across its units, apart from each unit's own mean.
        weight_grads: The root mean square of each of its parameters' gradients, by path.
        parameters: Its parameters.

    Examples:
        >>> weights = {"w": jnp.eye(2)}
        >>> report = jaxinit.diagnose(weights, forward=lambda p: jnp.array([[3.0, -3.0]]) @ p["w"])
        >>> report.rows[0].layer, report.rows[0].std
        ('w', 3.0)
    """

    layer: str
    weight_std: float | None
    mean: float
    std: float
    grad_mean: float | None
    grad_std: float | None
    size: int
    dead: float | None = None
    saturated: float | None = None
    batch_variation: float | None = None
    token_variation: float | None = None
    unit_variation: float | None = None
    weight_grads: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    parameters: tuple[Parameter, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @property
    def rms(self) -> float:
        """The root mean square of its output."""
        return math.hypot(self.mean, self.std)

    @property
    def grad_norm(self) -> float:
        """The norm of its gradient, which pooling and wide layers spread over more entries."""
        return math.hypot(self.grad_mean or 0, self.grad_std or 0) * math.sqrt(self.size)


def own_part(summary: Summary, call: Call) -> Summary:
    """The entries of a stack that belong to this step of its scans."""
    steps = call.steps[: summary.mean.ndim]
    fits = summary.mean.shape[: len(steps)] == call.layer.loops[: len(steps)]
    return Summary(*(np.ravel(column[steps if fits else ()]).astype(float) for column in summary))


def row_of(call: Call, measured: Measurement, activation: Activation | None) -> LayerStats:
    layer, failure = call.layer, activation and activation.failure
    mean, std = measured.moments[layer][call.steps].tolist()
    backward = measured.gradients[layer][call.steps].tolist() if measured.gradients else [None] * 2
    variety = Variety(*measured.variety[layer][call.steps].tolist())
    lengths = sample_shape(layer.shape, layer.unit_axis)
    batch, tokens, units = (
        spread if length > 1 and math.isfinite(spread) else None
        for spread, length in zip(variety[2:], lengths, strict=True)
    )
    parts = {p.path: own_part(measured.weights[p.index], call) for p in layer.parameters}
    gradients = {path: math.sqrt(np.mean(part.gradient**2)) for path, part in parts.items()}
    return LayerStats(
        call.name,
        _pooled_std([(parts[p.path], math.prod(p.shape)) for p in layer.weights]),
        mean,
        std,
        backward[0],
        backward[1],
        math.prod(layer.shape),
        variety.dead if failure == "dies" else None,
        variety.saturated if failure == "saturates" else None,
        batch,
        tokens,
        units,
        gradients if measured.gradients else {},
        layer.parameters,
    )


def _pooled_std(parts: list[tuple[Summary, int]]) -> float | None:
    sizes = [size for _, size in parts]
    if not any(sizes):
        return None
    with np.errstate(all="ignore"):  # weights may be infinite
        mean = np.average([part.mean.mean() for part, _ in parts], weights=sizes)
        squares = [np.mean(part.std**2 + (part.mean - mean) ** 2) for part, _ in parts]
        return math.sqrt(np.average(squares, weights=sizes))
