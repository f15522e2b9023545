"""Presets: each framework's and each model family's initialization, as a scheme.

Pass one by name, as in `scheme="vit"`, or call it to give options, as in `schemes.vit(std=0.01)`.
In the formulas, U(a) is uniform on ±a, N(s) is a normal of std s, K is the kernel's area, I and O
are the input and output channels, g is the groups, and H is a cell's hidden size.
"""

from collections.abc import Mapping
from typing import Any

from jaxinit._rules.rules import PRESETS, Preset
from jaxinit.schemes._mup import mup, mup_learning_rate
from jaxinit.schemes._pretrained import pretrained
from jaxinit.schemes.frameworks import bigdl_default, bilinear_filler, keras, pytorch, xavier
from jaxinit.schemes.language import gpt2, neox
from jaxinit.schemes.vision import bilinear, dcgan, fixup, resnet, siren, vit

__all__ = [
    "bigdl_default", "bilinear", "bilinear_filler", "dcgan", "fixup", "get", "gpt2", "keras", "mup",
    "mup_learning_rate", "names", "neox", "pretrained", "pytorch", "resnet", "siren", "vit",
    "xavier",
]  # fmt: skip


def get(name: str | Mapping[str, Any], /, **options: object) -> Preset:
    """Make a preset from its name and options, or from a `to_config()` dict.

    Args:
        name: A registered name, in any letter case, or a dict `{"name": ..., **options}`.
        **options: The preset's arguments. They may be as YAML delivers them, and win over a dict's.

    Returns:
        The preset.

    Examples:
        >>> jaxinit.schemes.get("ViT", std="1e-2")
        vit(std=0.01)
    """
    return PRESETS.get(name, options)


def names() -> list[str]:
    """Return every name that `schemes.get` and `scheme=` know, sorted.

    Returns:
        A list of names.

    Examples:
        >>> "pytorch" in jaxinit.schemes.names()
        True
    """
    return PRESETS.names()
