"""Each parameter described by its layer: kind, role, fans and stacking."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinit._initializers.arguments import axis_in, integers
from jaxinit._initializers.base import Initializer
from jaxinit._initializers.request import Geometry
from jaxinit._model.layers import ROLES, Layout, Part, parts_of, read_layer
from jaxinit._sampling.bits import Shape

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Found:
    """What a Flax reader knows of a parameter.

    Attributes:
        index: Its place among the model's leaves. The paths of a tied weight share it.
        modules: The modules around it with their paths, outermost first.
        layer_shape: Its shape in one layer of a stack, if the reader can tell.
    """

    index: int
    path: Path
    shape: Shape
    dtype: np.dtype
    modules: tuple[tuple[Path, Any], ...]
    layer_shape: Shape | None


def _hidden(default: Any) -> Any:
    return dataclasses.field(default=default, repr=False)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter, as `describe` and presets see it.

    A bias has its kernel's fans and sizes. What cannot be known is None.

    Attributes:
        path: Such as "block/dense/kernel".
        layer: The kind of layer.
        role: What it is to that layer.
        shape: Its stored shape, with any stack of layers.
        dtype: Its dtype.
        fan_in: Inputs that feed one output, away from borders.
        fan_out: Outputs that one input feeds, in one gate.
        initializer: What the scheme gives it, or None if it keeps the model's own value.
        layer_path: The path of its layer; for attention and cells, of the whole one.
        part: Its projection or gate matrix in such a layer, such as "query" or "hi".
        gates: The gates that it holds, such as ("f",) or ("i", "f", "g", "o").
        layer_gates: All the gates of its cell.
        inputs: Input channels or features, over all groups.
        outputs: Output channels or features, in one gate.
        kernel_area: The taps of a convolution; 1 for a dense layer.
        groups: A convolution's groups.
        layer_shape: Its shape in one layer of a stack.
        module: The Flax module that holds it.
    """

    path: str
    layer: str
    role: str
    shape: Shape
    dtype: np.dtype
    fan_in: float | None = None
    fan_out: float | None = None
    initializer: Initializer | None = None

    layer_path: str = _hidden("")
    part: str = _hidden("")
    gates: tuple[str, ...] = _hidden(())
    layer_gates: tuple[str, ...] = _hidden(())
    inputs: int | None = _hidden(None)
    outputs: int | None = _hidden(None)
    kernel_area: int | None = _hidden(None)
    groups: int = _hidden(1)
    layer_shape: Shape = _hidden(())
    module: Any = dataclasses.field(default=None, repr=False, compare=False)

    index: int = _hidden(0)
    classes: tuple[type, ...] = _hidden(())  # of the modules around it
    geometry: Geometry = _hidden(Geometry())  # of `layer_shape`, with the fans of one gate
    stacks: tuple[tuple[int, ...], ...] = _hidden(((),))  # each way to read the stack's axes

    @property
    def copies(self) -> int:
        """How many stacked layers it holds."""
        return math.prod(self.shape[axis] for axis in self.stacks[0])


def describe_parameters(found: Sequence[Found]) -> list[Parameter]:
    """Describe what a reader found."""
    read: dict[int, Any] = {}
    parameters = [_describe(item, read) for item in found]
    stacks = {
        (path, parameter.copies)
        for item, parameter in zip(found, parameters, strict=True)
        for path, _ in item.modules
        if parameter.stacks != ((),)
    }
    layers = defaultdict(list)
    for position, (item, parameter) in enumerate(zip(found, parameters, strict=True)):
        unseen = parameter.layer == "custom" and item.layer_shape is None and item.modules
        if unseen and any((item.modules[-1][0], size) in stacks for size in item.shape):
            # Beside a stack of this size, what looks like a matrix may be a stack of vectors.
            unknown = _sizes(Layout(parameter.role), item.shape, 1, transposed=False)
            parameters[position] = dataclasses.replace(parameter, **unknown)
        layers[parameter.layer_path, parameter.layer].append(position)
    for positions in layers.values():
        together = _complete([parameters[position] for position in positions])
        for position, parameter in zip(positions, together, strict=True):
            parameters[position] = parameter
    return parameters


def _owner(found: Found, read: dict[int, Any]) -> tuple[Path, Any, str, Layout | None]:
    """The innermost module's path, that module, its kind, and its layout for this parameter."""
    if not found.modules:
        return found.path[:-1], None, "custom", None
    path, innermost = found.modules[-1]
    name = "/".join(found.path[len(path) :])
    # Modules that share a scope have one path.
    for module in (module for at, module in found.modules if at == path):
        if id(module) not in read:
            read[id(module)] = read_layer(module)
        kind, layouts = read[id(module)]
        if layout := layouts.get(name, layouts.get("*")):
            return path, module, kind, layout
    return path, innermost, "custom", None


def _part(found: Found, path: Path) -> Part | None:
    parents = (module for at, module in found.modules if path and at == path[:-1])
    return next(filter(None, (parts_of(parent).get(path[-1]) for parent in parents)), None)


def _stacks(shape: Shape, layer_shape: Shape) -> tuple[tuple[int, ...], ...]:
    """Each set of axes whose removal from `shape` leaves `layer_shape`."""
    extra = max(len(shape) - len(layer_shape), 0)
    return tuple(
        axes
        for axes in itertools.combinations(range(len(shape)), extra)
        if tuple(size for axis, size in enumerate(shape) if axis not in axes) == layer_shape
    )


def _describe(found: Found, read: dict[int, Any]) -> Parameter:
    path, module, kind, layout = _owner(found, read)
    known = (getattr(layout, "shape", None), found.layer_shape, found.shape)
    shape = tuple(next(shape for shape in known if shape is not None))
    stacks = _stacks(found.shape, shape)
    if not stacks:  # it was resized, which keeps its layout, or reshaped, which does not
        layout = layout and (layout if len(shape) == len(found.shape) else Layout(layout.role))
        shape, stacks = found.shape, ((),)
    if layout is None:
        role = found.path[-1] if found.path and found.path[-1] in ROLES else "other"
        # Of a user's own parameter, only a matrix has a layout that Flax's layers all agree on.
        is_matrix = module is not None and len(shape) == 2 and role not in ("bias", "scale")
        layout = Layout(role, in_axis=0, out_axis=1) if is_matrix else Layout(role)

    role, gates = layout.role, tuple(map(str, range(layout.gates))) if layout.gates > 1 else ()
    part = _part(found, path) if kind in ("dense", "conv") else None
    if part is not None:
        kind, path, gates = part.kind, path[:-1], part.gates
        role = "recurrent_kernel" if part.recurrent and role == "kernel" else role
    return Parameter(
        "/".join(found.path),
        kind,
        role,
        found.shape,
        found.dtype,
        layer_path="/".join(path),
        part=part.name if part else "",
        gates=gates,
        layer_gates=part.layer_gates if part else gates,
        layer_shape=shape,
        module=module,
        index=found.index,
        classes=tuple(type(module) for _, module in found.modules),
        stacks=stacks,
        **_sizes(layout, shape, len(gates) or 1, kind == "conv_transpose"),
    )


def _ratio(top: int, bottom: int) -> float:
    return top // bottom if top % bottom == 0 else top / bottom


def _sizes(layout: Layout, shape: Shape, gates: int, transposed: bool) -> dict[str, Any]:
    """The one formula for fans."""
    in_axis, out_axis, batch_axis = (
        tuple(axis_in(name, axis, shape) for axis in integers(name, getattr(layout, name)))
        for name in ("in_axis", "out_axis", "batch_axis")
    )
    upsampling = integers("input_dilation", layout.input_dilation, 1)
    sizes: dict[str, Any] = {"fan_in": layout.fan_in, "fan_out": layout.fan_out}
    if (in_axis or out_axis or batch_axis) and layout.role != "bias":
        taps = set(range(len(shape))) - {*in_axis, *out_axis, *batch_axis}
        area = layout.taps * math.prod(shape[axis] for axis in taps)
        inputs = math.prod(shape[axis] for axis in in_axis) // layout.taps * layout.groups
        outputs = math.prod(shape[axis] for axis in out_axis) // gates
        stride = math.prod(integers("stride", layout.stride, 1))
        sizes = {
            "fan_in": layout.fan_in or _ratio(area * inputs, layout.groups * math.prod(upsampling)),
            "fan_out": layout.fan_out or _ratio(area * outputs, layout.groups * stride),
            "inputs": inputs,
            "outputs": outputs,
            "kernel_area": area,
            "groups": layout.groups,
        }
    geometry = Geometry(
        sizes["fan_in"], sizes["fan_out"], in_axis, out_axis, batch_axis, layout.groups, upsampling,
        transposed, layout.mirrored, layout.flattened,
    )  # fmt: skip
    return sizes | {"geometry": geometry}


def _complete(layer: list[Parameter]) -> list[Parameter]:
    """Fill in what one layer's parameters learn from each other."""
    if layer[0].layer == "custom":
        return layer
    kernels = defaultdict(list)
    for parameter in layer:
        if parameter.role in ("kernel", "recurrent_kernel"):
            kernels[parameter.part].append(parameter)
    # One transform stacked them all, so a reading that suits only some of them is wrong.
    shared = set.intersection(*(set(parameter.stacks) for parameter in layer))
    completed = []
    for parameter in layer:
        changes: dict[str, Any] = {}
        if shared and len(parameter.stacks) > 1:
            changes["stacks"] = tuple(sorted(shared))
        lacks_fans = parameter.role == "bias" and parameter.fan_in is None
        if lacks_fans and len(kernels[parameter.part]) == 1:
            (kernel,) = kernels[parameter.part]
            fans: dict[str, Any] = {"fan_in": kernel.fan_in, "fan_out": kernel.fan_out}
            changes |= fans | {"geometry": dataclasses.replace(parameter.geometry, **fans)}
            for name in ("inputs", "outputs", "kernel_area", "groups"):
                changes[name] = getattr(kernel, name)
        completed.append(dataclasses.replace(parameter, **changes) if changes else parameter)
    return completed
