"""Flax's bridge: the modules of one API that a wrapper of the other hides."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flax.linen as nn
from flax import nnx

from jaxinit._base.types import Module, Path, PyTree
from jaxinit._frameworks.known import Site
from jaxinit._frameworks.linen_modules import Modules
from jaxinit._frameworks.nnx import Nnx, walk


def inside_to_linen(wrapper: Module, at: Path, sites: Sequence[Site]) -> list[Site]:
    """The sites of a `ToLinen` at this path, with the nnx modules that it builds."""

    def build() -> Module:
        rngs = {} if wrapper.skip_rng else {"rngs": nnx.Rngs(0)}
        return wrapper.nnx_class(*wrapper.args, **wrapper.kwargs, **rngs)

    return _extended(sites, at, Nnx(nnx.eval_shape(build)).sites())


def _extended(sites: Sequence[Site], at: Path, inner: Iterable[Site]) -> list[Site]:
    known = {at + site.path: site for site in inner}

    def extended(site: Site) -> Site:
        if (own := known.get(site.path)) is None:
            return site
        around = (
            *(pair for pair in site.around if len(pair[0]) <= len(at)),
            *((at + p, m) for p, m in own.around),
        )
        return site._replace(around=around, layer_shape=own.layer_shape)

    return list(map(extended, sites))


class ToNnxCalls:
    """The linen modules that run inside each `ToNNX` of a model."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Path, Modules]] = {}
        self._running: list[Modules] = []

    def label(self, model: Module) -> None:
        """Name the wrapped modules of a copy. A root module's name is in no parameter's path."""
        for path, node, _ in walk(model):
            if isinstance(node, nnx.bridge.ToNNX):
                name = f"jaxinit:{'/'.join(path)}"
                self._seen[name] = path, Modules(is_apply=True)
                vars(node)["to_nnx__module"] = node.to_nnx__module.clone(name=name)

    def intercept(
        self, call: Callable[..., PyTree], args: PyTree, kwargs: PyTree, context: Any
    ) -> PyTree:
        own = [self._seen[context.module.name][1]] if context.module.name in self._seen else []
        self._running += own
        try:
            if not self._running:
                return call(*args, **kwargs)
            return self._running[-1].intercept(call, args, kwargs, context)
        finally:
            del self._running[len(self._running) - len(own) :]

    def observing(self) -> contextlib.AbstractContextManager[None]:
        return nn.intercept_methods(self.intercept)

    def extend(self, sites: list[Site]) -> list[Site]:
        for at, seen in self._seen.values():
            sites = _extended(sites, at, seen.sites(dict.fromkeys(seen.shapes, 0)))
        return sites
