"""How each of Flax's layers uses its parameters, in linen and nnx alike."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from jaxinit._base.arguments import for_each_axis, integers, several
from jaxinit._base.layout import Layout
from jaxinit._base.types import LayerKind, Module, Shape
from jaxinit._parameters.parameter import Parameter, Variant

Reader: TypeAlias = Callable[[Module], Mapping[str, Layout]]


def is_flaxs(definition: object) -> bool:
    return getattr(definition, "__module__", "").startswith("flax.")


def _flax_class(layer: Module, known: Collection[str]) -> str | None:
    """The name of the layer's nearest Flax class among `known`. By name, so nnx is not imported."""
    for cls in type(layer).__mro__:
        if cls.__name__ in known and is_flaxs(cls):
            return cls.__name__
    return None


def layer_entry(layer: Module) -> tuple[LayerKind, Reader]:
    return _LAYERS[_flax_class(layer, _LAYERS) or ""]


def _dense(_: Module) -> dict[str, Layout]:
    return {"kernel": Layout("kernel", in_axis=0, out_axis=1), "bias": Layout("bias", out_axis=0)}


def _dense_general(layer: Module) -> dict[str, Layout]:
    linen = hasattr(layer, "batch_dims")
    batch = len(integers("batch_dims", layer.batch_dims) if linen else layer.batch_axis)
    inputs = len(integers("axis", layer.axis))
    outputs = len(integers("features", layer.features if linen else layer.out_features))
    bias = Layout("bias", out_axis=range(-outputs, 0), batch_axis=range(batch), flattened=True)
    kernel = dataclasses.replace(bias, role="kernel", in_axis=tuple(range(batch, batch + inputs)))
    return {"kernel": kernel, "bias": bias}


def _einsum(layer: Module) -> dict[str, Layout]:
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


def _spatial(layer: Module, name: str) -> tuple[int, ...]:
    sizes, values = integers("kernel_size", layer.kernel_size), getattr(layer, name)
    return for_each_axis(name, integers(name, 1 if values is None else values), len(sizes))


def _conv(layer: Module) -> dict[str, Layout]:
    kernel = Layout(
        "kernel",
        in_axis=-2,
        out_axis=-1,
        groups=layer.feature_group_count,
        stride=_spatial(layer, "strides"),
        input_dilation=_spatial(layer, "input_dilation"),
        kernel_dilation=_spatial(layer, "kernel_dilation"),
    )
    return {"kernel": kernel, "bias": Layout("bias", out_axis=-1)}


def _conv_local(layer: Module) -> dict[str, Layout]:
    sizes, shared = _spatial(layer, "kernel_size"), _conv(layer)
    return {
        name: dataclasses.replace(
            layout, batch_axis=tuple(range(len(sizes))), taps=math.prod(sizes)
        )
        for name, layout in shared.items()
    }


def _conv_transpose(layer: Module) -> dict[str, Layout]:
    swapped, strides = bool(layer.transpose_kernel), _spatial(layer, "strides")
    # These pad by size + stride − 2 in all, so unevenly if that is odd.
    uneven = isinstance(layer.padding, str) and layer.padding.upper() in ("SAME", "CIRCULAR")
    sizes = zip(_spatial(layer, "kernel_size"), strides, strict=True)
    kernel = Layout(
        "kernel",
        in_axis=-1 if swapped else -2,
        out_axis=-2 if swapped else -1,
        input_dilation=strides,
        kernel_dilation=_spatial(layer, "kernel_dilation"),
        mirrored=swapped,
        centred=not (uneven and any((size + stride) % 2 for size, stride in sizes)),
    )
    return {"kernel": kernel, "bias": Layout("bias", out_axis=-1)}


def _embed(layer: Module) -> dict[str, Layout]:
    width = layer.features
    return {"embedding": Layout("embedding", in_axis=0, out_axis=1, fan_in=width, fan_out=width)}


def _norm(_: Module) -> dict[str, Layout]:
    return {"scale": Layout("scale"), "bias": Layout("bias")}


def _lora(_: Module) -> dict[str, Layout]:
    return {
        "lora_a": Layout("lora_a", in_axis=0, out_axis=1),
        "lora_b": Layout("lora_b", in_axis=0, out_axis=1),
    }


_NORMS = ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")
_LAYERS: dict[str, tuple[LayerKind, Reader]] = {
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


def parts_of(layer: Module) -> Mapping[str, Part]:
    """The parts of an attention layer or a recurrent cell by name. Other layers have none."""
    return _COMPOSITES.get(_flax_class(layer, _COMPOSITES) or "", {})


def with_its_kernel(scale: Parameter, by_path: Mapping[str, Parameter]) -> Parameter:
    """Point a `WeightNorm`'s scale, which is named after the parameter that it scales, at that."""
    if not hasattr(scale.module, "feature_axes"):
        return scale
    around = scale.layer_path.split("/") if scale.layer_path else []
    name = scale.path.split("/")[len(around) :]
    name = ["layer_instance", *name[1:]] if name[0] == "scales" else name[:-1]
    paths = ("/".join([*around[:depth], *name]) for depth in range(len(around), -1, -1))
    if (kernel := next(filter(None, map(by_path.get, paths)), None)) is None:
        return scale
    stack = kernel.stacks[0]
    own = [axis for axis in range(len(kernel.shape)) if axis not in stack]
    kept = sorted({own[axis] for axis in several(scale.module.feature_axes)})
    for position, axis in zip(scale.stacks[0] or range(len(stack)), stack, strict=True):
        kept.insert(position, axis)
    return dataclasses.replace(scale, normalizes=(kernel.path, tuple(kept)))


_VARIANTS: dict[str, Variant] = {
    "BatchNorm": "batch_norm",
    "LSTMCell": "lstm",
    "OptimizedLSTMCell": "lstm",
    "ConvLSTMCell": "conv_lstm",
    "GRUCell": "gru",
}


def variant_of(classes: Sequence[type]) -> Variant:
    """The sort of norm or cell that the innermost of these classes names."""
    names = (cls.__name__ for around in reversed(classes) for cls in around.__mro__)
    return next((_VARIANTS[name] for name in names if name in _VARIANTS), "")


def _with_bias(kernel: Shape, bias: Shape) -> dict[str, Shape]:
    return {"kernel": kernel, "bias": bias}


def _conv_transpose_shapes(m: Module) -> dict[str, Shape]:
    channels = (m.in_features, m.out_features)[:: -1 if m.transpose_kernel else 1]
    return _with_bias((*m.kernel_size, *channels), (m.out_features,))


def _linear_general(m: Module) -> dict[str, Shape]:
    batch = tuple(m.batch_axis.values())
    return _with_bias((*batch, *m.in_features, *m.out_features), (*batch, *m.out_features))


def _norm_shapes(features: int) -> dict[str, Shape]:
    return {"scale": (features,), "bias": (features,)}


# A stack made by nnx.vmap keeps the single layer's attributes, and they give its shapes.
_LAYER_SHAPES: dict[str, Callable[[Module], dict[str, Shape]]] = {
    "Linear": lambda m: _with_bias((m.in_features, m.out_features), (m.out_features,)),
    "LinearGeneral": _linear_general,
    "Einsum": lambda m: _with_bias(m.kernel_shape, m.bias_shape),
    "Conv": lambda m: _with_bias(
        (*m.kernel_size, m.in_features // m.feature_group_count, m.out_features), (m.out_features,)
    ),
    "ConvTranspose": _conv_transpose_shapes,
    "Embed": lambda m: {"embedding": (m.num_embeddings, m.features)},
    "PReLU": lambda m: {"negative_slope": ()},
    "LoRA": lambda m: {
        "lora_a": (m.in_features, m.lora_a.get_raw_value().shape[-1]),
        "lora_b": (m.lora_a.get_raw_value().shape[-1], m.out_features),
    },
    "GroupNorm": lambda m: _norm_shapes(m.num_groups * m.group_size),
    **dict.fromkeys(
        ("BatchNorm", "LayerNorm", "RMSNorm", "InstanceNorm"),
        lambda m: _norm_shapes(m.num_features),
    ),
}


def nnx_layer_shape(module: Module, name: str) -> Shape | None:
    cls = _flax_class(module, _LAYER_SHAPES)
    shape = _LAYER_SHAPES[cls](module).get(name) if cls else None
    return None if shape is None else tuple(shape)
