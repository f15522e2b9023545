"""The one record of a parameter, and what a layer's parameters learn from each other."""

import dataclasses
import difflib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxinit._base.arguments import axes, axis_in
from jaxinit._base.layout import Layout
from jaxinit._base.text import plain
from jaxinit._base.types import Axes, Module, Role, Shape
from jaxinit._initializers.base import NamedInitializer

Stacks: TypeAlias = tuple[tuple[int, ...], ...]
Source: TypeAlias = Literal["known", "read", "unread"]
Variant: TypeAlias = Literal["", "batch_norm", "lstm", "conv_lstm", "gru"]


class Place(NamedTuple):
    """Where a parameter stands in the architecture.

    Attributes:
        branch_layers: The most kernels on one path through its branch.
        branches: How many residual branches the whole model has.
    """

    blocks: tuple[int, ...] = ()
    residual: bool = False
    first: bool = False
    head: bool = False
    branch_layers: int = 0
    branches: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class Parameter:
    """One parameter, as `describe` and presets see it.

    A bias has its kernel's fans and sizes. What cannot be known is None.

    Attributes:
        path: Such as "block/dense/kernel".
        layer: The kind of layer.
        shape: Its stored shape, with any stack of layers.
        dtype: Its dtype.
        layout: How one layer uses it.
        initializer: What the scheme gives it, or None if it keeps the model's own value.
        source: "known" from its layer's class, "read" from the forward pass, or "unread".
        note: Why it is unread, or why a scheme leaves it.
        layer_path: The path of its layer; for attention and cells, of the whole one.
        variant: The sort of norm or cell, where frameworks start it in a way of its own.
        part: Its projection or gate matrix in such a layer, such as "query" or "hi".
        gates: The gates that it holds, such as ("f",) or ("i", "f", "g", "o").
        layer_gates: All the gates of its cell.
        module: The module that holds it.

    Examples:
        >>> import flax.linen as nn
        >>> kernel = jaxinit.describe(nn.Conv(8, (3, 3)), jnp.ones((1, 5, 5, 2)))["kernel"]
        >>> kernel.layer, kernel.role, kernel.fan_in, kernel.fan_out
        ('conv', 'kernel', 18, 72)
    """

    path: str
    layer: str
    shape: Shape
    dtype: np.dtype
    layout: Layout
    initializer: "NamedInitializer | None" = None
    source: Source = "known"
    note: str = ""

    layer_path: str = ""
    variant: Variant = ""
    part: str = ""
    gates: tuple[str, ...] = ()
    layer_gates: tuple[str, ...] = ()
    module: Module = dataclasses.field(default=None, compare=False)

    index: int = 0  # among the model's leaves; the paths of a tied weight share it
    classes: tuple[type, ...] = ()  # of the modules around it
    stacks: Stacks = ((),)  # each way to read the stack's axes
    kernel: Layout | None = None  # a bias's
    normalizes: tuple[str, tuple[int, ...]] | None = None  # a kernel, and its axes that this keeps
    is_registered: bool = False
    is_overridden: bool = False  # its class has a table, and a call of its own
    has_own_scheme: bool = False  # from `with_init`
    stack_hint: tuple[int, ...] = ()  # axes along which the layers beside it are stacked
    traced_index: int | None = None  # among the leaves of the model that was traced, if another
    # The forward pass is traced only when something asks for a place.
    places: Callable[[], Mapping[int, Place] | None] = dataclasses.field(
        default=lambda: None, compare=False
    )

    @property
    def role(self) -> Role:
        """What it is to its layer."""
        return self.layout.role

    @property
    def fan_in(self) -> float | None:
        """Inputs that feed one output, away from borders."""
        return self.layout.fan_in

    @property
    def fan_out(self) -> float | None:
        """Outputs that one input feeds, in one gate."""
        return self.layout.fan_out

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        """`kernel_area`, `inputs` and `outputs`."""
        return (self.kernel or self.layout).sizes

    @property
    def kernel_area(self) -> int | None:
        """The taps of a convolution; 1 for a dense layer."""
        return self.sizes[0] if self.sizes else None

    @property
    def inputs(self) -> int | None:
        """Input channels or features, over all groups."""
        return self.sizes[1] if self.sizes else None

    @property
    def outputs(self) -> int | None:
        """Output channels or features, in one gate."""
        return self.sizes[2] if self.sizes else None

    @property
    def groups(self) -> int:
        """A convolution's groups."""
        return (self.kernel or self.layout).groups

    @property
    def layer_shape(self) -> Shape:
        """Its shape in one layer of a stack."""
        return self.shape if self.layout.shape is None else self.layout.shape

    @property
    def copies(self) -> int:
        """How many stacked layers it holds."""
        return math.prod(self.shape[axis] for axis in self.stacks[0])

    @property
    def has_place(self) -> bool:
        """Whether a forward pass was given, and can be read."""
        return self.places() is not None

    @property
    def place(self) -> Place:
        if (places := self.places()) is None:
            raise ValueError(
                f"Only a forward pass shows where {self} stands, and none could be read. "
                "Pass forward=lambda model: model(x)."
            )
        return places[self.index if self.traced_index is None else self.traced_index]

    @property
    def block(self) -> int | None:
        """Which residual branch holds it, counted from 0. In a scanned stack, the first step's."""
        return self.blocks[0] if self.blocks else None

    @property
    def blocks(self) -> tuple[int, ...]:
        """`block`, for each step of a scanned stack."""
        return self.place.blocks

    @property
    def residual(self) -> bool:
        """Whether it is its branch's last kernel, or the scale of a norm after that."""
        return self.place.residual

    @property
    def first(self) -> bool:
        """Whether it is a kernel with no other before it."""
        return self.place.first

    @property
    def head(self) -> bool:
        """Whether it is a kernel, or a tied embedding, with no kernel or residual sum after it."""
        return self.place.head and self.layer not in ("recurrent", "attention")

    @property
    def in_axis(self) -> tuple[int, ...] | None:
        """The stored axes of its inputs."""
        return self._stored(self.layout.in_axis)

    @property
    def out_axis(self) -> tuple[int, ...] | None:
        """The stored axes of its outputs."""
        return self._stored(self.layout.out_axis)

    @property
    def batch_axis(self) -> tuple[int, ...] | None:
        """The stored axes along which independent matrices lie: experts, and stacked layers."""
        own = self._stored(self.layout.batch_axis)
        return None if own is None else tuple(sorted(own + self.stacks[0]))

    def _stored(self, layer_axes: tuple[int, ...]) -> tuple[int, ...] | None:
        own = [axis for axis in range(len(self.shape)) if axis not in self.stacks[0]]
        if len(self.stacks) > 1 or len(own) != len(self.layer_shape) or self.source == "unread":
            return None
        return tuple(own[axis] for axis in layer_axes)

    def stacked_along(self, stack_axis: Axes | None) -> "Parameter":
        """With the user's word on a stack whose shape can be read in several ways."""
        if stack_axis is None or len(self.stacks) == 1:
            return self
        stack = tuple(
            sorted(axis_in("stack_axis", a, self.shape) for a in axes("stack_axis", stack_axis))
        )
        return dataclasses.replace(self, stacks=(stack,)) if stack in self.stacks else self

    @property
    def is_unread_matrix(self) -> bool:
        return self.source == "unread" and sum(size > 1 for size in self.layer_shape) > 1

    def __repr__(self) -> str:
        shown = ("path", "layer", "role", "shape", "dtype", "fan_in", "fan_out", "initializer")
        return f"Parameter({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def __str__(self) -> str:
        """Its path, as it may stand in a message."""
        return plain(self.path)

    def moved_to(self, index: int, dtype: np.dtype) -> "Parameter":
        """The same parameter among other variables of its model."""
        return dataclasses.replace(self, index=index, dtype=dtype, traced_index=self.index)

    def beside(self, kernel: Layout) -> "Parameter":
        """This bias, with the fans and the sizes of a kernel."""
        layout = self.layout.changed(fan_in=kernel.fan_in, fan_out=kernel.fan_out)
        return dataclasses.replace(self, layout=layout, kernel=kernel)


def stacks_of(shape: Shape, layer_shape: Shape) -> Stacks:
    """Each set of axes whose removal from `shape` leaves `layer_shape`."""
    extra = max(len(shape) - len(layer_shape), 0)
    return tuple(
        axes
        for axes in itertools.combinations(range(len(shape)), extra)
        if tuple(size for axis, size in enumerate(shape) if axis not in axes) == layer_shape
    )


def by_layer(parameters: Iterable[Parameter]) -> dict[tuple[str, str], list[Parameter]]:
    """The parameters of each layer, by its path and kind."""
    layers = defaultdict(list)
    for parameter in parameters:
        layers[parameter.layer_path, parameter.layer].append(parameter)
    return layers


def completed(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Fill in what each known layer's parameters learn from each other."""
    new = {}
    for (_, kind), layer in by_layer(parameters).items():
        if kind == "custom":
            continue
        # One transform stacked them all, so a reading that suits only some of them is wrong.
        shared = set.intersection(*(set(parameter.stacks) for parameter in layer))
        for old in layer:
            parameter = old
            if shared and len(old.stacks) > 1:
                parameter = dataclasses.replace(old, stacks=tuple(sorted(shared)))
            if old.role == "bias" and old.fan_in is None:
                kernels = [p for p in layer if p.role in KERNELS and p.part == old.part]
                parameter = parameter.beside(kernels[0].layout) if len(kernels) == 1 else parameter
            new[id(old)] = parameter
    return [new.get(id(parameter), parameter) for parameter in parameters]


KERNELS: tuple[Role, ...] = ("kernel", "recurrent_kernel")


def nearest(patterns: Iterable[str], parameters: Iterable[Parameter]) -> str:
    """The paths most like the globs, for an error."""
    described = {p.path: f"{p} ({plain(p.layer)} {p.role})" for p in parameters}
    target = " ".join(patterns).replace("*", "")
    paths = difflib.get_close_matches(target, described, n=5, cutoff=0) if target else [*described]
    return ", ".join(described[path] for path in paths[:5]) or "none: the model has no parameters"
