"""What a class's name says in every library, where a forward pass cannot tell.

PyTorch, Flax, Equinox and Haiku share these names, and the first three the order of the gates.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

from jaxinit._base.arguments import spelling
from jaxinit._base.layout import Layout
from jaxinit._parameters.parameter import Parameter, Variant, by_layer

_GATES: dict[Variant, str] = {"lstm": "ifgo", "gru": "rzn"}
_PROJECTIONS = ("query", "key", "value", "out")


def by_convention(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Mark the cells, the attention and the unstrided transposed convolutions that were read."""
    new = {p.path: _transposed(_projection(p)) for p in parameters if p.source == "read"}
    for (_, kind), layer in by_layer(new.values()).items():
        if kind == "dense" and layer[0].variant in _GATES:
            new |= {p.path: p for p in _cell(layer, tuple(_GATES[layer[0].variant]))}
    return [new.get(p.path, p) for p in parameters]


def _is_named(classes: Sequence[type], name: str) -> bool:
    return any(spelling(base.__name__) == name for cls in classes for base in cls.__mro__)


def _transposed(p: Parameter) -> Parameter:
    if p.layer != "conv" or not _is_named(p.classes[-1:], "convtranspose"):
        return p
    return dataclasses.replace(p, layer="conv_transpose", layout=p.layout.changed(transposed=True))


def _projection(p: Parameter) -> Parameter:
    whole, _, name = p.layer_path.rpartition("/")
    part = next(filter(name.startswith, _PROJECTIONS), None)
    if part and p.layer == "dense" and _is_named(p.classes[-2:-1], "multiheadattention"):
        return dataclasses.replace(p, layer="attention", layer_path=whole, part=part)
    return p


def _cell(layer: list[Parameter], gates: tuple[str, ...]) -> Iterator[Parameter]:
    """A cell with one fused kernel for its input and one for its state."""
    kernels = [p for p in layer if p.role == "kernel"]
    hidden, rest = divmod(kernels[0].outputs or 0, len(gates)) if kernels else (0, 0)
    recurrent = [p for p in kernels if p.inputs == hidden]
    if len(recurrent) > 1:  # the shapes do not tell, so the name must
        recurrent = [
            p for p in recurrent if re.search(r"(h|hidden|recurrent[^/]*)$", p.path.lower())
        ]
    if len(kernels) != 2 or kernels[0].outputs != kernels[1].outputs or rest or len(recurrent) != 1:
        return

    def gated(layout: Layout) -> Layout:
        return layout.changed(gates=len(gates), fan_out=hidden)

    for p in layer:
        role = "recurrent_kernel" if p is recurrent[0] else p.role
        held = gates[-1:] if math.prod(p.layer_shape) == hidden else gates  # a GRU's second bias
        yield dataclasses.replace(
            p, layer="recurrent", layout=gated(p.layout).changed(role=role, gates=len(held)),
            kernel=p.kernel and gated(p.kernel), gates=held, layer_gates=gates,
        )  # fmt: skip
