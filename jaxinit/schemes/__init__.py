"""Presets: each framework's and each model family's initialization, as a scheme.

Pass one by name, as in `scheme="vit"`, or call it to give options, as in `schemes.vit(std=0.01)`.
In the formulas, U(a) is uniform on ±a, N(s) is a normal of std s, K is the kernel's area, I and O
are the input and output channels, g is the groups, and H is a cell's hidden size.
"""

from jaxinit.schemes.frameworks import bigdl_default, bilinear_filler, keras, pytorch, xavier
from jaxinit.schemes.language import gpt2
from jaxinit.schemes.vision import bilinear, dcgan, resnet, siren, vit

__all__ = [
    "bigdl_default", "bilinear", "bilinear_filler", "dcgan", "gpt2", "keras", "pytorch", "resnet",
    "siren", "vit", "xavier",
]  # fmt: skip
