"""What the layers of BigDL, PyTorch and Keras start with."""

import math

from jaxinit._base.arguments import flag
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.bilinear import bilinear_filler as filler_kernel
from jaxinit._initializers.compose import AcrossGates, blocks
from jaxinit._initializers.constant import constant, ones, zeros
from jaxinit._initializers.named_scaling import xavier_uniform
from jaxinit._initializers.normal import normal
from jaxinit._initializers.orthogonal import orthogonal
from jaxinit._initializers.uniform import UniformSum, uniform
from jaxinit._initializers.variance import fan_in_uniform
from jaxinit._parameters.parameter import KERNELS, Parameter
from jaxinit._rules.rules import Chooser, register_scheme
from jaxinit.schemes._tables import CONVS, PLAIN_NORMS, WEIGHTED, Layer, Table, by_role, sizes


def _over_inputs(p: Parameter, layer: Layer) -> NamedInitializer:
    area, inputs, _ = sizes(p)
    return fan_in_uniform(fan_in=area * inputs or 1)


def _glorot(fan_in: float, fan_out: float) -> NamedInitializer:
    return xavier_uniform(fan_in=fan_in or 1, fan_out=fan_out or 1)


def _bigdl_cell_bias(p: Parameter, layer: Layer) -> NamedInitializer:
    if len(p.layer_gates) != 1:
        return _over_inputs(p, layer)
    # BigDL's RnnCell adds a bias on each side.
    return NamedInitializer(UniformSum(*(sizes(q)[1] ** -0.5 for q in layer if q.role != "bias")))


_BIGDL: Table = {
    ("recurrent", "bias"): _bigdl_cell_bias,
    (WEIGHTED, (*KERNELS, "bias")): _over_inputs,
    ("embed", "embedding"): normal(1.0),
    ("prelu", "negative_slope"): constant(0.25),
    ("norm", "scale"): lambda p, _: uniform(1.0) if p.variant == "batch_norm" else ones,
    ("norm", "bias"): zeros,
}


@register_scheme("bigdl_default", "Default")
def bigdl_default() -> Chooser:
    """BigDL's "Default": kernels and biases U(1/√(K·I)), embeddings N(1), PReLU 0.25.

    BatchNorm's scale is uniform on [0, 1).

    U(a) is uniform on ±a, and N(s) is a normal of std s. K is the kernel's area, I and O are the
    input and output channels, and g is the groups.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.Dense(4), jnp.ones(16)
        >>> jaxinit.describe(layer, x, scheme="Default")["bias"].initializer
        fan_in_uniform(fan_in=16)
    """
    return by_role(_BIGDL)


@register_scheme("xavier")
def xavier() -> Chooser:
    """BigDL's "Xavier": kernels U(√(6/(K·I + K·O))) and biases 0; the rest as "Default".

    U(a) is uniform on ±a, and N(s) is a normal of std s. K is the kernel's area, I and O are the
    input and output channels, and g is the groups.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.Dense(4), jnp.ones(16)
        >>> jaxinit.describe(layer, x, scheme="Xavier")["kernel"].initializer
        xavier_uniform(fan_in=16, fan_out=4)

    Reference: [Glorot and Bengio, 2010](https://proceedings.mlr.press/v9/glorot10a.html).
    """

    def kernel(p: Parameter, _: Layer) -> NamedInitializer:
        area, inputs, outputs = sizes(p)
        return _glorot(area * inputs, area * outputs)

    return by_role({(WEIGHTED, KERNELS): kernel, (WEIGHTED, "bias"): zeros}, _BIGDL)


@register_scheme("bilinear_filler", layer="conv_transpose")
def bilinear_filler() -> Chooser:
    """BigDL's "BilinearFiller" on transposed convolutions, with bias 0; the rest as "Default".

    The layer gives BigDL's output with or without `transpose_kernel`.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.ConvTranspose(2, (4,), 2), jnp.ones((1, 8, 2))
        >>> jaxinit.describe(layer, x, scheme="BilinearFiller")["kernel"].initializer
        bilinear_filler(mirror=True)
    """
    upsampling: Table = {
        ("conv_transpose", "kernel"): lambda p, _: filler_kernel(mirror=not p.layout.mirrored),
        ("conv_transpose", "bias"): zeros,
    }
    return by_role(upsampling, _BIGDL)


def torch_weighted(p: Parameter, _: Layer) -> NamedInitializer:
    area, inputs, outputs = sizes(p)
    # PyTorch reads the fan-in from the second axis, where a transposed layer has its outputs.
    channels = outputs if p.layer == "conv_transpose" else inputs
    return fan_in_uniform(fan_in=area * channels // p.groups or 1)


def _torch_attention(p: Parameter, layer: Layer) -> NamedInitializer:
    if p.part == "out":
        return torch_weighted(p, layer)
    projections = [sizes(q) for q in layer if q.role == "kernel" and q.part != "out"]
    _, inputs, outputs = sizes(p)
    if all(other == inputs for _, other, _ in projections):  # PyTorch then fuses the three
        outputs = sum(width for _, _, width in projections)
    return _glorot(inputs, outputs)


def _torch_cell(p: Parameter, layer: Layer) -> NamedInitializer:
    if p.variant == "conv_lstm":  # PyTorch has none; it is written as convolutions
        return torch_weighted(p, layer)
    hidden = sizes(p)[2]
    one, both = (
        fan_in_uniform(fan_in=hidden),
        NamedInitializer(UniformSum(hidden**-0.5, hidden**-0.5)),
    )
    if p.role != "bias":
        return one
    # PyTorch adds a bias on each side, but a GRU's two n biases are not a plain sum.
    doubled = {gate for q in layer if q.role == "bias" and q is not p for gate in q.gates}
    apart = doubled | {"n"} if p.variant == "gru" else doubled
    inits = [one if gate in apart else both for gate in p.gates]
    return inits[0] if len(set(inits)) == 1 else blocks(inits)


@register_scheme("pytorch")
def pytorch() -> Chooser:
    """What PyTorch's layers start with: kernels and biases U(1/√(K·I/g)), embeddings N(1).

    Attention, recurrent cells, norms and PReLU follow PyTorch too.

    U(a) is uniform on ±a, and N(s) is a normal of std s. K is the kernel's area, I and O are the
    input and output channels, and g is the groups.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.Dense(4), jnp.ones(16)
        >>> jaxinit.describe(layer, x, scheme="pytorch")["bias"].initializer
        fan_in_uniform(fan_in=16)
    """
    return by_role(
        {
            (("dense", *CONVS), ("kernel", "bias")): torch_weighted,
            ("attention", "kernel"): _torch_attention,
            ("attention", "bias"): zeros,
            ("recurrent", (*KERNELS, "bias")): _torch_cell,
            ("embed", "embedding"): normal(1.0),
            ("prelu", "negative_slope"): constant(0.25),
        },
        PLAIN_NORMS,
    )


@register_scheme("keras")
def keras(depthwise: bool | None = None) -> Chooser:
    """What Keras 3's layers start with: Glorot uniform kernels, biases 0, embeddings U(0.05).

    Recurrent kernels are orthogonal, and an LSTM's forget bias is 1.

    Args:
        depthwise: Whether a convolution with one input to a group stands for `DepthwiseConv`
            or for a grouped `Conv`. Needed only where they differ: with several outputs to a group.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.Dense(4), jnp.ones(16)
        >>> jaxinit.describe(layer, x, scheme="keras")["kernel"].initializer
        xavier_uniform(fan_in=16, fan_out=4)
    """
    depthwise = None if depthwise is None else flag("depthwise", depthwise)

    def kernel(p: Parameter, _: Layer) -> NamedInitializer:
        area, inputs, outputs = sizes(p)
        if (
            p.layer == "dense" and p.source == "known"
        ):  # to Keras, every axis of an einsum's result is an output
            outputs *= math.prod(p.layer_shape[axis] for axis in p.layout.batch_axis)
        if 1 < p.groups == inputs < outputs:
            if depthwise is None:
                raise ValueError(
                    f"{p} could be Keras's DepthwiseConv or a grouped Conv, which start "
                    "differently. Pass schemes.keras(depthwise=True) or depthwise=False."
                )
            if depthwise:
                return _glorot(area * inputs, area * outputs // inputs)
        return _glorot(area * inputs // p.groups, area * outputs * (len(p.layer_gates) or 1))

    def cell_bias(p: Parameter, _: Layer) -> NamedInitializer:
        # The convolutional cell adds the forget gate's 1 itself.
        if "f" not in p.gates or p.variant != "lstm":
            return zeros
        return ones if p.gates == ("f",) else blocks([ones if g == "f" else zeros for g in p.gates])

    return by_role(
        {
            ("recurrent", "recurrent_kernel"): NamedInitializer(AcrossGates(orthogonal())),
            ("recurrent", "bias"): cell_bias,
            (WEIGHTED, "kernel"): kernel,
            (WEIGHTED, "bias"): zeros,
            ("embed", "embedding"): uniform(minval=-0.05, maxval=0.05),
            ("prelu", "negative_slope"): zeros,
        },
        PLAIN_NORMS,
    )
