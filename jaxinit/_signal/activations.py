"""Which activation function each layer's output goes into."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxinit._base.compat import Jaxpr, JaxprEqn, is_traced
from jaxinit._base.types import Leaf
from jaxinit._jaxpr.walk import Atom, Walker, callee
from jaxinit._parameters.axis_map import is_copy, is_rearrangement
from jaxinit._signal.layers import Layer
from jaxinit._signal.tapping import body_of

_TANH_IS_FLAT = float(np.arctanh(0.99))  # beyond it, the slope is under 2%
_SMOOTH_IS_FLAT = -6.0  # below it, that holds for GELU, SiLU and softplus


class Activation(NamedTuple):
    """Where a layer's output meets no slope: below `edge` if it "dies", else beyond ±`edge`."""

    failure: Literal["dies", "saturates"]
    edge: float


class _Value(NamedTuple):
    """A number, or a function of one layer's output, entry by entry.

    Attributes:
        factor: The number, or what the output is multiplied by if that is all.
    """

    layer: Layer | None = None
    factor: float | None = None


class _Following(Walker[_Value]):
    def __init__(self, layers: Mapping[int, Layer]) -> None:
        self._layers = layers
        self.found: dict[Layer, Activation | None] = {}

    def constant(self, value: Leaf, atom: Atom) -> _Value:
        is_number = isinstance(value, int | float | np.number | np.ndarray) and not is_traced(value)
        return _Value(None, float(value) if is_number and _is_real_scalar(value) else None)

    def step(self, equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        name = equation.primitive.name
        if id(equation) in self._layers:
            return [_Value(self._layers[id(equation)], 1.0)]
        if (body := callee(equation)) is not None:
            return self.walk(body, operands)
        if (body := body_of(equation)) is not None:
            self.walk(body, [_Value()] * len(operands))
        elif len(equation.outvars) == 1 and operands:
            is_part = name in ("slice", "split", "unstack", "dynamic_slice")
            is_moved = (
                is_copy(equation) or is_rearrangement(equation) or name == "reduce_window_max"
            )
            if not is_part:
                return [operands[0] if is_moved else self._elementwise(name, operands)]
        return [_Value()] * len(equation.outvars)

    def _elementwise(self, name: str, operands: list[_Value]) -> _Value:
        if name == "select_n" and _Value(None, 0.0) in operands[1:]:
            kept = next((x for x in operands[1:] if x.layer), _Value())
            if operands[0].layer is None:  # a mask, as in dropout
                return kept
            if kept.layer is operands[0].layer and kept.factor:
                self.found[operands[0].layer] = Activation("dies", 0.0)
        live = [x for x in operands if x.layer]
        numbers = [x.factor for x in operands if not x.layer]
        if len({x.layer for x in live}) != 1 or None in numbers or name.startswith("reduce"):
            return _Value()
        layer, factor = live[0]
        assert layer is not None
        if (
            factor
            and numbers
            and numbers[0]
            and (name == "mul" or (name == "div" and operands[0].layer))
        ):
            return _Value(layer, factor * numbers[0] ** (1 if name == "mul" else -1))
        if factor and name in ("tanh", "logistic"):
            edge = _TANH_IS_FLAT * (1 if name == "tanh" else 2) / abs(factor)
            self.found[layer] = Activation("saturates", edge)
        elif factor and factor > 0 and name == "max" and numbers == [0]:
            self.found[layer] = Activation("dies", 0.0)
        elif len(live) == 2 and name == "mul" and {x.factor is None for x in live} == {True, False}:
            self.found[layer] = Activation("dies", _SMOOTH_IS_FLAT)  # x times a gate of x
        elif len(live) > 1 and name in ("add", "sub") and layer in self.found:
            self.found[layer] = None  # only a part of the function, as in x + relu(x)
        return _Value(layer)


def _is_real_scalar(value: Leaf) -> bool:
    return not np.ndim(value) and not np.iscomplexobj(value)


def activations(jaxpr: Jaxpr, layers: Mapping[int, Layer]) -> dict[Layer, Activation | None]:
    following = _Following(layers)
    following.walk(jaxpr, [_Value()] * len(jaxpr.invars))
    return following.found
