"""The public names that work on whole models."""

from jaxinit import schemes
from jaxinit._display.plot import plot
from jaxinit._frameworks.known import register_layer
from jaxinit._init.describe import Description, describe
from jaxinit._init.init import init
from jaxinit._init.reinit import reinit
from jaxinit._init.with_init import with_init
from jaxinit._parameters.parameter import Parameter
from jaxinit._rules.rules import Preset, Rule, Scheme, keep, register_scheme
from jaxinit._signal.calibrate import calibrate
from jaxinit._signal.diagnose import diagnose
from jaxinit._signal.problem import Problem
from jaxinit._signal.report import Report
from jaxinit._signal.rows import LayerStats

__all__ = [
    "Description", "LayerStats", "Parameter", "Preset", "Problem", "Report", "Rule", "Scheme",
    "calibrate", "describe", "diagnose", "init", "keep", "plot", "register_layer",
    "register_scheme", "reinit", "schemes", "with_init",
]  # fmt: skip
