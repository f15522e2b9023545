"""Mark each layer's weights and output in a trace of the model, for linen and nnx.

A mark is `checkpoint_name`, an identity that survives scan, remat, vmap and jit.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxinit._model.layers import parts_of
from jaxinit._model.parameters import Path
from jaxinit._model.trees import Flat, nnx_types, substituted

PREFIX = "jaxinit"
WEIGHT, OUTPUT = "weight", "output"
_PATH = "jaxinit_layer_path"


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def label(path: Path) -> str:
    return "/".join(path) or "(model)"


def _mark(path: str, weights: Mapping[Path, Any], output: Any) -> Any:
    """Mark the layer's kernels, or what else it has, and its output's largest array."""
    weights = {at: leaf for at, leaf in weights.items() if is_float(leaf)}
    main = [leaf for at, leaf in weights.items() if at[-1] in ("kernel", "embedding")]
    for leaf in main or [w for at, w in weights.items() if at[-1] != "bias"]:
        checkpoint_name(leaf, f"{PREFIX}:{WEIGHT}:{path}")
    leaves, structure = jax.tree.flatten(output)
    floats = [leaf for leaf in leaves if is_float(leaf)]
    if not floats:
        return output
    # A cell returns its output twice, once in the carry. Both must pass through the one mark.
    chosen = max(reversed(floats), key=lambda leaf: leaf.size)
    marked = checkpoint_name(chosen, f"{PREFIX}:{OUTPUT}:{path}")
    return jax.tree.unflatten(structure, [marked if x is chosen else x for x in leaves])


def run_linen(
    module: Any, variables: Any, key: Any, inputs: Any, kwargs: Any
) -> tuple[Any, set[str]]:
    """Run the module with marks. Return its output, and the names of all its layers."""
    import flax.linen as nn

    from jaxinit._model.linen import intercepting_all, leaves_by_path, own_leaves

    running: list[Path] = []
    composites: set[Path] = set()

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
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
            weights = leaves_by_path(layer.variables.get("params", {}))
        else:
            weights = {(name,): leaf for name, leaf in own_leaves(layer).items()}
        return output if inside or not weights else _mark(label(layer.path), weights, output)

    options = {"mutable": nn.DenyList("params"), "rngs": {"params": key}} | kwargs
    with intercepting_all(intercept):
        output = module.apply(variables, *inputs, **options)
    paths = (path[:-1] for path in leaves_by_path(variables.get("params", {})))
    layers = {label(path[:-1] if path[:-1] in composites else path) for path in paths}
    return output if options["mutable"] is False else output[0], layers


def run_nnx(model: Any, inputs: Any, kwargs: Any) -> tuple[Any, set[str]]:
    """Mark the model, a copy, and run it. Return its output, and the names of all its layers."""
    from flax import nnx

    from jaxinit._model.nnx import walk

    # The call may advance an argument's state, such as the counts of `rngs=`.
    inputs, kwargs = substituted((inputs, kwargs), nnx_types(), lambda node: Flat.of(node).build())
    layers: dict[int, tuple[Path, Any]] = {}
    for _, node, around in walk(model):
        if isinstance(node, nnx.Param):
            path, layer = next((each for each in around if parts_of(each[1])), around[-1])
            layers.setdefault(id(layer), (path, layer))
    for path, layer in layers.values():
        # Unlike a wrapper, the class and a static attribute pass through nnx's transforms.
        setattr(layer, _PATH, label(path))
        object.__setattr__(layer, "__class__", _marking(layer.__class__))
    return model(*inputs, **kwargs), {label(path) for path, _ in layers.values()}


@functools.cache
def _marking(cls: type) -> type:
    from flax import nnx

    from jaxinit._model.nnx import walk

    def marked(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(cls, name))  # nnx.Sequential reads the signature
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            output = getattr(cls, name)(self, *args, **kwargs)
            weights = {
                path: node.get_value()
                for path, node, around in walk(self)
                if isinstance(node, nnx.Param) and (len(around) == 1 or parts_of(self))
            }
            return _mark(getattr(self, _PATH), weights, output)

        return method

    names = [name for name in ("__call__", "attend") if any(name in vars(c) for c in cls.__mro__)]
    return type(cls)(cls.__name__, (cls,), {name: marked(name) for name in names})
