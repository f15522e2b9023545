"""Mark each layer's weights and output in a trace of the model.

A mark is `checkpoint_name`, an identity that survives scan, remat, vmap and jit.
"""

from collections.abc import Mapping

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxinit._base.arguments import is_float
from jaxinit._base.types import Leaf, Path, PyTree

PREFIX = "jaxinit"
WEIGHT, OUTPUT = "weight", "output"


def label(path: Path) -> str:
    return "/".join(path) or "(model)"


def mark(layer: Path, weights: Mapping[Path, Leaf], output: PyTree) -> PyTree:
    """Mark the layer's kernels, or what else it has, and its output's largest array."""
    path = label(layer)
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
