"""Each kind of picture of an array."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from jax import Array

from jaxinit._base.text import plain
from jaxinit._base.types import Leaf
from jaxinit._display import figures
from jaxinit._initializers.base import NamedInitializer, Recipe
from jaxinit._initializers.bilinear import Bilinear, BilinearFiller
from jaxinit._initializers.compose import Scaled
from jaxinit._initializers.foreign import Foreign
from jaxinit._initializers.laws import Elementwise
from jaxinit._initializers.orthogonal import Orthogonal
from jaxinit._initializers.request import Request

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Styles: TypeAlias = Sequence[dict[str, Any]]
_BINS = 80
_SPIKE = 0.05  # the share of entries from which one value is drawn by itself


class Series(NamedTuple):
    """An array, and what drew it if that is known."""

    values: np.ndarray
    init: NamedInitializer | None = None
    request: Request | None = None

    @property
    def recipe(self) -> Recipe | None:
        """Its initializer's, inside any scaling."""
        recipe = self.init.recipe if self.init else None
        while isinstance(recipe, Scaled):
            recipe = recipe.init.recipe
        return recipe


def as_numbers(x: Leaf) -> np.ndarray:
    return np.asarray(x).astype(complex if x.dtype.kind == "c" else float)


def drawn(init: NamedInitializer, key: Array, request: Request) -> Series:
    # Another library's function is shown as it is, without the wide draw that we would give it.
    function = init.recipe.function if isinstance(init.recipe, Foreign) and not init.call else init
    return Series(as_numbers(function(key, request.shape, request.dtype)), init, request)


def natural_kinds(series: Series) -> list[str]:
    if isinstance(recipe := series.recipe, Bilinear | BilinearFiller):
        return ["taps", "channels"]
    is_orthogonal = isinstance(recipe, Orthogonal) or repr(recipe).endswith("orthogonal")  # JAX's
    return ["singular_values" if is_orthogonal else "histogram"]


def _histogram(axis: "Axes", series: Sequence[Series], styles: Styles) -> None:
    for each, style in zip(series, styles, strict=True):
        finite = each.values.real[np.isfinite(each.values)]
        look = {name: value for name, value in style.items() if name != "marker"}
        values, counts = np.unique(finite, return_counts=True)
        is_spike = counts >= max(_SPIKE * finite.size, min(5, finite.size))
        rest = np.repeat(values[~is_spike], counts[~is_spike])
        if rest.size:
            # Each has its own bins, so that a bound falls on an edge.
            density, edges = np.histogram(rest, _BINS, density=True)
            axis.stairs(density * rest.size / finite.size, edges, linewidth=1.6, **look)
            _exact(axis, each, np.linspace(rest.min(), rest.max(), 400), style["color"])
            look["gid"] = None
        for value, count in zip(values[is_spike], counts[is_spike], strict=True):
            axis.axvline(value, ymax=0.92, linewidth=2.5, **look)
            text = f"{count / finite.size:.0%} at {value + 0.0:.3g}"
            axis.text(
                value, 0.93, text, transform=axis.get_xaxis_transform(), ha="center", fontsize=9
            )
            axis.margins(y=0.2)
            look["gid"] = None
        if lost := each.values.size - finite.size:
            axis.plot(
                [], [], "x", color=style["color"], label=f"{lost} not finite", gid=figures.LISTED
            )
    real = " (real part)" if any(each.values.dtype.kind == "c" for each in series) else ""
    axis.set(xlabel=f"weight{real}", ylabel="density")
    axis.set_ylim(bottom=0)


def _exact(axis: "Axes", series: Series, x: np.ndarray, colour: str) -> None:
    """Draw the exact density and the bounds, where they are known."""
    if series.init is None or series.request is None:
        return
    recipe, request = series.init.recipe, series.request
    while isinstance(recipe, Scaled):
        request, recipe = recipe.inner(request), recipe.init.recipe
    factor = request.factor
    if not isinstance(recipe, Elementwise) or recipe.array_rank or np.ndim(factor) or not factor:
        return
    law = recipe.law(request)
    low, high = law.bounds()
    if request.dtype.kind == "c" or not low < high:
        return

    def once(label: str) -> dict[str, Any]:
        is_listed = label in axis.get_legend_handles_labels()[1]
        return {} if is_listed else {"label": label, "gid": figures.LISTED}

    density = law.density(x / factor) / abs(factor)
    axis.plot(x, density, color="black", linewidth=0.8, **once("exact density"))
    span = x[-1] - x[0]
    for bound in (low * factor, high * factor):
        if x[0] - span / 2 <= bound <= x[-1] + span / 2:
            axis.axvline(bound, color=colour, linestyle=":", linewidth=1, **once("bound"))


def _by_channels(series: Series) -> np.ndarray:
    """A kernel as (*taps, inputs, outputs)."""
    if series.values.ndim < 3:
        shape = series.values.shape
        raise ValueError(f"Taps need a shape (*taps, inputs, outputs), got {shape}.")
    channels = getattr(series.recipe, "channels", None) or (-2, -1)
    return np.moveaxis(series.values.real, channels, (-2, -1))


def _taps(axis: "Axes", series: Sequence[Series], styles: Styles) -> None:
    for each, style in zip(series, styles, strict=True):
        kernel = _by_channels(each)[..., 0, 0]
        lines = kernel.reshape(len(kernel), -1)
        taps = lines[:, abs(lines).sum(0).argmax()]
        axis.plot(np.arange(len(taps)) - (len(taps) - 1) / 2, taps, **style)
    axis.set(xlabel="tap, from the kernel's centre", ylabel="weight, in the strongest column")
    axis.set_ylim(bottom=min(0, axis.get_ylim()[0]))


def _channels(axis: "Axes", series: Sequence[Series], styles: Styles) -> None:
    axis.set_axis_off()
    for position, (each, style) in enumerate(zip(series, styles, strict=True)):
        kernel = _by_channels(each)
        totals = abs(kernel).reshape(-1, *kernel.shape[-2:]).sum(0)
        panel = axis.inset_axes(((position + 0.2) / len(series), 0.1, 0.75 / len(series), 0.8))
        panel.imshow(totals, cmap="Greys", vmin=0, vmax=1.3 * totals.max() or 1)
        panel.set(xlabel="output channel", ylabel="input channel" * (not position))
        panel.set_title(plain(style["label"]), color=style["color"], fontsize=9, parse_math=False)
        panel.locator_params(integer=True, nbins=4, min_n_ticks=1)


def _singular_values(axis: "Axes", series: Sequence[Series], styles: Styles) -> None:
    for each, style in zip(series, styles, strict=True):
        recipe = each.recipe
        given = recipe.column_axis if type(recipe) is Orthogonal else None
        columns = np.moveaxis(each.values, -1 if given is None else given, -1)
        values = np.linalg.svd(columns.reshape(-1, columns.shape[-1]), compute_uv=False)
        axis.plot(range(1, len(values) + 1), values, markevery=0.1, markersize=4, **style)
    axis.set(xlabel="rank", ylabel="singular value")
    axis.set_ylim(0, 1.2 * axis.get_ylim()[1])


KINDS: dict[str, Callable[["Axes", Sequence[Series], Styles], None]] = {
    "histogram": _histogram,
    "taps": _taps,
    "channels": _channels,
    "singular_values": _singular_values,
}
