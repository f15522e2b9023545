"""The linen reader: which module holds each parameter, and how it is to be sharded."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxinit._model.parameters import Found, Path
from jaxinit._model.tracing import Traced, trace
from jaxinit._model.trees import Slot, path_names
from jaxinit._sampling.bits import Shape
from jaxinit._sampling.program import current_trace

_Result = TypeVar("_Result")
_TRACE_TOKEN = jax.make_user_context()


def is_box(node: Any) -> bool:
    return isinstance(node, nn.meta.AxisMetadata)


def leaves_by_path(params: Any) -> dict[Path, Any]:
    """Each leaf of a params collection, taken out of its box."""
    boxes = jax.tree.leaves_with_path(params, is_leaf=is_box)
    return {path_names(keys): leaf for keys, box in boxes for leaf in jax.tree.leaves(box)[:1]}


def own_leaves(module: nn.Module) -> dict[str, Any]:
    """The parameters of a bound module itself, as it sees them: one layer of any stack."""
    params = module.variables.get("params", {})
    own = {name: value for name, value in params.items() if not isinstance(value, Mapping)}
    return {path[0]: leaf for path, leaf in leaves_by_path(own).items()}


@contextlib.contextmanager
def intercepting_all(interceptor: Callable[..., Any]) -> Iterator[None]:
    """`nn.intercept_methods` that also reaches each module under `nn.jit`.

    Such a module does not run if JAX has its trace, or its twin's. A new token in JAX's cache key,
    now and each time that a transform has been entered, makes every one of them run.
    """
    traces = [current_trace()]

    def intercept(*arguments: Any) -> Any:
        traces.append(current_trace())
        if traces[-1] != traces[-2]:
            tokens.enter_context(_TRACE_TOKEN(object()))
        try:
            return interceptor(*arguments)
        finally:
            traces.pop()

    with _TRACE_TOKEN(object()), contextlib.ExitStack() as tokens, nn.intercept_methods(intercept):
        yield


def observe(
    run: Callable[[], _Result], outline: Callable[[_Result], Any], root: Path = ()
) -> tuple[_Result, list[Found]]:
    """Run an initialization, and find the parameters in the `outline` of its params collection."""
    # Tracing everything afresh is slow, so that is only done if a module was missed.
    for intercepting in (nn.intercept_methods, intercepting_all):
        recorder = _Recorder()
        with intercepting(recorder.intercept):
            result = run()
        found = recorder.found(outline(result), root)
        if all(item.layer_shape is not None for item in found):
            break
    return result, found


class _Recorder:
    """Notes the modules that run, and their parameters' shapes from inside scan and vmap."""

    def __init__(self) -> None:
        self._modules: dict[Path, dict[type, nn.Module]] = defaultdict(dict)
        self._shapes: dict[Path, Shape] = {}

    def intercept(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = call(*args, **kwargs)
        module = context.module
        if module.scope is not None and module.is_mutable_collection("params"):
            for name, leaf in own_leaves(module).items():
                self._shapes.setdefault((*module.path, name), np.shape(leaf))
            known = self._modules[module.path]
            if isinstance(module, nn.Einsum) and module.einsum_str is None:
                equation = kwargs.get("einsum_str", args[1] if len(args) > 1 else None)
                if not isinstance(equation, str):
                    return result
                module = module.clone(einsum_str=equation)
            known.setdefault(type(module), module)
        return result

    def found(self, params: Any, root: Path) -> list[Found]:
        """Describe an outline of the params collection of the module at `root`, in call order."""
        slots = {p: s for p, s in leaves_by_path(params).items() if isinstance(s, Slot)}
        order = {path: position for position, path in enumerate(self._shapes)}
        return [
            Found(
                slots[path].index,
                path,
                slots[path].shape,
                slots[path].dtype,
                tuple(
                    (path[:depth], module)
                    for depth in range(len(path))
                    for module in self._modules.get(root + path[:depth], {}).values()
                ),
                self._shapes.get(root + path),
            )
            for path in sorted(slots, key=lambda path: order.get(root + path, len(order)))
        ]


def trace_init(
    module: nn.Module, key: Any, inputs: Any, kwargs: Any, *, read: bool
) -> tuple[Traced, list[Found]]:
    """Trace `module.init`, and find its parameters if `read`."""
    if not inputs:
        _need_no_input(module, kwargs)

    def run(key: Any, inputs: Any, kwargs: Any) -> Any:
        return module.init(key, *inputs, **kwargs)

    if not read:
        return trace(run, key, inputs, kwargs), []
    return observe(
        lambda: trace(run, key, inputs, kwargs),
        lambda traced: traced.flat.outline().get("params", {}),
    )


def _need_no_input(module: nn.Module, kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("method") is not None or not callable(module):
        return
    arguments = inspect.signature(module.__call__).parameters.values()
    for argument in arguments:
        required = argument.default is argument.empty and argument.name not in kwargs
        if required and argument.kind == argument.POSITIONAL_OR_KEYWORD:
            raise TypeError(
                f"{type(module).__name__} is a linen module, whose shapes come from an example "
                f"input, but none was given for {argument.name!r}. Pass an array or a "
                "jax.ShapeDtypeStruct, as you would to its init."
            )


def shardings(outline: Any) -> dict[int, Any]:
    """The sharding that each partitioning box asks for, by leaf index."""
    wanted: dict[int, Any] = {}
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    for box in jax.tree.leaves(outline, is_leaf=is_box):
        if isinstance(box, nn.Partitioned) and (has_mesh or box.mesh is not None):
            mesh = box.mesh or jax.sharding.get_abstract_mesh()
            spec: Any = nn.logical_to_mesh_axes(box.names, getattr(box, "rules", None))
            if not isinstance(box, nn.LogicallyPartitioned):
                # Flax itself never resolves the name that scan or vmap gives its axis.
                pairs = zip(box.names, spec, strict=True)
                spec = PartitionSpec(
                    *(a if not isinstance(a, str) or a in mesh.axis_names else b for a, b in pairs)
                )
            sharding = spec if box.mesh is None else NamedSharding(box.mesh, spec)
            wanted |= {slot.index: sharding for slot in jax.tree.leaves(box)}
    return wanted
