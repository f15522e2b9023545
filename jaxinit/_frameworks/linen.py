"""The adapter for Flax's linen, whose modules are pure functions of their variables."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core import unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxinit._base.types import Leaf, Module, Path, Placement, PyTree
from jaxinit._frameworks import linen_subclass
from jaxinit._frameworks.known import Site
from jaxinit._frameworks.linen_modules import (
    Modules,
    intercepting_all,
    is_box,
    leaves_by_path,
    observed,
    own_leaves,
)
from jaxinit._frameworks.pytree import Example, Forward, Model, Redraw, Variable, Watch
from jaxinit._frameworks.tables import parts_of


def adapter_for(thing: object) -> type[Model] | None:
    if issubclass(thing if isinstance(thing, type) else type(thing), nn.Module):
        return Linen
    return Boxed if any(map(is_box, jax.tree.leaves(thing, is_leaf=is_box))) else None


class Boxed(Model):
    """A pytree with linen's partitioning boxes in it."""

    def _indices(self) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.value), range(len(self.leaves)))

    def shardings(self) -> dict[int, Placement]:
        wanted: dict[int, Placement] = {}
        current = jax.sharding.get_abstract_mesh()
        for box in jax.tree.leaves(self._indices(), is_leaf=is_box):
            if isinstance(box, nn.Partitioned) and (not current.empty or box.mesh is not None):
                names = (box.mesh or current).axis_names
                spec: Any = nn.logical_to_mesh_axes(box.names, getattr(box, "rules", None))
                if not isinstance(box, nn.LogicallyPartitioned):
                    # Flax itself never resolves the name that scan or vmap gives its axis.
                    pairs = zip(box.names, spec, strict=True)
                    spec = PartitionSpec(
                        *(a if not isinstance(a, str) or a in names else b for a, b in pairs)
                    )
                sharding = spec if box.mesh is None else NamedSharding(box.mesh, spec)
                wanted |= dict.fromkeys(jax.tree.leaves(box), sharding)
        return wanted


class Linen(Boxed):
    is_separate = True

    def __init__(self, value: PyTree, module: Module = None, seen: Modules | None = None) -> None:
        super().__init__(value)
        self._module, self._seen = module, seen or Modules()

    @classmethod
    def create(cls, model: Module, key: PyTree, example: Example, *, observe: bool) -> Model:
        if isinstance(model, type):
            return super().create(model, key, example, observe=observe)
        _need_inputs(model, example)
        run = functools.partial(model.init, key, *example.inputs, **example.kwargs)
        variables, seen = observed(run) if observe else (run(), None)
        return cls(variables, model, seen)

    @classmethod
    def holds_values(cls, model: Module) -> bool:
        return False

    @classmethod
    def existing(cls, model: Module, variables: PyTree) -> Model:
        if not isinstance(variables, Mapping) or "params" not in variables:
            got = list(variables) if isinstance(variables, Mapping) else variables
            raise TypeError(
                f"A linen module needs variables={{'params': ...}}, got {got!r}. "
                "To start from nothing, use jaxinit.init."
            )
        return cls(variables, model)

    @classmethod
    def is_layer_class(cls, layer: type) -> bool:
        return True

    @classmethod
    def methods_with(cls, layer: type, redraw: Redraw) -> dict[str, object]:
        return linen_subclass.methods_with(layer, redraw, cls)

    def sites(self) -> list[Site]:
        indices = leaves_by_path(self._indices().get("params", {}))
        sites = self._seen.sites(
            {p: i for p, i in indices.items() if hasattr(self.leaves[i], "shape")}
        )
        wrappers = {at: m for site in sites for at, m in site.around if is_to_linen(m)}
        for at, wrapper in wrappers.items():
            from jaxinit._frameworks.bridge import inside_to_linen

            sites = inside_to_linen(wrapper, at, sites)
        return sites

    def variables(self) -> list[Variable]:
        return [
            Variable(index, path, name, name in ("cache", "intermediates", "perturbations"))
            for name, collection in self._indices().items()
            for path, index in leaves_by_path(collection).items()
            if hasattr(self.leaves[index], "shape")
        ]

    def parameter_tree(self, values: Mapping[int, object]) -> PyTree:
        return super().parameter_tree(values)["params"]

    def with_layers_of(self, other: Model, paths: Collection[Path]) -> Model:
        own, theirs = (flatten_dict(unfreeze(each.value)) for each in (self, other))
        merged = {path: value for path, value in own.items() if path[1:] not in paths}
        merged |= {p: v for p, v in theirs.items() if p[1:] in paths and p[0] in self.value}
        return Linen(type(self.value)(unflatten_dict(merged)), self._module)

    def call(self, value: PyTree, example: Example) -> PyTree:
        inputs, kwargs = example.traceable()
        # A decoding cache is made for a whole sequence, and then takes one step at a time.
        variables = {name: each for name, each in value.items() if name != "cache"}
        options = kwargs | {"mutable": nn.DenyList("params"), "rngs": jax.random.key(0)}
        return self._module.apply(variables, *inputs, **options)

    def watched(
        self,
        leaves: Mapping[int, Leaf],
        key: Array,
        example: Example,
        forward: Forward | None,
        watch: Watch,
    ) -> tuple[PyTree, set[Path]]:
        running: list[Path] = []
        composites: set[Path] = set()

        def intercept(
            call: Callable[..., PyTree], args: PyTree, kwargs: PyTree, context: Any
        ) -> PyTree:
            layer = context.module
            if layer.scope is None or context.method_name not in ("__call__", "attend"):
                return call(*args, **kwargs)
            # Attention and cells are one layer each, and a subclass's super() call is not another.
            inside = any(path in composites or path == layer.path for path in running)
            if parts_of(layer):
                composites.add(layer.path)
            running.append(layer.path)
            try:
                output = call(*args, **kwargs)
            finally:
                running.pop()
            if parts_of(layer):
                weights = list(leaves_by_path(layer.variables.get("params", {})))
            else:
                weights = [(name,) for name in own_leaves(layer)]
            return output if inside or not weights else watch(layer.path, weights, output)

        options = {"mutable": nn.DenyList("params"), "rngs": {"params": key}, **example.kwargs}
        with intercepting_all(intercept):
            if forward:
                output = forward(self.rebuilt(leaves))
            else:
                output = self._module.apply(self.rebuilt(leaves), *example.inputs, **options)
                output = output if options["mutable"] is False else output[0]
        paths = (site.path[:-1] for site in self.sites())
        layers = {path[:-1] if path[:-1] in composites else path for path in paths}
        return output, layers


def is_to_linen(module: Module) -> bool:
    return "nnx_class" in vars(module)


def _need_inputs(module: nn.Module, example: Example) -> None:
    if example.inputs or example.kwargs.get("method") is not None or not callable(module):
        return
    for argument in inspect.signature(module.__call__).parameters.values():
        required = argument.default is argument.empty and argument.name not in example.kwargs
        if required and argument.kind == argument.POSITIONAL_OR_KEYWORD:
            raise TypeError(
                f"{type(module).__name__} is a linen module, whose shapes come from an example "
                f"input, but none was given for {argument.name!r}. Pass an array or a "
                "jax.ShapeDtypeStruct, as you would to its init."
            )
