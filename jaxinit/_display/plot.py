"""`plot`: a picture of what initializers draw."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxinit._base.arguments import as_shape, choice
from jaxinit._display import figures
from jaxinit._initializers.base import NamedInitializer, Recipe
from jaxinit._initializers.bilinear import Bilinear, BilinearFiller
from jaxinit._initializers.compose import Scaled
from jaxinit._initializers.foreign import Foreign
from jaxinit._initializers.laws import Elementwise
from jaxinit._initializers.orthogonal import Orthogonal
from jaxinit._initializers.registry import as_initializer
from jaxinit._initializers.request import Request

_BINS = 80


def plot(
    init: Any,
    shape: Any = None,
    *,
    dtype: DTypeLike | None = None,
    key: Any = None,
    kind: str | None = None,
    ax: Any = None,
) -> Any:
    """Plot what initializers draw, or compare reports, and return the figure. Needs matplotlib.

    Args:
        init: An initializer (JAX's too) or a `Report`; a list of them; or a dict by label.
        shape: The shape to draw. Reports need none.
        dtype: The dtype to draw.
        key: The key to draw with.
        kind: "histogram", with the exact density and bounds where they are known; "taps", along
            an upsampling kernel's first spatial axis; or "singular_values". Left out, it is what
            suits the first initializer.
        ax: The axes to draw on; for reports, a pair.

    Example:
        >>> figure = jaxinit.plot([jaxinit.he_normal(), jaxinit.he_uniform()], (100, 100))
        >>> figure.axes[0].get_ylabel()
        'density'
    """
    labelled = isinstance(init, Mapping) and not isinstance(init.get("name"), str)
    items = list(init.values()) if labelled else init if isinstance(init, list | tuple) else [init]
    labels = list(init) if labelled else None
    if not items:
        raise ValueError("plot needs at least one initializer or report.")
    if all(isinstance(item, figures.Plottable) for item in items):
        return items[0].plot(*items[1:], labels=labels, ax=ax)
    inits = [as_initializer("init", item) for item in items]
    if shape is None or 0 in as_shape(shape):
        raise ValueError(f"plot needs a shape with entries, such as (256, 256), got {shape}.")
    draw = _KINDS[_natural_kind(inits[0]) if kind is None else choice("kind", kind, _KINDS)]
    requests = [each.request(as_shape(shape), dtype) for each in inits]
    key = jax.random.key(0) if key is None else key
    # Another library's function is shown as it is, without the wide draw that we would give it.
    functions = [
        each.recipe.function if isinstance(each.recipe, Foreign) and not each.call else each
        for each in inits
    ]
    samples = [
        np.asarray(f(key, r.shape, r.dtype)) for f, r in zip(functions, requests, strict=True)
    ]
    samples = [x.astype(complex if x.dtype.kind == "c" else float) for x in samples]
    figure, (axis,) = figures.canvas(ax, 1)
    draw(axis, inits, requests, samples, figures.styles(labels, list(map(repr, inits))))
    figures.legend(axis)
    return figure


def _unscaled(init: NamedInitializer) -> Recipe:
    return _unscaled(init.recipe.init) if isinstance(init.recipe, Scaled) else init.recipe


def _natural_kind(init: NamedInitializer) -> str:
    recipe = _unscaled(init)
    if isinstance(recipe, Bilinear | BilinearFiller):
        return "taps"
    is_orthogonal = isinstance(recipe, Orthogonal) or repr(recipe).endswith("orthogonal")  # JAX's
    return "singular_values" if is_orthogonal else "histogram"


def _histogram(axis: Any, inits: Any, requests: Any, samples: Any, styles: Any) -> None:
    values = [sample.real[np.isfinite(sample)] for sample in samples]
    for own, style in zip(values, styles, strict=True):
        # Each has its own bins, so that a bound or a pile falls on an edge.
        density, edges = np.histogram(own, _BINS, density=True)
        axis.stairs(density, edges, linewidth=1.6, **{k: style[k] for k in style if k != "marker"})
    for init, request, own, style in zip(inits, requests, values, styles, strict=True):
        _exact(axis, init, request, np.linspace(own.min(), own.max(), 400), style["color"])
    real = " (real part)" if any(sample.dtype.kind == "c" for sample in samples) else ""
    axis.set(xlabel=f"weight{real}", ylabel="density")


def _exact(axis: Any, init: NamedInitializer, request: Request, x: np.ndarray, colour: str) -> None:
    """Draw the exact density and the bounds, where they are known."""
    recipe = init.recipe
    while isinstance(recipe, Scaled):
        request, recipe = recipe.inner(request), recipe.init.recipe
    factor = request.factor
    if not isinstance(recipe, Elementwise) or recipe.array_rank or np.ndim(factor) or not factor:
        return
    law = recipe.law(request)
    low, high = law.bounds()
    if request.dtype.kind == "c" or not low < high:
        return

    def once(label: str) -> dict[str, str]:
        is_listed = label in axis.get_legend_handles_labels()[1]
        return {} if is_listed else {"label": label, "gid": figures.LISTED}

    density = law.density(x / factor) / abs(factor)
    axis.plot(x, density, color="black", linewidth=0.8, **once("exact density"))
    span = x[-1] - x[0]
    for bound in (low * factor, high * factor):
        if x[0] - span / 2 <= bound <= x[-1] + span / 2:
            axis.axvline(bound, color=colour, linestyle=":", linewidth=1, **once("bound"))


def _taps(axis: Any, inits: Any, _: Any, samples: Any, styles: Any) -> None:
    for init, sample, style in zip(inits, samples, styles, strict=True):
        channels = getattr(_unscaled(init), "channels", None) or (-2, -1)
        if sample.ndim < 3:
            raise ValueError(f"Taps need a shape (*taps, inputs, outputs), got {sample.shape}.")
        kernel = np.moveaxis(sample.real, channels, (-2, -1))[..., 0, 0]
        lines = kernel.reshape(len(kernel), -1)
        taps = lines[:, abs(lines).sum(0).argmax()]
        axis.plot(np.arange(len(taps)) - (len(taps) - 1) / 2, taps, **style)
    axis.set(xlabel="tap, from the kernel's centre", ylabel="weight, in the strongest column")
    axis.set_ylim(bottom=min(0, axis.get_ylim()[0]))


def _singular_values(axis: Any, inits: Any, _: Any, samples: Any, styles: Any) -> None:
    for init, sample, style in zip(inits, samples, styles, strict=True):
        recipe = _unscaled(init)
        given = recipe.column_axis if type(recipe) is Orthogonal else None
        columns = np.moveaxis(sample, -1 if given is None else given, -1)
        values = np.linalg.svd(columns.reshape(-1, columns.shape[-1]), compute_uv=False)
        axis.plot(range(1, len(values) + 1), values, markevery=0.1, markersize=4, **style)
    axis.set(xlabel="rank", ylabel="singular value")
    axis.set_ylim(0, 1.2 * axis.get_ylim()[1])


_KINDS = {"histogram": _histogram, "taps": _taps, "singular_values": _singular_values}
