"""Presets: each framework's and each model family's initialization, as a scheme.

Pass one by name, as in `scheme="vit"`, or call it to give options, as in `schemes.vit(std=0.01)`.
In the formulas, U(a) is uniform on ±a, N(s) is a normal of std s, K is the kernel's area, I and O
are the input and output channels, g is the groups, and H is a cell's hidden size.
"""

import math
from collections.abc import Sequence

from jaxinit._initializers.arguments import choice, flag, integer, integers, non_negative, positive
from jaxinit._initializers.base import Initializer
from jaxinit._initializers.bilinear import bilinear as bilinear_kernel
from jaxinit._initializers.bilinear import bilinear_filler as filler_kernel
from jaxinit._initializers.compose import blocks
from jaxinit._initializers.constant import constant, ones, zeros
from jaxinit._initializers.normal import normal, trunc_normal
from jaxinit._initializers.orthogonal import orthogonal
from jaxinit._initializers.uniform import UniformSum, uniform
from jaxinit._initializers.variance import fan_in_uniform, xavier_uniform
from jaxinit._initializers.variance import siren as siren_kernel
from jaxinit._model.core import AcrossGates
from jaxinit._model.parameters import Parameter
from jaxinit._model.rules import (
    Choices,
    Chooser,
    Globs,
    NoMatchError,
    globs,
    matches,
    nearest,
    register_scheme,
)
from jaxinit._model.tables import Entry, Layer, Table, by_role, inside, named, of_kind, sizes

__all__ = [
    "bigdl_default", "bilinear", "bilinear_filler", "dcgan", "gpt2", "keras", "pytorch", "resnet",
    "siren", "vit", "xavier",
]  # fmt: skip

_CONVS = "conv conv_transpose"
_WEIGHTED = f"dense attention recurrent {_CONVS}"
_KERNELS = "kernel recurrent_kernel"
_PLAIN_NORMS: Table = {("norm", "scale"): ones, ("norm", "bias"): zeros}


def _over_inputs(p: Parameter, layer: Layer) -> Initializer:
    area, inputs, _ = sizes(p)
    return fan_in_uniform(fan_in=area * inputs or 1)


def _glorot(fan_in: float, fan_out: float) -> Initializer:
    return xavier_uniform(fan_in=fan_in or 1, fan_out=fan_out or 1)


def _bigdl_cell_bias(p: Parameter, layer: Layer) -> Initializer:
    if len(p.layer_gates) != 1:
        return _over_inputs(p, layer)
    # BigDL's RnnCell adds a bias on each side.
    return UniformSum(*(sizes(q)[1] ** -0.5 for q in layer if q.role != "bias"))


_BIGDL: Table = {
    ("recurrent", "bias"): _bigdl_cell_bias,
    (_WEIGHTED, f"{_KERNELS} bias"): _over_inputs,
    ("embed", "embedding"): normal(1.0),
    ("prelu", "negative_slope"): constant(0.25),
    ("norm", "scale"): lambda p, _: uniform(1.0) if inside(p, "BatchNorm") else ones,
    ("norm", "bias"): zeros,
}


@register_scheme("bigdl_default", "Default")
def bigdl_default() -> Chooser:
    """BigDL's "Default": kernels and biases U(1/√(K·I)), embeddings N(1), PReLU 0.25.

    BatchNorm's scale is uniform on [0, 1).
    """
    return by_role(_BIGDL)


@register_scheme("xavier")
def xavier() -> Chooser:
    """BigDL's "Xavier": kernels U(√(6/(K·I + K·O))) and biases 0; the rest as "Default"."""

    def kernel(p: Parameter, _: Layer) -> Initializer:
        area, inputs, outputs = sizes(p)
        return _glorot(area * inputs, area * outputs)

    return by_role({(_WEIGHTED, _KERNELS): kernel, (_WEIGHTED, "bias"): zeros}, _BIGDL)


def _upsampling(name: str, kernel: Entry, *rest: Table) -> Chooser:
    table = by_role(
        {("conv_transpose", "kernel"): kernel, ("conv_transpose", "bias"): zeros}, *rest
    )

    def choose(parameters: Sequence[Parameter]) -> Choices:
        if not of_kind(parameters, "conv_transpose", "kernel"):
            raise NoMatchError(
                f"The scheme {name!r} needs a ConvTranspose, but found {nearest((), parameters)}."
            )
        return table(parameters)

    return choose


@register_scheme("bilinear_filler")
def bilinear_filler() -> Chooser:
    """BigDL's "BilinearFiller" on transposed convolutions, with bias 0; the rest as "Default".

    The layer gives BigDL's output with or without `transpose_kernel`.
    """
    return _upsampling(
        "BilinearFiller", lambda p, _: filler_kernel(mirror=not p.geometry.mirrored), _BIGDL
    )


@register_scheme("bilinear")
def bilinear() -> Chooser:
    """Make each transposed convolution interpolate linearly at its stride, with bias 0."""

    def kernel(p: Parameter, _: Layer) -> Initializer:
        dilation = getattr(p.module, "kernel_dilation", None) or 1
        if set(integers("kernel_dilation", dilation)) != {1}:
            raise ValueError(f"{p.path}: a dilated kernel cannot interpolate, got {dilation}.")
        return bilinear_kernel()

    return _upsampling("bilinear", kernel)


def _torch_weighted(p: Parameter, _: Layer) -> Initializer:
    area, inputs, outputs = sizes(p)
    # PyTorch reads the fan-in from the second axis, where a transposed layer has its outputs.
    channels = outputs if p.layer == "conv_transpose" else inputs
    return fan_in_uniform(fan_in=area * channels // p.groups or 1)


def _torch_attention(p: Parameter, layer: Layer) -> Initializer:
    if p.part == "out":
        return _torch_weighted(p, layer)
    projections = [sizes(q) for q in layer if q.role == "kernel" and q.part != "out"]
    _, inputs, outputs = sizes(p)
    if all(other == inputs for _, other, _ in projections):  # PyTorch then fuses the three
        outputs = sum(width for _, _, width in projections)
    return _glorot(inputs, outputs)


def _torch_cell(p: Parameter, layer: Layer) -> Initializer:
    if inside(p, "ConvLSTMCell"):  # PyTorch has none; it is written as convolutions
        return _torch_weighted(p, layer)
    hidden = sizes(p)[2]
    one, both = fan_in_uniform(fan_in=hidden), UniformSum(hidden**-0.5, hidden**-0.5)
    if p.role != "bias":
        return one
    # PyTorch adds a bias on each side, but a GRU's two n biases are not a plain sum.
    doubled = {gate for q in layer if q.role == "bias" and q is not p for gate in q.gates}
    apart = doubled | {"n"} if inside(p, "GRUCell") else doubled
    inits = [one if gate in apart else both for gate in p.gates]
    return inits[0] if len(set(inits)) == 1 else blocks(inits)


@register_scheme("pytorch")
def pytorch() -> Chooser:
    """What PyTorch's layers start with: kernels and biases U(1/√(K·I/g)), and so on."""
    return by_role(
        {
            (f"dense {_CONVS}", "kernel bias"): _torch_weighted,
            ("attention", "kernel"): _torch_attention,
            ("attention", "bias"): zeros,
            ("recurrent", f"{_KERNELS} bias"): _torch_cell,
            ("embed", "embedding"): normal(1.0),
            ("prelu", "negative_slope"): constant(0.25),
        },
        _PLAIN_NORMS,
    )


@register_scheme("keras")
def keras(depthwise: bool | None = None) -> Chooser:
    """What Keras 3's layers start with: Glorot uniform kernels, biases 0, and so on.

    Args:
        depthwise: Whether a convolution with one input to a group stands for `DepthwiseConv`
            or for a grouped `Conv`. Needed only where they differ: with several outputs to a group.
    """
    depthwise = None if depthwise is None else flag("depthwise", depthwise)

    def kernel(p: Parameter, _: Layer) -> Initializer:
        area, inputs, outputs = sizes(p)
        if 1 < p.groups == inputs < outputs:
            if depthwise is None:
                raise ValueError(
                    f"{p.path} could be Keras's DepthwiseConv or a grouped Conv, which start "
                    "differently. Pass schemes.keras(depthwise=True) or depthwise=False."
                )
            if depthwise:
                return _glorot(area * inputs, area * outputs // inputs)
        return _glorot(area * inputs // p.groups, area * outputs * (len(p.layer_gates) or 1))

    def cell_bias(p: Parameter, _: Layer) -> Initializer:
        # Flax's ConvLSTMCell adds the forget gate's 1 itself.
        if "f" not in p.gates or not inside(p, "LSTMCell", "OptimizedLSTMCell"):
            return zeros
        return ones if p.gates == ("f",) else blocks([ones if g == "f" else zeros for g in p.gates])

    return by_role(
        {
            ("recurrent", "recurrent_kernel"): AcrossGates(orthogonal()),
            ("recurrent", "bias"): cell_bias,
            (_WEIGHTED, "kernel"): kernel,
            (_WEIGHTED, "bias"): zeros,
            ("embed", "embedding"): uniform(minval=-0.05, maxval=0.05),
            ("prelu", "negative_slope"): zeros,
        },
        _PLAIN_NORMS,
    )


_POSITION_EMBEDDINGS = ("*pos_emb*", "*posemb*", "*position*emb*", "*pos_enc*", "wpe*", "*/wpe*")


def _position_embeddings(
    parameters: Sequence[Parameter], given: tuple[str, ...]
) -> list[Parameter]:
    tables = [p for p in parameters if p.role in ("embedding", "other")]
    if given:
        return named("position_embedding", given, tables)
    return [p for p in tables if matches(p.path.lower(), _POSITION_EMBEDDINGS)]


@register_scheme("vit")
def vit(std: float = 0.02, units: str = "std", position_embedding: Globs | None = None) -> Chooser:
    """Dense and attention kernels, and position embeddings, N(std) cut at ±2; biases 0.

    Norms are 1 and 0. The patch convolution and the class token keep their own values.

    Args:
        std: The standard deviation before the cut.
        units: "std" cuts at ±2σ. "absolute" cuts at the values ±2, as timm does.
        position_embedding: Their paths, unless they are named like "pos_embed" or
            "position_embedding".
    """
    init = trunc_normal(std=std, units=choice("units", units, ("std", "absolute")))
    given = globs("position_embedding", position_embedding)
    table = by_role(
        {("dense attention", "kernel"): init, ("dense attention", "bias"): zeros}, _PLAIN_NORMS
    )
    return lambda parameters: {
        **table(parameters),
        **{p.path: init for p in _position_embeddings(parameters, given)},
    }


@register_scheme("gpt2")
def gpt2(residual: Globs | None = None, depth: int | None = None, std: float = 0.02) -> Chooser:
    """Kernels and embeddings N(std), biases 0; residual projections N(std/√(2L)) for L blocks.

    Args:
        residual: The paths of the dense layers that write to the residual stream, such as
            "*/mlp/proj". The output projections of Flax's attention layers count without it.
        depth: L. Left out, it is half the number of residual projections.
        std: The standard deviation.
    """
    patterns, std = globs("residual", residual), non_negative("std", std)
    depth = None if depth is None else integer("depth", depth, 1)
    init = normal(std)
    weights = {("dense attention embed", "kernel embedding"): init}
    table = by_role(weights, {("dense attention", "bias"): zeros}, _PLAIN_NORMS)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        kernels = of_kind(parameters, "dense attention", "kernel")
        if not patterns:
            raise ValueError(
                "gpt2 cannot tell which dense layers write to the residual stream. Pass "
                f"schemes.gpt2(residual=glob), choosing among {nearest(('proj',), kernels)}, ..."
            )
        given = named("residual", patterns, kernels)
        outputs = {p.index: p for p in (*given, *(p for p in kernels if p.part == "out"))}
        count = sum(p.copies for p in outputs.values())
        # Each block has as many attention projections as others, if it uses Flax's attention.
        attention = sum(p.copies for p in outputs.values() if p.layer == "attention")
        if depth is None and (count % 2 or attention not in (0, count // 2)):
            raise ValueError(
                f"gpt2 found {count} residual projections, {attention} of them in attention, which "
                "is not two for each block. Check residual=, or pass depth=."
            )
        small = normal(std / math.sqrt(2 * depth if depth else count))
        return {
            **table(parameters),
            **{p.path: init for p in _position_embeddings(parameters, ())},
            **{p.path: small for p in kernels if p.index in outputs},
        }

    return choose


@register_scheme("resnet")
def resnet(zero_scale: Globs | None = None) -> Chooser:
    """Convolution kernels N(√(2/(K·O))), norms 1 and 0, dense layers as PyTorch.

    Args:
        zero_scale: The paths of each block's last norm, such as "*/BatchNorm_2", to start at 0.
    """
    patterns = globs("zero_scale", zero_scale)

    def kernel(p: Parameter, layer: Layer) -> Initializer:
        area, _, outputs = sizes(p)
        return normal(math.sqrt(2 / (area * outputs or 1)))

    table = by_role(
        {("conv", "kernel"): kernel, ("dense", "kernel bias"): _torch_weighted}, _PLAIN_NORMS
    )
    return lambda parameters: {
        **table(parameters),
        **{
            p.path: zeros
            for p in named("zero_scale", patterns, of_kind(parameters, "norm", "scale"))
        },
    }


@register_scheme("dcgan")
def dcgan(std: float = 0.02) -> Chooser:
    """Convolution kernels N(std); BatchNorm scales of mean 1 and that std, and biases 0."""
    scale = normal(std, mean=1.0)
    return by_role(
        {
            (_CONVS, "kernel"): normal(std),
            ("norm", "scale"): lambda p, _: scale if inside(p, "BatchNorm") else None,
            ("norm", "bias"): lambda p, _: zeros if inside(p, "BatchNorm") else None,
        }
    )


@register_scheme("siren")
def siren(first: Globs | None = None, omega: float = 30.0) -> Chooser:
    """The first dense kernel U(1/I), and the others U(√(6/I)/omega).

    Args:
        first: The path of the layer that reads the coordinates. Needed if there are several.
        omega: The frequency factor of the sines.
    """
    patterns, omega = globs("first", first), positive("omega", omega)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        kernels = of_kind(parameters, "dense", "kernel")
        if not patterns and len(kernels) != 1:
            raise ValueError(
                "siren cannot tell which dense layer is first. Pass schemes.siren(first=path), "
                f"choosing among {nearest((), kernels)}."
            )
        firsts = {p.path for p in (named("first", patterns, kernels) or kernels)}
        return {p.path: siren_kernel(omega, first=p.path in firsts) for p in kernels}

    return choose
