"""Every registered initializer, with options and a shape that suit it."""

import jaxinit

MATRIX, KERNEL = (16, 24), (4, 8, 8)
# Options and a shape for the names that need other than none and MATRIX.
SPECIAL = {
    "bilinear": ({}, KERNEL),
    "bilinear_filler": ({}, KERNEL),
    "blocks": ({"inits": ["orthogonal", {"name": "normal", "stddev": 0.5}]}, MATRIX),
    "constant": ({"value": 0.75}, MATRIX),
    "delta_orthogonal": ({}, KERNEL),
    "dirac": ({"groups": 2}, KERNEL),
    "icnr": ({"factor": 2}, KERNEL),
    "log_uniform": ({"minval": 0.1, "maxval": 4}, MATRIX),
    "normal": ({"stddev": 0.5, "mean": 1}, MATRIX),
    "scaled": ({"init": "he_uniform", "factor": -2}, MATRIX),
    "siren": ({"omega": 2}, MATRIX),
    "sparse": ({"sparsity": 0.5, "stddev": 0.5}, MATRIX),
    "trunc_normal": ({"a": 1, "b": "inf"}, MATRIX),
    "truncated_normal": ({"stddev": 0.5, "lower": -1}, MATRIX),
    "uniform": ({"scale": 2}, MATRIX),
    "variance_scaling": ({"scale": 3, "mode": "fan_out", "distribution": "normal"}, MATRIX),
}
STRUCTURED = {"blocks", "delta_orthogonal", "icnr", "orthogonal", "sparse"}
NAMES = jaxinit.names()


def make(name):
    options, shape = SPECIAL.get(name, ({}, MATRIX))
    return jaxinit.get(name, **options), shape
