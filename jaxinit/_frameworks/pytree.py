"""The adapter for plain pytrees, such as Equinox's and Haiku's. The others override parts of it."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import ClassVar, NamedTuple, NoReturn, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxinit._base.arguments import is_float
from jaxinit._base.objects import children, map_in_order
from jaxinit._base.types import Leaf, Module, Path, Placement, PyTree
from jaxinit._frameworks.known import Around, Site, from_tables
from jaxinit._parameters.parameter import Parameter


class Variable(NamedTuple):
    """Any of a model's arrays, as a checkpoint names it.

    Attributes:
        is_optional: Whether a checkpoint may lack it, as it may a cache or a random stream.
    """

    index: int  # type: ignore[assignment]
    path: Path
    collection: str = ""
    is_optional: bool = False


class KeySource(NamedTuple):
    """A key that is taken only if something random is drawn, and one of its type."""

    take: Callable[[], Leaf]
    like: Leaf


@dataclasses.dataclass(frozen=True)
class Example:
    """What a model is called with."""

    inputs: tuple[PyTree, ...] = ()
    kwargs: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)

    def traceable(self) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
        """The inputs and keywords for a traced call, which may advance a copy of any state."""
        from jaxinit._frameworks import adapter_for

        def filled(leaf: Leaf) -> Leaf:
            is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
            return jnp.zeros_like(leaf) if is_shape else leaf

        given = map_in_order(filled, (self.inputs, dict(self.kwargs)), share=True)
        adapter = adapter_for(given)
        return given if adapter is Model else adapter(given).rebuilt({})


Forward: TypeAlias = Callable[[PyTree], PyTree]
Watch: TypeAlias = Callable[[Path, Collection[Path], PyTree], PyTree]


class Redraw(Protocol):
    """What `with_init` does to each new layer."""

    def starting(
        self, layer: type, settings: PyTree, key: Leaf
    ) -> contextlib.AbstractContextManager[None]:
        """A context in which a layer of this class, with these arguments, makes its own start."""

    def __call__(
        self, model: "Model", new: Collection[int], key: KeySource, example: Example | None,
        whole: bool,
    ) -> dict[int, Leaf]:  # fmt: skip
        """The leaves to replace, by index.

        Args:
            new: The indices of the layer's own parameters.
            example: Its call, if that is known.
            whole: Whether it has all its parameters.
        """


class Model:
    """A model's values, as its framework holds them.

    Attributes:
        value: What the user has, or gets.
        leaves: Its leaves, with a tied weight listed once.
    """

    # Whether the model is a pure function, which is given its values. If not, it holds them.
    is_separate: ClassVar[bool] = False

    def __init__(self, value: PyTree) -> None:
        self.value = value
        self.leaves: list[Leaf] = jax.tree.leaves(value)

    @classmethod
    def create(cls, model: Module, key: PyTree, example: Example, *, observe: bool) -> "Model":
        """Run the model's own initialization. `parameters` works only if `observe`."""
        from jaxinit._frameworks import adapter_for

        if isinstance(model, type) or not callable(model):
            raise TypeError(
                f"Expected a linen module or a function from a key to a model, got {model!r}. "
                "Write "
                "Module(...) for linen, or lambda key: Model(..., rngs=nnx.Rngs(key)) for nnx."
            )
        try:
            made = model(key, *example.inputs, **example.kwargs)
        except TypeError as error:
            is_the_call = error.__traceback__ is not None and error.__traceback__.tb_next is None
            if example.inputs and is_the_call:
                error.add_note(
                    "The inputs go to the function that makes the model, after its key. "
                    "To show how the model is called, pass forward=lambda model: model(x)."
                )
            raise
        return adapter_for(made)(made)

    @classmethod
    def holds_values(cls, model: Module) -> bool:
        """Whether this is an initialized model, and not a way to make one."""
        return not isinstance(model, functools.partial) and any(
            map(is_float, jax.tree.leaves(model))
        )

    @classmethod
    def existing(cls, model: Module, variables: PyTree) -> "Model":
        """The values that a user has already."""
        if variables is not None or not cls.holds_values(model):
            raise TypeError(
                "Expected a model that holds its arrays, or a linen module with variables=; got "
                f"{type(model).__name__} {'without' if variables is None else 'with'} variables=."
            )
        return cls(model)

    @classmethod
    def is_layer_class(cls, layer: type) -> bool:
        return jax.tree_util.is_tree_node(layer) and layer.__module__ not in _CONTAINERS

    @classmethod
    def methods_with(cls, layer: type, redraw: Redraw) -> dict[str, object]:
        """The methods of a subclass whose new parameters pass through `redraw`."""
        raise TypeError(f"with_init needs a linen or nnx class, such as nn.Dense, got {layer!r}.")

    def sites(self) -> list[Site]:
        """Where each parameter is."""
        indices = itertools.count()

        def visit(node: PyTree, path: Path, around: Around) -> Iterator[Site]:
            if (level := children(node)) is None:
                if (index := next(indices)) is not None and is_float(node):
                    yield Site(index, path, around)
                return
            around += ((path, node),) if Model.is_layer_class(type(node)) else ()
            for key, child in level[0]:
                yield from visit(child, path + path_names([key]), around)

        return list(visit(self.value, (), ()))

    def variables(self) -> list[Variable]:
        """Every array, under each path that it has."""
        pairs = enumerate(jax.tree.leaves_with_path(self.value))
        return [
            Variable(i, path_names(keys)) for i, (keys, leaf) in pairs if hasattr(leaf, "shape")
        ]

    def parameter_tree(self, values: Mapping[int, object]) -> PyTree:
        """What an optimizer takes as the parameters, with these values by index."""
        return self.rebuilt({index: values.get(index) for index in range(len(self.leaves))})

    def parameters(self) -> list[Parameter]:
        """Describe the parameters, as far as their layers' classes tell."""
        return from_tables(self.sites(), self.leaves)

    def rebuilt(self, leaves: Mapping[int, Leaf]) -> PyTree:
        """A new value with other leaves at these indices. This one stays as it is."""
        indices = itertools.count()
        return map_in_order(lambda leaf: leaves.get(next(indices), leaf), self.value)

    def with_layers_of(self, other: "Model", paths: Collection[Path]) -> "Model":
        """These values, but with the other's at these paths, or with none where it has none."""
        raise NotImplementedError(
            "Only values that are separate from their model can differ from it."
        )

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """A context around a call, after which `parameters` knows the modules that only ran."""
        yield

    def stand_in(self, leaves: Mapping[int, Leaf]) -> PyTree:
        """`rebuilt`, only for tracing a call."""
        return self.rebuilt(leaves)

    def call(self, value: PyTree, example: Example) -> PyTree:
        """The forward pass, with a value that `stand_in` gave."""
        if not callable(value):
            raise TypeError(
                f"A {type(value).__name__} cannot be called on an example input. "
                "Pass forward=lambda model: ... in its place."
            )
        inputs, kwargs = example.traceable()
        return value(*inputs, **kwargs)

    @classmethod
    def as_stored(cls, value: PyTree) -> PyTree:
        """A checkpoint as a pytree of plain arrays."""
        return value

    @classmethod
    def as_state(cls, value: PyTree) -> PyTree:
        """The pytree of a value's leaves, of which `out_shardings` is a prefix."""
        return value

    def shardings(self) -> dict[int, Placement]:
        """The shardings that the model's annotations ask for, by leaf index."""
        return {}

    def watched(
        self,
        leaves: Mapping[int, Leaf],
        key: Array,
        example: Example,
        forward: Forward | None,
        watch: Watch,
    ) -> tuple[PyTree, set[Path]]:
        """Call a copy with these leaves. Return its output, and the paths of all its modules.

        Each module's output passes through `watch`, with its path and its weights' below it.
        """
        model = self.stand_in(leaves)
        return forward(model) if forward else self.call(model, example), set()


_CONTAINERS = ("builtins", "collections")


def path_names(keys: Iterable[object]) -> Path:
    """A pytree path as text. A key that is a tuple is several names."""
    names: list[str] = []
    for key in keys:
        parts = getattr(key, "key", None)
        simple = jax.tree_util.keystr((key,), simple=True)
        names.extend(map(str, parts) if isinstance(parts, tuple) else [simple])
    return tuple(names)


def refuse_wrapper(layer: Module) -> NoReturn:
    raise ValueError(
        f"{type(layer).__name__} from with_init has no parameters of its own, only layers that it "
        "was given. Use with_init on the classes of those layers."
    )
