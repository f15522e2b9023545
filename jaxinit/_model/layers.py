"""How each kind of layer uses its parameters, for linen and nnx alike."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxinit._initializers.arguments import Axes, choice, for_each_axis, integer, integers
from jaxinit._sampling.bits import Shape

ROLES = (
    "kernel", "recurrent_kernel", "bias", "scale", "embedding", "negative_slope", "lora_a",
    "lora_b", "other",
)  # fmt: skip
KINDS = [
    "dense", "conv", "conv_transpose", "embed", "attention", "recurrent", "norm", "prelu", "lora",
    "weight_norm", "custom",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a layer uses one parameter; see `register_layer`.

    Axes are those of one layer's parameter. Any axis that is not named is a receptive field. A bias
    takes its fans from the layer's kernel.

    Attributes:
        role: "kernel", "recurrent_kernel", "bias", "scale", "embedding", "negative_slope",
            "lora_a", "lora_b" or "other".
        in_axis: The axis or axes of the inputs.
        out_axis: Those of the outputs.
        batch_axis: Those along which independent matrices lie.
        shape: Its shape in a single layer. In nnx, this is how a stack of layers is told apart.
        gates: How many gates are fused along the last axis.
        groups: A convolution's groups.
        stride: A convolution's strides, one for each spatial axis.
        input_dilation: Its input dilation, which is a transposed convolution's stride.
        taps: The area of a receptive field that is folded into `in_axis`.
        flattened: Whether the layer hands its initializer (inputs, outputs) as two axes.
        mirrored: Whether a transposed convolution reads the kernel back to front.
        fan_in: The fan-in, where the axes do not give it.
        fan_out: The fan-out, likewise.
    """

    role: str
    _: dataclasses.KW_ONLY
    in_axis: Axes = ()
    out_axis: Axes = ()
    batch_axis: Axes = ()
    shape: Shape | None = None
    gates: int = 1
    groups: int = 1
    stride: Axes = (1,)
    input_dilation: Axes = (1,)
    taps: int = 1
    flattened: bool = False
    mirrored: bool = False
    fan_in: float | None = None
    fan_out: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "role", choice("role", self.role, ROLES))
        object.__setattr__(self, "gates", integer("gates", self.gates, 1))


Reader = Callable[[Any], Mapping[str, Layout]]
_Reader = TypeVar("_Reader", bound=Reader)
_USER_LAYERS: dict[type, tuple[str, Reader]] = {}


def register_layer(layer: type, kind: str) -> Callable[[_Reader], _Reader]:
    """Teach jaxinit a linen or nnx layer class, and its subclasses.

    It decorates a function from a layer to `{parameter name: Layout}`.

    Args:
        layer: The class.
        kind: A kind that presets know, such as "dense", or a new one for your own rules.

    Example:
        >>> import flax.linen as nn
        >>> class OutputsFirst(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return x @ self.param("w", jaxinit.zeros, (4, x.shape[-1])).T
        >>> @jaxinit.register_layer(OutputsFirst, "dense")
        ... def _(layer):
        ...     return {"w": jaxinit.Layout("kernel", in_axis=1, out_axis=0)}
        >>> jaxinit.describe(OutputsFirst(), jnp.ones(9))["w"].fan_in
        9
    """
    if not isinstance(layer, type) or not isinstance(kind, str):
        raise TypeError(f"register_layer needs a class and a kind, got {layer!r} and {kind!r}.")
    try:
        kind = choice("layer", kind, KINDS)
    except ValueError:
        KINDS.append(kind)

    def decorate(reader: _Reader) -> _Reader:
        _USER_LAYERS[layer] = kind, reader
        return reader

    return decorate


def flax_class(layer: Any, known: Mapping[str, Any]) -> str | None:
    """The name of the layer's nearest Flax class among `known`. By name, so nnx is not imported."""
    for cls in type(layer).__mro__:
        if cls.__name__ in known and cls.__module__.startswith("flax."):
            return cls.__name__
    return None


def read_layer(layer: Any) -> tuple[str, Mapping[str, Layout]]:
    """Return a layer's kind, and the layouts of the parameters that it may have."""
    taught = (_USER_LAYERS[cls] for cls in type(layer).__mro__ if cls in _USER_LAYERS)
    kind, reader = next(taught, None) or _FLAX_LAYERS[flax_class(layer, _FLAX_LAYERS) or ""]
    return kind, reader(layer)


def _dense(_: Any) -> dict[str, Layout]:
    return {"kernel": Layout("kernel", in_axis=0, out_axis=1), "bias": Layout("bias", out_axis=0)}


def _dense_general(layer: Any) -> dict[str, Layout]:
    linen = hasattr(layer, "batch_dims")
    batch = len(integers("batch_dims", layer.batch_dims) if linen else layer.batch_axis)
    inputs = len(integers("axis", layer.axis))
    outputs = len(integers("features", layer.features if linen else layer.out_features))
    bias = Layout("bias", out_axis=range(-outputs, 0), batch_axis=range(batch), flattened=True)
    kernel = dataclasses.replace(bias, role="kernel", in_axis=range(batch, batch + inputs))
    return {"kernel": kernel, "bias": bias}


def _einsum(layer: Any) -> dict[str, Layout]:
    operands, result = layer.einsum_str.replace(" ", "").split("->")
    given, kernel = operands.split(",")
    rank = len(layer.shape if hasattr(layer, "shape") else layer.kernel_shape)
    kernel = kernel.replace("...", "." * (rank - len(kernel.replace("...", ""))))
    layouts = {"kernel": Layout("kernel"), "bias": Layout("bias")}
    # An input axis that is summed on its own adds to the fan-in by a size that only a call knows.
    if set(given) <= set(kernel + result + "."):
        layouts["kernel"] = Layout(
            "kernel",
            in_axis=[i for i, label in enumerate(kernel) if label not in result],
            out_axis=[i for i, label in enumerate(kernel) if label in set(result) - set(given)],
            batch_axis=[i for i, label in enumerate(kernel) if label in set(result) & set(given)],
        )
    return layouts


def _spatial(layer: Any, name: str) -> tuple[int, ...]:
    sizes, values = integers("kernel_size", layer.kernel_size), getattr(layer, name)
    return for_each_axis(name, integers(name, 1 if values is None else values), len(sizes))


def _conv(layer: Any) -> dict[str, Layout]:
    kernel = Layout(
        "kernel",
        in_axis=-2,
        out_axis=-1,
        groups=layer.feature_group_count,
        stride=_spatial(layer, "strides"),
        input_dilation=_spatial(layer, "input_dilation"),
    )
    return {"kernel": kernel, "bias": Layout("bias", out_axis=-1)}


def _conv_local(layer: Any) -> dict[str, Layout]:
    sizes, shared = _spatial(layer, "kernel_size"), _conv(layer)
    return {
        name: dataclasses.replace(layout, batch_axis=range(len(sizes)), taps=math.prod(sizes))
        for name, layout in shared.items()
    }


def _conv_transpose(layer: Any) -> dict[str, Layout]:
    swapped = bool(layer.transpose_kernel)
    kernel = Layout(
        "kernel",
        in_axis=-1 if swapped else -2,
        out_axis=-2 if swapped else -1,
        input_dilation=_spatial(layer, "strides"),
        mirrored=swapped,
    )
    return {"kernel": kernel, "bias": Layout("bias", out_axis=-1)}


def _embed(layer: Any) -> dict[str, Layout]:
    width = layer.features
    return {"embedding": Layout("embedding", in_axis=0, out_axis=1, fan_in=width, fan_out=width)}


def _norm(_: Any) -> dict[str, Layout]:
    return {"scale": Layout("scale"), "bias": Layout("bias")}


def _lora(_: Any) -> dict[str, Layout]:
    return {name: Layout(name, in_axis=0, out_axis=1) for name in ("lora_a", "lora_b")}


_NORMS = ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")
_FLAX_LAYERS: dict[str, tuple[str, Reader]] = {
    "": ("custom", lambda _: {}),
    **dict.fromkeys(("Dense", "DenseParams", "Linear"), ("dense", _dense)),
    **dict.fromkeys(("DenseGeneral", "LinearGeneral"), ("dense", _dense_general)),
    **dict.fromkeys(_NORMS, ("norm", _norm)),
    "Einsum": ("dense", _einsum),
    "Conv": ("conv", _conv),
    "ConvLocal": ("conv", _conv_local),
    "ConvTranspose": ("conv_transpose", _conv_transpose),
    "Embed": ("embed", _embed),
    "PReLU": ("prelu", lambda _: {"negative_slope": Layout("negative_slope")}),
    "LoRA": ("lora", _lora),
    # Its scales are named after the parameters that they scale.
    "WeightNorm": ("weight_norm", lambda _: {"*": Layout("scale")}),
}


@dataclasses.dataclass(frozen=True)
class Part:
    """The place of a dense layer or a convolution inside attention or a recurrent cell."""

    kind: str
    name: str
    recurrent: bool = False
    gates: tuple[str, ...] = ()
    layer_gates: tuple[str, ...] = ()


def _cell(gates: str, *fused: str) -> dict[str, Part]:
    """A cell's parts: one for each side and gate, or the two of `fused`, input side first."""
    every = tuple(gates)
    names: dict[str, tuple[bool, tuple[str, ...]]]
    names = {side + gate: (side == "h", (gate,)) for side in "ih" for gate in gates}
    names |= {name: (i % 2 == 1, every) for i, name in enumerate(fused)}
    if "if" in names:
        names["if_"] = names["if"]
    return {name: Part("recurrent", name, *where, every) for name, where in names.items()}


_PROJECTIONS = {name: Part("attention", name) for name in ("query", "key", "value", "out")}
_COMPOSITES = {
    "MultiHeadAttention": _PROJECTIONS,
    "MultiHeadDotProductAttention": _PROJECTIONS,
    "LSTMCell": _cell("ifgo"),
    "OptimizedLSTMCell": _cell("ifgo", "dense_i", "dense_h"),
    "ConvLSTMCell": _cell("igfo", "ih", "hh"),
    "GRUCell": _cell("rzn", "dense_i", "dense_h"),
    "MGUCell": _cell("fn"),
    "SimpleCell": _cell("s", "i", "h", "dense_i", "dense_h"),
}


def parts_of(layer: Any) -> Mapping[str, Part]:
    """The parts of an attention layer or a recurrent cell by name. Other layers have none."""
    return _COMPOSITES.get(flax_class(layer, _COMPOSITES) or "", {})
