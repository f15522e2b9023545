"""The nnx reader: which module holds each parameter, and how it is to be sharded."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxinit._model.layers import flax_class
from jaxinit._model.parameters import Found, Path
from jaxinit._model.trees import Slot, nnx_types, path_names
from jaxinit._sampling.bits import Shape

Modules = tuple[tuple[Path, Any], ...]


def _with_bias(kernel: Any, bias: Any) -> dict[str, Any]:
    return {"kernel": kernel, "bias": bias}


def _conv_transpose(m: Any) -> dict[str, Any]:
    channels = (m.in_features, m.out_features)[:: -1 if m.transpose_kernel else 1]
    return _with_bias((*m.kernel_size, *channels), (m.out_features,))


def _linear_general(m: Any) -> dict[str, Any]:
    batch = tuple(m.batch_axis.values())
    return _with_bias((*batch, *m.in_features, *m.out_features), (*batch, *m.out_features))


def _norm(features: int) -> dict[str, Any]:
    return {"scale": (features,), "bias": (features,)}


# A stack made by nnx.vmap keeps the single layer's attributes, and they give its shapes.
_LAYER_SHAPES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Linear": lambda m: _with_bias((m.in_features, m.out_features), (m.out_features,)),
    "LinearGeneral": _linear_general,
    "Einsum": lambda m: _with_bias(m.kernel_shape, m.bias_shape),
    "Conv": lambda m: _with_bias(
        (*m.kernel_size, m.in_features // m.feature_group_count, m.out_features), (m.out_features,)
    ),
    "ConvTranspose": _conv_transpose,
    "Embed": lambda m: {"embedding": (m.num_embeddings, m.features)},
    "PReLU": lambda m: {"negative_slope": ()},
    "LoRA": lambda m: {
        "lora_a": (m.in_features, m.lora_a.get_raw_value().shape[-1]),
        "lora_b": (m.lora_a.get_raw_value().shape[-1], m.out_features),
    },
    "GroupNorm": lambda m: _norm(m.num_groups * m.group_size),
    **dict.fromkeys(
        ("BatchNorm", "LayerNorm", "RMSNorm", "InstanceNorm"), lambda m: _norm(m.num_features)
    ),
}


def _layer_shape(module: Any, name: str) -> Shape | None:
    cls = flax_class(module, _LAYER_SHAPES)
    shape = _LAYER_SHAPES[cls](module).get(name) if cls else None
    return None if shape is None else tuple(shape)


def walk(node: Any, path: Path = (), around: Modules = ()) -> Iterator[tuple[Path, Any, Modules]]:
    """Yield each module and variable, under every path that it has, with the modules around it."""
    types = nnx_types()
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda n: isinstance(n, types)):
        if not isinstance(child, types) or any(child is module for _, module in around):
            continue
        here = path + path_names(keys)
        yield here, child, around
        if not isinstance(child, nnx.Variable):
            for name, attribute in vars(child).items():
                yield from walk(attribute, (*here, str(name)), (*around, (here, child)))


def found(outline: Any) -> list[Found]:
    """Find the parameters in an outline of a model."""
    parameters = []
    for path, node, around in walk(outline):
        if not isinstance(node, nnx.Param):
            continue
        for keys, slot in jax.tree.leaves_with_path(node.get_raw_value()):
            if isinstance(slot, Slot):
                shape = _layer_shape(around[-1][1], path[-1]) if around else None
                full = path + path_names(keys)
                parameters.append(Found(slot.index, full, slot.shape, slot.dtype, around, shape))
    return parameters


def shardings(outline: Any) -> dict[int, Any]:
    """The sharding that each variable's metadata asks for, by leaf index."""
    wanted = {}
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    for _, node, _ in walk(outline):
        metadata = node.get_metadata() if isinstance(node, nnx.Variable) else {}
        slot = node.get_raw_value() if metadata.get("out_sharding") else None
        if not isinstance(slot, Slot):
            continue
        sharding, mesh = nnx.get_partition_spec(node).get_raw_value(), metadata.get("mesh")
        if isinstance(sharding, PartitionSpec):
            # Under vmap the metadata may lack the new axis, while Flax's own constraint has it.
            if len(sharding) < len(slot.shape) and metadata["eager_sharding"]:
                continue
            sharding = NamedSharding(mesh, sharding) if mesh else sharding if has_mesh else None
        wanted[slot.index] = sharding
    return wanted
