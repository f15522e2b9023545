"""The adapter for Flax's nnx, whose modules hold their variables."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core.spmd import get_logical_axis_rules
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxinit._base.objects import copied, map_in_order
from jaxinit._base.types import Leaf, Module, Path, Placement, PyTree
from jaxinit._frameworks.known import Around, Site
from jaxinit._frameworks.pytree import (
    Example,
    Forward,
    KeySource,
    Model,
    Redraw,
    Variable,
    Watch,
    path_names,
    refuse_wrapper,
)
from jaxinit._frameworks.tables import nnx_layer_shape, parts_of

_PATH, _WATCH = "jaxinit_layer_path", "jaxinit_watch"


def _is_node(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def adapter_for(thing: object) -> type[Model] | None:
    if isinstance(thing, type):
        return Nnx if issubclass(thing, nnx.Pytree) else None
    return Nnx if any(map(_is_node, jax.tree.leaves(thing, is_leaf=_is_node))) else None


def walk(
    node: PyTree, path: Path = (), around: Around = ()
) -> Iterator[tuple[Path, Module, Around]]:
    """Yield each module and variable, under every path that it has, with the modules around it."""
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=_is_node):
        if not _is_node(child) or any(child is module for _, module in around):
            continue
        here = path + path_names(keys)
        yield here, child, around
        if not _is_variable(child):
            for name, attribute in vars(child).items():
                yield from walk(attribute, (*here, str(name)), (*around, (here, child)))


def _content(holder: Module) -> PyTree:
    """What a variable stores, with no hook run."""
    raw = holder.get_raw_value() if _is_variable(holder) else holder
    return raw[...] if isinstance(raw, jax.Ref) else raw


def _params_key(rngs: nnx.Rngs) -> Array | None:
    return next((rngs[name].key[...] for name in ("params", "default") if name in rngs), None)


class Nnx(Model):
    def __init__(self, value: PyTree) -> None:
        self.value, self.leaves = value, []
        self._bridge: Any = None
        self._holders: dict[int, tuple[Module, list[int]]] = {}  # variables, and arrays outside any
        for holder in jax.tree.leaves(self.as_state(value), is_leaf=_is_variable):
            own = self._holders.setdefault(id(holder), (holder, []))[1]
            for leaf in jax.tree.leaves(_content(holder)):
                own.append(len(self.leaves))
                self.leaves.append(leaf)

    @classmethod
    def create(cls, model: Module, key: PyTree, example: Example, *, observe: bool) -> Model:
        if _is_node(model):
            raise TypeError(
                f"init got an nnx model, {type(model).__name__}, which is initialized already. Use "
                "jaxinit.reinit(model, key, scheme=...), or pass "
                "lambda key: Model(rngs=nnx.Rngs(key))."
            )
        return super().create(model, key, example, observe=observe)

    @classmethod
    def holds_values(cls, model: Module) -> bool:
        return not isinstance(model, type)

    @classmethod
    def is_layer_class(cls, layer: type) -> bool:
        return True

    @classmethod
    def methods_with(cls, layer: type, redraw: Redraw) -> dict[str, object]:
        construct = layer.__init__  # type: ignore[misc]
        arguments = inspect.signature(construct).parameters
        takes_rngs = "rngs" in arguments or any(a.kind == a.VAR_KEYWORD for a in arguments.values())

        @functools.wraps(construct)
        def __init__(self: Module, *args: object, **kwargs: object) -> None:
            rngs = next((a for a in (*args, *kwargs.values()) if isinstance(a, nnx.Rngs)), None)
            if not takes_rngs:
                kwargs.pop("rngs", None)
            like = None if rngs is None else _params_key(rngs)
            settings = [a for a in (*args, *kwargs.values()) if a is not rngs]
            with redraw.starting(type(self), settings, like):
                construct(self, *args, **kwargs)

            def key() -> Array:
                if rngs is None:
                    raise TypeError(f"{layer.__name__} needs rngs= to draw its parameters.")
                return rngs.params()

            # A module that was passed in, such as LoRA's base, is not this layer's to change.
            given = {id(node) for _, node, _ in walk((args, tuple(kwargs.values())))}
            model = cls(self)
            others = {i for key, (_, held) in model._holders.items() if key in given for i in held}
            every = {site.index for site in model.sites()}
            if every and every <= others:
                refuse_wrapper(self)
            keys = KeySource(key, like)
            for variable, value in model._contents(redraw(model, every - others, keys, None, True)):
                if isinstance(raw := variable.get_raw_value(), jax.Ref):
                    raw[...] = value
                else:
                    variable.set_raw_value(value)

        return {"__init__": __init__}

    def sites(self) -> list[Site]:
        found = []
        for path, node, around in walk(self.value):
            if isinstance(node, nnx.Param) and id(node) in self._holders:
                shape = nnx_layer_shape(around[-1][1], path[-1]) if around else None
                inner = jax.tree.leaves_with_path(node.get_raw_value())
                for (keys, leaf), index in zip(inner, self._holders[id(node)][1], strict=True):
                    if hasattr(leaf, "shape"):
                        found.append(Site(index, path + path_names(keys), around, shape))
            elif isinstance(node, nnx.WeightNorm):  # older versions hold its scales as bare arrays
                for name, scale in (node.scales or {}).items():
                    if not _is_variable(scale):
                        where = (*path, "scales", *map(str, name))
                        found.append(
                            Site(self._holders[id(scale)][1][0], where, (*around, (path, node)))
                        )
        return self._bridge.extend(found) if self._bridge else found

    def variables(self) -> list[Variable]:
        state = jax.tree.leaves_with_path(self.as_state(self.value), is_leaf=_is_variable)
        named = {(path_names(keys), id(holder)) for keys, holder in state}
        named |= {
            (path, id(node)) for path, node, _ in walk(self.value) if id(node) in self._holders
        }
        found = []
        for path, key in sorted(named):
            holder, held = self._holders[key]
            is_optional = isinstance(holder, nnx.RngState | nnx.Cache | nnx.Intermediate)
            inner = jax.tree.leaves_with_path(
                holder.get_raw_value() if _is_variable(holder) else holder
            )
            for (keys, leaf), index in zip(inner, held, strict=False):
                found += [Variable(index, path + path_names(keys), "", is_optional)] * hasattr(
                    leaf, "shape"
                )
        return found

    def parameter_tree(self, values: Mapping[int, object]) -> PyTree:
        def holding(variable: Module) -> Module:
            held = iter(self._holders[id(variable)][1])
            content = jax.tree.map(lambda _: values.get(next(held)), variable.get_raw_value())
            return variable.copy(content, hijax=False, ref=False)

        params = nnx.filter_state(self.as_state(self.value), nnx.Param)
        return jax.tree.map(holding, params, is_leaf=_is_variable)

    @classmethod
    def as_stored(cls, value: PyTree) -> PyTree:
        return jax.tree.map(_content, cls.as_state(value), is_leaf=_is_variable)

    def _contents(self, leaves: Mapping[int, Leaf]) -> Iterator[tuple[Module, PyTree]]:
        """Each holder of one of these leaves, and what it is to store."""
        for holder, held in self._holders.values():
            if any(index in leaves for index in held):
                new = iter([leaves.get(index, self.leaves[index]) for index in held])
                old = holder.get_raw_value() if _is_variable(holder) else holder
                yield holder, map_in_order(lambda _: next(new), old)  # noqa: B023

    def rebuilt(self, leaves: Mapping[int, Leaf], **metadata: bool) -> PyTree:
        changed = {id(holder): value for holder, value in self._contents(leaves)}
        replaced = {
            key: holder.copy(changed[key] if key in changed else _content(holder), **metadata)
            for key, (holder, _) in self._holders.items()
            if _is_variable(holder)
        }
        modules = [node for _, node, _ in walk(self.value) if not _is_variable(node)]
        # Flax's own records in a module note the trace in which it was made.
        records = (v for m in modules for k, v in vars(m).items() if k.startswith("_pytree__"))
        own = {id(item) for item in (*modules, *records)}
        return copied(
            self.value, changed | replaced,
            lambda item: id(item) in own or type(item).__name__ == "TraceState",
        )  # fmt: skip

    def stand_in(self, leaves: Mapping[int, Leaf]) -> PyTree:
        model = self.rebuilt(leaves, hijax=False, ref=False)
        if self._bridge:
            self._bridge.label(model)
        return model

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        if any(isinstance(node, nnx.bridge.ToNNX) for _, node, _ in walk(self.value)):
            from jaxinit._frameworks.bridge import ToNnxCalls

            self._bridge = ToNnxCalls()
        with self._bridge.observing() if self._bridge else contextlib.nullcontext():
            yield

    @classmethod
    def as_state(cls, value: PyTree) -> PyTree:
        return value if isinstance(value, nnx.State) else nnx.split(value, graph=True)[1]

    def shardings(self) -> dict[int, Placement]:
        wanted: dict[int, Placement] = {}
        current = jax.sharding.get_abstract_mesh()
        for holder, held in self._holders.values():
            metadata = holder.get_metadata() if _is_variable(holder) else {}
            names, mesh = metadata.get("out_sharding"), metadata.get("mesh")
            if isinstance(names, Sharding):
                wanted |= dict.fromkeys(held, names)
            elif isinstance(names, tuple | list | PartitionSpec) and (mesh or not current.empty):
                rules = dict((*get_logical_axis_rules(), *metadata.get("sharding_rules", ())))
                axes = [rules.get(name, name) if isinstance(name, str) else name for name in names]
                # A name that no rule maps, such as that of a stack's axis, splits nothing.
                known = (mesh or current).axis_names
                spec = PartitionSpec(
                    *(None if isinstance(a, str) and a not in known else a for a in axes)
                )
                for index in held:
                    # Under vmap the metadata may lack the new axis. Flax's constraint has it.
                    if len(spec) >= np.ndim(self.leaves[index]) or not metadata["eager_sharding"]:
                        wanted[index] = NamedSharding(mesh, spec) if mesh else spec
        return wanted

    def watched(
        self,
        leaves: Mapping[int, Leaf],
        key: Array,
        example: Example,
        forward: Forward | None,
        watch: Watch,
    ) -> tuple[PyTree, set[Path]]:
        model = self.stand_in(leaves)
        layers: dict[int, tuple[Path, Module]] = {}
        for _, node, around in walk(model):
            # The reader finds the layers that a bridge hides.
            if (
                isinstance(node, nnx.Param)
                and around
                and not isinstance(around[-1][1], nnx.bridge.ToNNX)
            ):
                path, layer = next((each for each in around if parts_of(each[1])), around[-1])
                layers.setdefault(id(layer), (path, layer))
        for path, layer in layers.values():
            # Unlike a wrapper, the class and static attributes pass through nnx's transforms.
            setattr(layer, _PATH, path)
            setattr(layer, _WATCH, watch)
            object.__setattr__(layer, "__class__", _watching(layer.__class__))
        output = forward(model) if forward else self.call(model, example)
        return output, {path for path, _ in layers.values()}


@functools.cache
def _watching(cls: type) -> type:
    def watching(name: str) -> Callable[..., PyTree]:
        @functools.wraps(getattr(cls, name))  # nnx.Sequential reads the signature
        def method(self: Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
            output = getattr(cls, name)(self, *args, **kwargs)
            weights = {
                path
                for path, node, around in walk(self)
                if isinstance(node, nnx.Param) and (len(around) == 1 or parts_of(self))
            }
            return getattr(self, _WATCH)(getattr(self, _PATH), weights, output)

        return method

    names = [name for name in ("__call__", "attend") if any(name in vars(c) for c in cls.__mro__)]
    return type(cls)(cls.__name__, (cls,), {name: watching(name) for name in names})
