"""The layers of a trace: the modules that an adapter marked, and what the reader finds besides.

A mark is `checkpoint_name`, an identity that survives scan, remat, vmap and jit.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxinit._base.arguments import is_float
from jaxinit._base.compat import JaxprEqn
from jaxinit._base.types import Path, PyTree, Shape
from jaxinit._jaxpr.walk import type_of
from jaxinit._parameters.parameter import KERNELS, Parameter
from jaxinit._signal.tapping import reachable
from jaxinit._signal.trace import Trace

_PREFIX = "jaxinit:"


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One place in the program at which a layer gives its output.

    Attributes:
        shape: Its output's.
        unit_axis: The axis of its features or channels.
        loops: The lengths of the scans around it.
    """

    name: str
    parameters: tuple[Parameter, ...]
    shape: Shape
    unit_axis: int
    loops: Shape

    @property
    def weights(self) -> list[Parameter]:
        """Its kernels, or its other weights if it has none."""
        main = [p for p in self.parameters if is_matrix(p)]
        return main or [p for p in self.parameters if not is_bias(p)]

    @property
    def has_kernel(self) -> bool:
        return any(map(is_matrix, self.parameters))

    @property
    def is_wrapper(self) -> bool:
        """Whether it is a module around others, whose own parameters make no layer."""
        return not self.has_kernel and all(p.layer != "norm" for p in self.parameters)


def is_matrix(p: Parameter) -> bool:
    return p.role in (*KERNELS, "embedding") or p.path.rpartition("/")[2] in ("kernel", "embedding")


def is_bias(p: Parameter) -> bool:
    return p.role == "bias" or p.path.rpartition("/")[2] == "bias"


def label(path: Path) -> str:
    return "/".join(path) or "(model)"


class Marks:
    """Marks the outputs of modules while a model is traced."""

    def __init__(self) -> None:
        self.paths: dict[str, set[str]] = defaultdict(set)  # each module's parameters

    def __call__(self, layer: Path, weights: Collection[Path], output: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(output)
        if not (floats := [leaf for leaf in leaves if is_float(leaf) and leaf.size]):
            return output
        self.paths[label(layer)].update("/".join(layer + at) for at in weights)
        # A cell returns its output twice, once in the carry. Both must pass through the one mark.
        chosen = max(reversed(floats), key=lambda leaf: leaf.size)
        marked = checkpoint_name(chosen, _PREFIX + label(layer))
        return jax.tree.unflatten(structure, [marked if x is chosen else x for x in leaves])


def layers_of(trace: Trace, marks: Marks) -> dict[int, Layer]:
    """The layers that can be observed, by the `id` of the equation that gives their output."""
    by_path, layers = {p.path: p for p in trace.parameters}, {}
    equations = list(reachable(trace.jaxpr.eqns))
    for equation, loops in equations:
        name = equation.params["name"] if equation.primitive.name == "name" else None
        if isinstance(name, str) and name.startswith(_PREFIX):
            name = name.removeprefix(_PREFIX)
            own = tuple(by_path[path] for path in sorted(marks.paths[name]) if path in by_path)
            layers[id(equation)] = Layer(name, own, _shape(equation), -1, loops)
    around = {id(equation): loops for equation, loops in equations}
    calls = Counter(p.index for layer in layers.values() for p in layer.parameters)
    for name, own, equation, axis in _read_layers(trace, calls):
        if id(equation) in around:
            layers[id(equation)] = Layer(name, own, _shape(equation), axis, around[id(equation)])
    return layers


def _read_layers(
    trace: Trace, calls: Counter[int]
) -> Iterator[tuple[str, tuple[Parameter, ...], JaxprEqn, int]]:
    """The products, lookups and norms that are in no marked module."""
    by_index = {p.index: p for p in reversed(trace.parameters)}
    uses = [use for use in trace.uses if use.layout.role in ("kernel", "embedding", "scale")]
    uses = [use for use in uses if use.kind != "weight_norm"]
    homes = Counter(by_index[i].path.rpartition("/")[0] for i in {use.index for use in uses})
    for use in uses:
        p, end = by_index[use.index], use.bias or use
        is_bare_readout = (
            p.role == "embedding" and use.layout.role == "kernel" and calls[p.index] == 1
        )
        if end.equation is not None and (not calls[p.index] or is_bare_readout):
            home = p.path.rpartition("/")[0]
            own = (p, by_index[use.bias.index]) if use.bias else (p,)
            yield home if home and homes[home] == 1 else p.path, own, end.equation, end.unit_axis


def _shape(equation: JaxprEqn) -> Shape:
    return tuple(type_of(equation.outvars[0]).shape)
