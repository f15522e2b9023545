"""Weight initializers for JAX and Flax: right in every dtype, aware of the layer, and fast."""

import importlib
from typing import TYPE_CHECKING

from jax.nn.initializers import Initializer

from jaxinit._base.layout import Layout
from jaxinit._base.types import Distribution, FanMode, LayerKind, Role, Units
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.bilinear import bilinear, bilinear_filler, bilinear_upsampling
from jaxinit._initializers.compose import blocks, scaled
from jaxinit._initializers.constant import constant, ones, ones_init, zeros, zeros_init
from jaxinit._initializers.gain import gain
from jaxinit._initializers.icnr import icnr
from jaxinit._initializers.identity import dirac, identity
from jaxinit._initializers.named_scaling import (
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    kaiming_normal,
    kaiming_uniform,
    lecun_normal,
    lecun_uniform,
    xavier_normal,
    xavier_uniform,
)
from jaxinit._initializers.normal import normal, trunc_normal, truncated_normal
from jaxinit._initializers.orthogonal import delta_orthogonal, orthogonal
from jaxinit._initializers.registry import InitializerLike, get, names, register
from jaxinit._initializers.sparse import sparse
from jaxinit._initializers.uniform import log_uniform, uniform
from jaxinit._initializers.variance import fan_in_uniform, siren, variance_scaling

if TYPE_CHECKING:
    from jaxinit import schemes
    from jaxinit._models import (
        Description,
        LayerStats,
        Parameter,
        Preset,
        Problem,
        Report,
        Rule,
        Scheme,
        calibrate,
        describe,
        diagnose,
        init,
        keep,
        plot,
        register_layer,
        register_scheme,
        reinit,
        with_init,
    )
else:

    def __getattr__(name: str) -> object:
        # What works on whole models loads when it is first used, so that the import stays quick.
        if name not in __all__:
            raise AttributeError(f"module 'jaxinit' has no attribute {name!r}")
        models = importlib.import_module("jaxinit._models")
        globals().update({each: getattr(models, each) for each in models.__all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__version__ = "0.2.0"
__all__ = [
    "Description", "Distribution", "FanMode", "Initializer", "InitializerLike", "LayerKind",
    "LayerStats", "Layout", "NamedInitializer", "Parameter", "Preset", "Problem", "Report", "Role",
    "Rule", "Scheme", "Units", "bilinear", "bilinear_filler", "bilinear_upsampling", "blocks",
    "calibrate", "constant", "delta_orthogonal", "describe", "diagnose", "dirac", "fan_in_uniform",
    "gain", "get", "glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "icnr", "identity",
    "init", "kaiming_normal", "kaiming_uniform", "keep", "lecun_normal", "lecun_uniform",
    "log_uniform", "names", "normal", "ones", "ones_init", "orthogonal", "plot", "register",
    "register_layer", "register_scheme", "reinit", "scaled", "schemes", "siren", "sparse",
    "trunc_normal", "truncated_normal", "uniform", "variance_scaling", "with_init", "xavier_normal",
    "xavier_uniform", "zeros", "zeros_init",
]  # fmt: skip
