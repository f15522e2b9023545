"""Each kind of layer in linen and in nnx, with an input for it."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxinit
from tests.helpers import KEY, nnx, params_of


@dataclasses.dataclass
class Layer:
    """A linen class and an nnx class by name, with the arguments that make them the same layer."""

    linen: str
    nnx: str | None
    linen_args: tuple
    nnx_args: tuple
    inputs: tuple = dataclasses.field(repr=False)
    options: dict = dataclasses.field(default_factory=dict)
    nnx_options: dict = dataclasses.field(default_factory=dict)

    def _repr_pretty_(self, printer, _):  # or Hypothesis would print the inputs
        printer.text(repr(self))

    def make(self, api, wrap: Callable = lambda cls: cls, key=0):
        if api == "linen":
            return wrap(getattr(nn, self.linen))(*self.linen_args, **self.options)
        rngs = {} if self.nnx == "PReLU" else {"rngs": nnx.Rngs(key)}
        cls = wrap(getattr(nnx, self.nnx))
        return cls(*self.nnx_args, **self.options, **self.nnx_options, **rngs)

    def describe(self, api, **options):
        return jaxinit.describe(self.make(api), *(self.inputs if api == "linen" else ()), **options)

    def under(self, api, scheme):
        """The parameters that a scheme gives, and the layer as a function with them."""
        if api == "linen":
            module = self.make(api)
            variables = jaxinit.init(module, KEY, *self.inputs, scheme=scheme)
            return params_of(variables), lambda *x: module.apply(variables, *x)
        model = jaxinit.init(lambda key: self.make(api, key=key), KEY, scheme=scheme)
        return params_of(model), model

    def with_init(self, api, scheme):
        layer = self.make(api, lambda cls: jaxinit.with_init(cls, scheme))
        return params_of(jax.jit(layer.init)(KEY, *self.inputs) if api == "linen" else layer)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def dense(i, o, **options):
    return Layer("Dense", "Linear", (o,), (i, o), (noise(64, i),), options)


def general(i, o):
    axis = tuple(range(-len(i), 0))
    return Layer("DenseGeneral", "LinearGeneral", (o,), (i, o), (noise(64, *i),), {"axis": axis})


def einsum(equation, kernel, x):
    inputs = (noise(*x),)
    return Layer("Einsum", "Einsum", (kernel, equation, False), (equation, kernel), inputs)


def conv(i, o, size, name="Conv", side=12, batch=4, **options):
    x = noise(batch, *[side] * len(size), i)
    return Layer(
        name, None if name == "ConvLocal" else name, (o, size), (i, o, size), (x,), options
    )


def embed(count, width):
    return Layer("Embed", "Embed", (count, width), (count, width), (np.arange(3),))


def attention(width, heads, kv_width=None):
    x = noise(2, 5, width)
    inputs = (x,) if kv_width is None else (x, noise(2, 5, kv_width))
    extra = {"decode": False, "in_kv_features": kv_width}
    name = "MultiHeadAttention"
    return Layer(name, name, (heads,), (heads, width), inputs, nnx_options=extra)


def cell(name, i, h):
    state = noise(2, h)
    inputs = ((state, state) if "LSTM" in name else state, noise(2, i))
    return Layer(name, None if name == "MGUCell" else name, (h,), (i, h), inputs)


def conv_lstm(i, h):
    state = noise(1, 4, 4, h)
    return Layer("ConvLSTMCell", None, (h, (3, 3)), (), ((state, state), noise(1, 4, 4, i)))


def norm(name, width):
    options = {"BatchNorm": {"use_running_average": True}, "GroupNorm": {"num_groups": 2}}
    return Layer(name, name, (), (width,), (noise(2, 3, width),), options.get(name, {}))


def prelu():
    return Layer("PReLU", "PReLU", (), (), (noise(3),))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        gain = self.param("gain", nn.initializers.ones, (6,))
        return nn.Dense(6, name="down")(nn.Dense(9, name="up")(x)) * gain, None


def scanned(cls, axis=0, length=4):
    return nn.scan(cls, variable_axes={"params": axis}, split_rngs={"params": True}, length=length)


class Module(nn.Module):
    """A module from a function of (module, x)."""

    body: object

    @nn.compact
    def __call__(self, x, **options):
        return self.body(self, x, **options)


def hugging_face(name, depth=2):
    """One of transformers' Flax modules with a tiny configuration, and its inputs."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": depth, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 256, "vocab_size": 100, "max_position_embeddings": 64}
    config = getattr(transformers, f"{name}Config")(**sizes, image_size=8, patch_size=4)
    head = {"GPT2": "LMHeadModel", "Llama": "ForCausalLM"}.get(name, "Model")
    module = getattr(transformers, f"Flax{name}{head}").module_class(config)
    ids = np.random.default_rng(0).integers(100, size=(4, 8), dtype="i4")
    mask, positions = np.ones_like(ids), np.arange(8, dtype="i4")[None].repeat(4, 0)
    inputs = {"ViT": (noise(4, 8, 8, 3),), "Bert": (ids, mask, 0 * ids, positions)}
    return module, inputs.get(name, (ids, mask, positions))
