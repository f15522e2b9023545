"""Finding the linen module that holds each parameter, by watching an initialization."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinit._base.compat import current_trace, retraced
from jaxinit._base.types import Leaf, Module, Path, PyTree, Shape
from jaxinit._frameworks.known import Around, Site
from jaxinit._frameworks.pytree import path_names

_ORTHOGONAL = ("orthogonal.<locals>.init", "delta_orthogonal.<locals>.init")


def is_box(node: object) -> bool:
    return isinstance(node, nn.meta.AxisMetadata)


def leaves_by_path(collection: PyTree) -> dict[Path, Leaf]:
    """Each leaf of a collection, taken out of its box."""
    boxes = jax.tree.leaves_with_path(collection, is_leaf=is_box)
    return {path_names(keys): leaf for keys, box in boxes for leaf in jax.tree.leaves(box)[:1]}


def own_leaves(module: nn.Module) -> dict[str, Leaf]:
    """The parameters of a bound module itself, as it sees them: one layer of any stack."""
    params = module.variables.get("params", {})
    own = {name: value for name, value in params.items() if not isinstance(value, Mapping)}
    return {path[0]: leaf for path, leaf in leaves_by_path(own).items()}


@contextlib.contextmanager
def intercepting_all(interceptor: Callable[..., PyTree]) -> Iterator[None]:
    """`nn.intercept_methods` that also reaches each module under `nn.jit`.

    Such a module does not run if JAX has its trace, or its twin's. Tracing anew, now and each time
    that a transform has been entered, makes every one of them run.
    """
    traces = [current_trace()]

    def intercept(*arguments: object) -> PyTree:
        traces.append(current_trace())
        if traces[-1] is not traces[-2]:
            contexts.enter_context(retraced())
        try:
            return interceptor(*arguments)
        finally:
            traces.pop()

    with retraced(), contextlib.ExitStack() as contexts, nn.intercept_methods(intercept):
        yield


class Modules:
    """The modules that ran below `root`, and their parameters' shapes inside scan and vmap."""

    def __init__(self, root: Path = (), *, is_apply: bool = False) -> None:
        self._root, self._is_apply = root, is_apply
        self._modules: dict[Path, dict[type, nn.Module]] = defaultdict(dict)
        self.shapes: dict[Path, Shape] = {}

    def intercept(
        self, call: Callable[..., PyTree], args: PyTree, kwargs: PyTree, context: Any
    ) -> PyTree:
        module = context.module
        if module.scope is None or module.is_mutable_collection("params") == self._is_apply:
            return call(*args, **kwargs)
        widen_orthogonal(module)
        result = call(*args, **kwargs)
        for name, leaf in own_leaves(module).items():
            self.shapes.setdefault((*module.path, name), np.shape(leaf))
        known = self._modules[module.path]
        if isinstance(module, nn.Einsum) and module.einsum_str is None:
            equation = kwargs.get("einsum_str", args[1] if len(args) > 1 else None)
            if not isinstance(equation, str):
                return result
            module = module.clone(einsum_str=equation)
        known.setdefault(type(module), module)
        return result

    def sites(self, indices: Mapping[Path, int]) -> list[Site]:
        """The parameters at these paths below the root, in the order of their modules' calls."""
        root, order = self._root, {path: position for position, path in enumerate(self.shapes)}

        def around(path: Path) -> Around:
            above = (path[:depth] for depth in range(len(path)))
            return tuple((at, m) for at in above for m in self._modules.get(root + at, {}).values())

        return [
            Site(indices[path], path, around(path), self.shapes.get(root + path))
            for path in sorted(indices, key=lambda path: order.get(root + path, len(order)))
        ]


def observed(run: Callable[[], PyTree], root: Path = ()) -> tuple[PyTree, Modules]:
    """Run a function that makes and returns the variables of the module at `root`."""
    seen = Modules(root)
    with nn.intercept_methods(seen.intercept):
        variables = run()
    # Tracing everything anew is slow, so that is only done if a module was missed.
    if any(root + path not in seen.shapes for path in leaves_by_path(variables.get("params", {}))):
        seen = Modules(root)
        with intercepting_all(seen.intercept):
            run()
    return variables, seen


def widen_orthogonal(module: Module) -> None:
    """JAX has no QR below float32, and raises even for a kernel that a scheme then replaces."""
    for name in ("kernel_init", "recurrent_kernel_init"):
        init: Any = vars(module).get(name)
        is_orthogonal = getattr(init, "__qualname__", None) in _ORTHOGONAL
        if is_orthogonal and jnp.dtype(getattr(module, "param_dtype", float)).itemsize < 4:
            object.__setattr__(module, name, functools.partial(_in_float32, init))


def _in_float32(init: Callable[..., Array], key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    return init(key, shape, jnp.float32).astype(dtype)
