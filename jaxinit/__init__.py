"""Weight initializers for JAX and Flax: right in every dtype, aware of the layer, and fast."""

from jax.nn.initializers import Initializer

from jaxinit import schemes
from jaxinit._initializers.bilinear import bilinear, bilinear_filler, bilinear_upsampling
from jaxinit._initializers.compose import blocks, scaled
from jaxinit._initializers.constant import constant, ones, ones_init, zeros, zeros_init
from jaxinit._initializers.gain import gain
from jaxinit._initializers.icnr import icnr
from jaxinit._initializers.identity import dirac, identity
from jaxinit._initializers.normal import normal, trunc_normal, truncated_normal
from jaxinit._initializers.orthogonal import delta_orthogonal, orthogonal
from jaxinit._initializers.registry import get, names, register
from jaxinit._initializers.sparse import sparse
from jaxinit._initializers.uniform import uniform
from jaxinit._initializers.variance import (
    fan_in_uniform,
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    kaiming_normal,
    kaiming_uniform,
    lecun_normal,
    lecun_uniform,
    siren,
    variance_scaling,
    xavier_normal,
    xavier_uniform,
)
from jaxinit._model.init import init
from jaxinit._model.layers import Layout, register_layer
from jaxinit._model.parameters import Parameter
from jaxinit._model.reinit import reinit
from jaxinit._model.rules import Rule, register_scheme
from jaxinit._model.with_init import with_init
from jaxinit._report.describe import describe
from jaxinit._report.diagnose import diagnose
from jaxinit._report.plot import plot
from jaxinit._report.report import Report

__all__ = [
    "Initializer",
    "Layout",
    "Parameter",
    "Report",
    "Rule",
    "bilinear",
    "bilinear_filler",
    "bilinear_upsampling",
    "blocks",
    "constant",
    "delta_orthogonal",
    "describe",
    "diagnose",
    "dirac",
    "fan_in_uniform",
    "gain",
    "get",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "icnr",
    "identity",
    "init",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "names",
    "normal",
    "ones",
    "ones_init",
    "orthogonal",
    "plot",
    "register",
    "register_layer",
    "register_scheme",
    "reinit",
    "scaled",
    "schemes",
    "siren",
    "sparse",
    "trunc_normal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "with_init",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
    "zeros_init",
]
