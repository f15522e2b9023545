"""`plot`: a picture of initializers, of weights or of reports."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxinit._base.arguments import as_shape, choice, is_float
from jaxinit._base.types import Leaf, PyTree
from jaxinit._display import figures
from jaxinit._display.pictures import KINDS, Series, as_numbers, drawn, natural_kinds
from jaxinit._frameworks import adapter_for
from jaxinit._initializers.registry import as_initializer

_MOST_SERIES, _MOST_ENTRIES = 8, 2**22


def plot(
    init: Any,
    shape: Any = None,
    *,
    dtype: DTypeLike | None = None,
    key: Any = None,
    kind: str | None = None,
    ax: Any = None,
) -> Any:
    """Plot what initializers draw, or weights, or compare reports. Needs matplotlib.

    Args:
        init: An initializer (JAX's too), an array, a model's weights or a `Report`; a list of
            them; or a dict of them by label. Of a model, it shows each kind of matrix.
        shape: The shape to draw. Only initializers need one.
        dtype: The dtype to draw.
        key: The key to draw with.
        kind: "histogram", with the exact density and bounds where they are known; "taps", along
            an upsampling kernel's first spatial axis; "channels", the total weight from each
            input channel to each output; or "singular_values". Left out, it is what suits the
            first initializer: for a bilinear one on a new figure, both taps and channels.
        ax: The axes to draw on; for reports, a pair.

    Returns:
        The matplotlib figure.

    Examples:
        >>> figure = jaxinit.plot([jaxinit.he_normal(), jaxinit.he_uniform()], (100, 100))
        >>> figure.axes[0].get_ylabel()
        'density'
    """
    is_config = isinstance(init, Mapping) and isinstance(init.get("name"), str)
    labelled = isinstance(init, Mapping) and not is_config
    items = list(init.values()) if labelled else init if isinstance(init, list | tuple) else [init]
    labels = list(init) if labelled else None
    if not items:
        raise ValueError("plot needs at least one initializer, array or report.")
    if all(isinstance(item, figures.Plottable) for item in items):
        return items[0].plot(*items[1:], labels=labels, ax=ax)
    if shape is None and not is_config and (found := weights_in(init)):
        labels, series = list(found), [Series(x) for x in found.values()]
    else:
        inits = [as_initializer("init", item) for item in items]
        if shape is None or 0 in as_shape(shape):
            raise ValueError(f"plot needs a shape with entries, such as (256, 256), got {shape}.")
        key = jax.random.key(0) if key is None else key
        series = [drawn(each, key, each.request(as_shape(shape), dtype)) for each in inits]
    kinds = natural_kinds(series[0]) if kind is None else [choice("kind", kind, KINDS)]
    figure, axes = figures.canvas(ax, len(kinds) if ax is None else 1)
    styles = figures.styles(labels, [repr(each.init) for each in series])
    for axis, name in zip(axes, kinds, strict=False):
        KINDS[name](axis, series, styles)
    if kinds[0] != "channels":
        figures.legend(axes[0], shared=len(axes) > 1)
    return figure


def weights_in(model: PyTree) -> dict[str, np.ndarray]:
    """Its matrices, or all its arrays if it has none, pooled where names differ only in numbers."""
    held = adapter_for(model)(model)
    arrays = [
        (v.path, held.leaves[v.index]) for v in held.variables() if is_float(held.leaves[v.index])
    ]
    arrays = [(path, x) for path, x in arrays if x.size and not isinstance(x, jax.ShapeDtypeStruct)]
    if not isinstance(model, Mapping | list | tuple) or any(len(path) > 1 for path, _ in arrays):
        arrays = [
            (path, x) for path, x in arrays if x.ndim > 1 and path[-1:] != ("bias",)
        ] or arrays
    kinds = defaultdict(list)
    for path, x in arrays:
        name = "/".join(path).removeprefix("params/") or "weights"
        kinds[re.sub(r"\d+", "*", name) if len(arrays) > _MOST_SERIES else name].append(x)

    def pooled(own: list[Leaf]) -> np.ndarray:
        if len(own) == 1:
            return as_numbers(own[0])
        stride = sum(x.size for x in own) // _MOST_ENTRIES | 1
        return np.concatenate([as_numbers(np.ravel(x)[::stride]) for x in own])

    largest = sorted(kinds, key=lambda name: -sum(x.size for x in kinds[name]))[:_MOST_SERIES]
    return {name: pooled(own) for name, own in kinds.items() if name in largest}
