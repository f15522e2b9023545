"""The types that several parts, or users, name."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from jax.sharding import PartitionSpec, Sharding

Shape: TypeAlias = tuple[int, ...]
Path: TypeAlias = tuple[str, ...]
Axes: TypeAlias = int | Sequence[int]
Globs: TypeAlias = str | Sequence[str]
Placement: TypeAlias = Sharding | PartitionSpec | None

PyTree: TypeAlias = Any
Number: TypeAlias = Any  # once checked: a float, a read-only NumPy array or a tracer
Leaf: TypeAlias = Any  # an array, or something with a shape and a dtype that stands for one
Module: TypeAlias = Any  # a layer or a model of any framework

Role: TypeAlias = Literal[
    "kernel", "recurrent_kernel", "bias", "scale", "embedding", "position", "negative_slope",
    "lora_a", "lora_b", "other",
]  # fmt: skip
"""What a parameter is to its layer."""
LayerKind: TypeAlias = Literal[
    "dense", "conv", "conv_transpose", "embed", "attention", "recurrent", "norm", "prelu", "lora",
    "weight_norm", "custom",
]  # fmt: skip
"""The kinds of layer that rules and presets know."""
FanMode: TypeAlias = Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]
"""The fan that a variance is divided by: either one, their mean, or their geometric mean."""
Distribution: TypeAlias = Literal["truncated_normal", "normal", "uniform"]
"""The distribution of a draw whose variance is given."""
Units: TypeAlias = Literal["std", "absolute"]
"""Whether the bounds of a truncation count standard deviations, or are plain values."""
