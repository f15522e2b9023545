"""Recipes for models of images and other signals."""

import math
from collections.abc import Sequence
from typing import cast

from jaxinit._base.arguments import flag, literal, positive
from jaxinit._base.types import Globs, Units
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.bilinear import bilinear as bilinear_kernel
from jaxinit._initializers.constant import zeros
from jaxinit._initializers.named_scaling import he_normal
from jaxinit._initializers.normal import normal, trunc_normal
from jaxinit._initializers.variance import siren as siren_kernel
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.globs import globs
from jaxinit._rules.rules import Choices, Chooser, register_scheme
from jaxinit.schemes._tables import (
    CONVS,
    PLAIN_NORMS,
    PROJECTIONS,
    WEIGHTED,
    Layer,
    by_role,
    named,
    of_kind,
    position_embeddings,
    residual_kernels,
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

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.Dense(4), jnp.ones(16)
        >>> jaxinit.describe(layer, x, scheme="vit")["kernel"].initializer
        trunc_normal(std=0.02, units='std')

    Reference: [Dosovitskiy et al., 2021](https://arxiv.org/abs/2010.11929).
    """
    init = trunc_normal(std=std, units=literal("units", units, Units))
    given = globs("position_embedding", position_embedding)
    table = by_role({(PROJECTIONS, "kernel"): init, (PROJECTIONS, "bias"): zeros}, PLAIN_NORMS)
    return lambda parameters: {
        **table(parameters),
        **{p.path: init for p in position_embeddings(parameters, given)},
    }


@register_scheme("resnet")
def resnet(zero_scale: bool | Globs | None = None) -> Chooser:
    """torchvision's ResNet: convolutions N(√(2/(K·O))), norms 1 and 0, dense layers as PyTorch.

    Args:
        zero_scale: True to start each residual branch's last norm at 0, or the paths of the norms
            that are to, such as "*/BatchNorm_2".

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> jaxinit.schemes.resnet(zero_scale=True)
        resnet(zero_scale=True)

    Reference: [Goyal et al., 2017](https://arxiv.org/abs/1706.02677), for the zero scale.
    """
    is_flag = isinstance(zero_scale, bool) or str(zero_scale).lower() in ("true", "false")
    finds = is_flag and flag("zero_scale", zero_scale)
    patterns = () if is_flag else globs("zero_scale", cast(Globs, zero_scale))

    def kernel(p: Parameter, layer: Layer) -> NamedInitializer:
        area, _, outputs = sizes(p)
        return normal(math.sqrt(2 / (area * outputs or 1)))

    table = by_role(
        {("conv", "kernel"): kernel, ("dense", ("kernel", "bias")): torch_weighted}, PLAIN_NORMS
    )

    def choose(parameters: Sequence[Parameter]) -> Choices:
        scales = of_kind(parameters, "norm", "scale")
        last = named("zero_scale", patterns, scales)
        if finds:
            ask = "Pass schemes.resnet(zero_scale=glob), or use 'fixup'."
            kernels = residual_kernels("resnet", of_kind(parameters, WEIGHTED, "kernel"), ask)
            last = [p for p in scales if p.residual]
            ended = {p.block for p in last}
            for p in (p for p in kernels if p.block not in ended):
                raise ValueError(f"resnet found no norm after {p}, which ends its branch. {ask}")
        return {**table(parameters), **{p.path: zeros for p in last}}

    return choose


@register_scheme("fixup")
def fixup() -> Chooser:
    """Start a residual network with no norms so that it keeps its signal at any depth.

    Kernels are He's. Each branch's last kernel and the head are 0, and a branch's other kernels are
    multiplied by B^(−1/(2m − 2)), for B branches of m layers. Biases are 0.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> jaxinit.schemes.fixup().to_config()
        {'name': 'fixup'}

    Reference: [Zhang et al., 2019](https://arxiv.org/abs/1901.09321).
    """
    kinds = (*PROJECTIONS, *CONVS)

    def kernel(p: Parameter, _: Layer) -> NamedInitializer:
        if p.residual or p.head:
            return zeros
        layers, branches = p.place.branch_layers, p.place.branches
        return (
            he_normal(gain=math.sqrt(2) * branches ** (-1 / (2 * layers - 2)))
            if layers > 1
            else he_normal()
        )

    def choose(parameters: Sequence[Parameter]) -> Choices:
        residual_kernels(
            "fixup", of_kind(parameters, kinds, "kernel"), "Use Rule('he_normal', role='kernel')."
        )
        return by_role({(kinds, "kernel"): kernel, (kinds, "bias"): zeros}, PLAIN_NORMS)(parameters)

    return choose


@register_scheme("dcgan")
def dcgan(std: float = 0.02) -> Chooser:
    """Convolution kernels N(std); BatchNorm scales of mean 1 and that std, and biases 0.

    Args:
        std: The standard deviation.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.Conv(4, (3,)), jnp.ones((1, 8, 2))
        >>> jaxinit.describe(layer, x, scheme="dcgan")["kernel"].initializer
        normal(stddev=0.02)

    Reference: [Radford et al., 2016](https://arxiv.org/abs/1511.06434).
    """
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
        first: The path of the layer that reads the coordinates. By default it is found.
        omega: The frequency factor of the sines.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.Dense(4), jnp.ones(2)
        >>> jaxinit.describe(layer, x, scheme="siren")["kernel"].initializer
        siren(omega=30.0, first=True)

    Reference: [Sitzmann et al., 2020](https://arxiv.org/abs/2006.09661).
    """
    patterns, omega = globs("first", first), positive("omega", omega)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        kernels = of_kind(parameters, "dense", "kernel")
        found = named("first", patterns, kernels)
        if not patterns:
            found = [p for p in kernels if len(kernels) == 1 or (p.has_place and p.first)]
            if len(found) != 1:
                raise ValueError(
                    "siren cannot tell which dense layer is first. Pass forward=, or "
                    f"schemes.siren(first=path), choosing among {nearest((), found or kernels)}."
                )
        firsts = {p.path for p in found}
        return {
            **by_role({("dense", "bias"): torch_weighted})(parameters),
            **{p.path: siren_kernel(omega, first=p.path in firsts) for p in kernels},
        }

    return choose


@register_scheme("bilinear", layer="conv_transpose")
def bilinear() -> Chooser:
    """Make each transposed convolution interpolate linearly at its stride, with bias 0.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> import flax.linen as nn
        >>> layer, x = nn.ConvTranspose(2, (4,), 2), jnp.ones((1, 8, 2))
        >>> jaxinit.describe(layer, x, scheme="bilinear")["kernel"].initializer
        bilinear()

    Reference: [Long et al., 2015](https://arxiv.org/abs/1411.4038).
    """
    return by_role(
        {("conv_transpose", "kernel"): bilinear_kernel(), ("conv_transpose", "bias"): zeros}
    )
