"""The parameters of the same models in nnx, whose constructors run no forward pass."""

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.linen_networks import EFFICIENTNET_B0

NORMAL = nnx.initializers.normal(0.02)


def resnet50(rngs, **options):
    def unit(inputs, outputs, size):
        conv = nnx.Conv(inputs, outputs, (size, size), use_bias=False, rngs=rngs, **options)
        return [conv, nnx.BatchNorm(outputs, rngs=rngs)]

    layers, inputs = unit(3, 64, 7), 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            width = 64 << stage
            layers += unit(inputs, width, 1) + unit(width, width, 3) + unit(width, 4 * width, 1)
            layers += [] if block else unit(inputs, 4 * width, 1)
            inputs = 4 * width
    return nnx.List([*layers, nnx.Linear(2048, 1000, rngs=rngs, **options)])


def efficientnet(rngs):
    def unit(inputs, outputs, size=1, groups=1):
        options = {"feature_group_count": groups, "use_bias": False, "rngs": rngs}
        return [
            nnx.Conv(inputs, outputs, (size, size), **options),
            nnx.BatchNorm(outputs, rngs=rngs),
        ]

    layers, inputs = unit(3, 32, 3), 32
    for expansion, size, _, outputs, count in EFFICIENTNET_B0:
        for _ in range(count):
            wide = inputs * expansion
            layers += (unit(inputs, wide) if expansion > 1 else []) + unit(wide, wide, size, wide)
            layers += [
                nnx.Conv(i, o, (1, 1), rngs=rngs)
                for i, o in ((wide, inputs // 4), (inputs // 4, wide))
            ]
            layers += unit(wide, outputs)
            inputs = outputs
    return nnx.List([*layers, *unit(320, 1280), nnx.Linear(1280, 1000, rngs=rngs)])


def all_shapes_differ(rngs, **options):
    return nnx.List([nnx.Linear(n, n + 8, rngs=rngs, **options) for n in range(64, 384, 8)])


def block(width, rngs, **options):
    return nnx.Dict(
        norms=nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)]),
        attention=nnx.MultiHeadAttention(width // 64, width, decode=False, rngs=rngs, **options),
        up=nnx.Linear(width, 4 * width, rngs=rngs, **options),
        down=nnx.Linear(4 * width, width, rngs=rngs, **options),
    )


def vit(rngs):
    return nnx.Dict(
        patches=nnx.Conv(3, 768, (16, 16), 16, rngs=rngs),
        token=nnx.Param(jnp.zeros((1, 1, 768))),
        pos_embed=nnx.Param(NORMAL(rngs.params(), (1, 197, 768))),
        blocks=nnx.List([block(768, rngs) for _ in range(12)]),
        norm=nnx.LayerNorm(768, rngs=rngs),
        head=nnx.Linear(768, 1000, rngs=rngs),
    )


def gpt(rngs, depth=12, width=768, scan=False):
    if scan:
        stack = nnx.vmap(lambda key: block(width, nnx.Rngs(key), kernel_init=NORMAL))
        blocks = stack(jax.random.split(rngs.params(), depth))
    else:
        blocks = nnx.List([block(width, rngs, kernel_init=NORMAL) for _ in range(depth)])
    return nnx.Dict(
        words=nnx.Embed(50257, width, embedding_init=NORMAL, rngs=rngs),
        positions=nnx.Embed(1024, width, embedding_init=NORMAL, rngs=rngs),
        blocks=blocks,
        norm=nnx.LayerNorm(width, rngs=rngs),
    )


def unet(rngs):
    def double(inputs, width):
        convs = [nnx.Conv(i, width, (3, 3), rngs=rngs) for i in (inputs, width)]
        return convs + [nnx.GroupNorm(width, rngs=rngs) for _ in convs]

    layers = double(3, 64)
    for width in (64, 128, 256, 512):
        up = nnx.ConvTranspose(2 * width, width, (2, 2), 2, rngs=rngs)
        layers += [*double(width, 2 * width), up, *double(2 * width, width)]
    return nnx.List([*layers, nnx.Conv(64, 2, (1, 1), rngs=rngs)])


def lstm(rngs):
    cells = [nnx.OptimizedLSTMCell(512, 512, rngs=rngs) for _ in range(2)]
    return nnx.List([nnx.Embed(10_000, 512, rngs=rngs), *cells, nnx.Linear(512, 10_000, rngs=rngs)])


NETWORKS = {
    "ResNet-50": resnet50,
    "ViT-B": vit,
    "GPT-2 small": gpt,
    "U-Net": unet,
    "EfficientNet-B0": efficientnet,
    "LSTM": lstm,
    "48 layers": lambda rngs: gpt(rngs, 48, 256),
    "48 layers, scanned": lambda rngs: gpt(rngs, 48, 256, scan=True),
}
