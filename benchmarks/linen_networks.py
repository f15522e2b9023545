"""Ordinary linen models, with Flax's and JAX's own initializers."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        def unit(x, width, size, stride=1):
            return nn.BatchNorm(False)(nn.Conv(width, (size, size), stride, use_bias=False)(x))

        x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, count in enumerate((3, 4, 6, 3)):
            for block in range(count):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(unit(nn.relu(unit(x, width, 1)), width, 3, stride))
                x = nn.relu(unit(y, 4 * width, 1) + (x if block else unit(x, 4 * width, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


# Expansion, kernel size, stride, outputs and blocks of each stage (Tan and Le, 2019).
EFFICIENTNET_B0 = [
    (1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 5, 2, 40, 2), (6, 3, 2, 80, 3), (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4), (6, 3, 1, 320, 1),
]  # fmt: skip


class EfficientNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def unit(x, width, size=1, stride=1, groups=1):
            conv = nn.Conv(width, (size, size), stride, feature_group_count=groups, use_bias=False)
            return nn.BatchNorm(False)(conv(x))

        x = nn.silu(unit(x, 32, 3, 2))
        for expansion, size, stride, outputs, count in EFFICIENTNET_B0:
            for block in range(count):
                inputs, wide = x.shape[-1], x.shape[-1] * expansion
                y = nn.silu(unit(x, wide)) if expansion > 1 else x
                y = nn.silu(unit(y, wide, size, 1 if block else stride, wide))
                squeezed = nn.silu(nn.Conv(inputs // 4, (1, 1))(y.mean((1, 2), keepdims=True)))
                y = unit(y * nn.sigmoid(nn.Conv(wide, (1, 1))(squeezed)), outputs)
                x = x + y if block else y
        return nn.Dense(1000)(nn.silu(unit(x, 1280)).mean((1, 2)))


class Block(nn.Module):
    causal: bool
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x, _=None):
        width, types = x.shape[-1], {"param_dtype": self.dtype}
        options = types | ({"kernel_init": nn.initializers.normal(0.02)} if self.causal else {})
        mask = nn.make_causal_mask(x[..., 0]) if self.causal else None
        x = x + nn.MultiHeadAttention(width // 64, **options)(nn.LayerNorm(**types)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, **options)(nn.LayerNorm(**types)(x)))
        return x + nn.Dense(width, **options)(hidden), None


class ViT(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(768, (16, 16), 16)(x).reshape(len(x), -1, 768)
        token = self.param("cls", nn.initializers.zeros, (1, 1, 768))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x = x + self.param("pos_embed", nn.initializers.normal(0.02), (1, 197, 768))
        for _ in range(12):
            x, _ = Block(False)(x)
        return nn.Dense(1000)(nn.LayerNorm()(x)[:, 0])


class GPT(nn.Module):
    depth: int = 12
    width: int = 768
    scan: bool = False
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, tokens):
        options = {"embedding_init": nn.initializers.normal(0.02), "param_dtype": self.dtype}
        words = nn.Embed(50257, self.width, **options)
        x = words(tokens) + nn.Embed(1024, self.width, **options)(jnp.arange(tokens.shape[1]))
        if self.scan:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, **axes, length=self.depth)(True, self.dtype)(x, None)
        else:
            for _ in range(self.depth):
                x, _ = Block(True, self.dtype)(x)
        return words.attend(nn.LayerNorm(param_dtype=self.dtype)(x))


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def double(x, width):
            for _ in range(2):
                x = nn.relu(nn.GroupNorm()(nn.Conv(width, (3, 3))(x)))
            return x

        skips = []
        for width in (64, 128, 256, 512):
            skips.append(double(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = double(x, 1024)
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), 2)(x)
            x = double(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(2, (1, 1))(x)


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(10_000, 512)(tokens)
        for _ in range(2):
            x = nn.RNN(nn.OptimizedLSTMCell(512))(x)
        return nn.Dense(10_000)(x)


IMAGE, TOKENS = np.ones((1, 224, 224, 3), "f4"), np.ones((1, 128), "i4")
NETWORKS = {
    "ResNet-50": (ResNet50(), IMAGE),
    "ViT-B": (ViT(), IMAGE),
    "GPT-2 small": (GPT(), TOKENS),
    "U-Net": (UNet(), IMAGE[:, :64, :64]),
    "EfficientNet-B0": (EfficientNet(), IMAGE),
    "LSTM": (LSTM(), TOKENS),
    "48 layers": (GPT(48, 256), TOKENS),
    "48 layers, scanned": (GPT(48, 256, scan=True), TOKENS),
    "7B, bfloat16": (GPT(34, 4096, dtype=jnp.bfloat16), TOKENS),
}
