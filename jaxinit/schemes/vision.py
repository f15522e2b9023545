"""Recipes for models of images and other signals."""

import math
from collections.abc import Sequence

from jaxinit._base.arguments import literal, positive
from jaxinit._base.types import Globs, Units
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.bilinear import bilinear as bilinear_kernel
from jaxinit._initializers.constant import zeros
from jaxinit._initializers.normal import normal, trunc_normal
from jaxinit._initializers.variance import siren as siren_kernel
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.globs import globs
from jaxinit._rules.rules import Choices, Chooser, register_scheme
from jaxinit.schemes._tables import (
    CONVS,
    PLAIN_NORMS,
    PROJECTIONS,
    Layer,
    by_role,
    named,
    of_kind,
    position_embeddings,
    sizes,
)
from jaxinit.schemes.frameworks import torch_weighted


@register_scheme("vit")
def vit(
    std: float = 0.02, units: Units = "std", position_embedding: Globs | None = None
) -> Chooser:
    """Dense and attention kernels, and position embeddings, N(std) cut at ±2; biases 0.

    Norms are 1 and 0. The patch convolution and the class token keep their own values.

    Args:
        std: The standard deviation before the cut.
        units: "std" cuts at ±2σ. "absolute" cuts at the values ±2, as timm does.
        position_embedding: Their paths, unless they are named like "pos_embed" or
            "position_embedding".
    """
    init = trunc_normal(std=std, units=literal("units", units, Units))
    given = globs("position_embedding", position_embedding)
    table = by_role({(PROJECTIONS, "kernel"): init, (PROJECTIONS, "bias"): zeros}, PLAIN_NORMS)
    return lambda parameters: {
        **table(parameters),
        **{p.path: init for p in position_embeddings(parameters, given)},
    }


@register_scheme("resnet")
def resnet(zero_scale: Globs | None = None) -> Chooser:
    """Convolution kernels N(√(2/(K·O))), norms 1 and 0, dense layers as PyTorch.

    Args:
        zero_scale: The paths of each block's last norm, such as "*/BatchNorm_2", to start at 0.
    """
    patterns = globs("zero_scale", zero_scale)

    def kernel(p: Parameter, layer: Layer) -> NamedInitializer:
        area, _, outputs = sizes(p)
        return normal(math.sqrt(2 / (area * outputs or 1)))

    table = by_role(
        {("conv", "kernel"): kernel, ("dense", ("kernel", "bias")): torch_weighted}, PLAIN_NORMS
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
            (CONVS, "kernel"): normal(std),
            ("norm", "scale"): lambda p, _: scale if p.variant == "batch_norm" else None,
            ("norm", "bias"): lambda p, _: zeros if p.variant == "batch_norm" else None,
        }
    )


@register_scheme("siren")
def siren(first: Globs | None = None, omega: float = 30.0) -> Chooser:
    """The first dense kernel U(1/I), the others U(√(6/I)/omega), and biases U(1/√I).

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
        return {
            **by_role({("dense", "bias"): torch_weighted})(parameters),
            **{p.path: siren_kernel(omega, first=p.path in firsts) for p in kernels},
        }

    return choose


@register_scheme("bilinear", layer="conv_transpose")
def bilinear() -> Chooser:
    """Make each transposed convolution interpolate linearly at its stride, with bias 0."""
    return by_role(
        {("conv_transpose", "kernel"): bilinear_kernel(), ("conv_transpose", "bias"): zeros}
    )
