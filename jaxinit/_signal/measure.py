"""Run a marked trace forward and backward, and bring back only statistics."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._base.compat import Jaxpr, JaxprEqn
from jaxinit._base.types import Leaf, PyTree
from jaxinit._jaxpr.walk import AnyJaxpr, Evaluator, assembled, callee, opened, scan_counts
from jaxinit._signal.marks import OUTPUT, PREFIX, WEIGHT
from jaxinit._signal.verdict import LayerStats


@dataclasses.dataclass(frozen=True)
class _Site:
    """A marked output. `loops` has each enclosing scan's first site and its steps in order."""

    layer: str
    size: int
    loops: tuple[tuple[int, range], ...]


def _mark(equation: JaxprEqn) -> tuple[str | None, str]:
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    if not (isinstance(name, str) and name.startswith(f"{PREFIX}:")):
        return None, ""
    _, kind, layer = name.split(":", 2)
    return kind, layer


def _body(equation: JaxprEqn) -> AnyJaxpr | None:
    """The jaxpr of an equation that we can see into. A custom derivative must stay as it is."""
    name = equation.primitive.name
    return (
        None
        if "custom" in name
        else equation.params["jaxpr"]
        if name == "scan"
        else callee(equation)
    )


def _sites_of(equation: JaxprEqn, loops: Any = (), start: int = 0) -> list[_Site]:
    kind, layer = _mark(equation)
    if kind == OUTPUT:
        return [_Site(layer, equation.outvars[0].aval.size, loops)]  # type: ignore[attr-defined]
    if (body := _body(equation)) is None:
        return []
    if equation.primitive.name == "scan":
        steps = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
        loops = (*loops, (start, steps))
    return sites(opened(body)[0], loops, start)


def sites(jaxpr: Jaxpr, loops: Any = (), start: int = 0) -> list[_Site]:
    """The marked outputs that can be observed, in the order of the program's text."""
    found: list[_Site] = []
    for equation in jaxpr.eqns:
        found += _sites_of(equation, loops, start + len(found))
    return found


def _moments(x: Array) -> Array:
    x = jnp.asarray(x).astype(np.complex64 if x.dtype.kind == "c" else np.float32)
    return jnp.stack([x.mean().real, x.std()])


@jax.custom_vjp
def _tap(x: Array, probe: Array) -> Array:
    """Return x. The probe's gradient is the mean and std of x's."""
    return x


_tap.defvjp(lambda x, _: (x, None), lambda _, gradient: (gradient, _moments(gradient)))


class _Probing(Evaluator):
    """Evaluates a jaxpr. Each site takes the next probe, and appends to `stats`."""

    def __init__(self, probes: Iterable[Array]) -> None:
        self._probes, self._weights = iter(probes), defaultdict[str, list[Array]](list)
        self.stats: list[PyTree] = []

    def step(self, equation: JaxprEqn, operands: list[Leaf]) -> Sequence[Leaf]:
        kind, layer = _mark(equation)
        if kind == WEIGHT:
            self._weights[layer].append(jnp.ravel(operands[0]))
            return operands
        if kind == OUTPUT:
            own = self._weights.pop(layer, None)
            self.stats.append((own and _moments(jnp.concatenate(own))[1], _moments(operands[0])))
            return [_tap(operands[0], next(self._probes))]
        if not (count := len(_sites_of(equation))):
            return super().step(equation, operands)
        if equation.primitive.name == "scan":
            return self._scan(equation, operands, list(itertools.islice(self._probes, count)))
        return self.walk(cast(AnyJaxpr, _body(equation)), operands)

    def _scan(self, equation: JaxprEqn, operands: list[Leaf], probes: list[Array]) -> list[Leaf]:
        fixed, carried = scan_counts(equation)

        def step(carry: list[Leaf], sliced: tuple[list[Leaf], list[Array]]) -> PyTree:
            inner = _Probing(sliced[1])
            results = inner.walk(equation.params["jaxpr"], [*operands[:fixed], *carry, *sliced[0]])
            return results[:carried], (results[carried:], inner.stats)

        carry, (outputs, seen) = lax.scan(
            step,
            operands[fixed : fixed + carried],
            (operands[fixed + carried :], probes),
            length=equation.params["length"],
            reverse=equation.params["reverse"],
        )
        self.stats.extend(seen)
        return [*carry, *outputs]


def measure(closed: Any, *arguments: Any) -> tuple[list[LayerStats], set[str]]:
    """Measure a trace of a scalar loss. Return the rows in call order, and the layers seen."""
    jaxpr, consts = opened(closed)
    found = sites(jaxpr)
    jaxpr = assembled([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
    consts += arguments
    probes = [np.zeros((*(len(s) for _, s in site.loops), 2), np.float32) for site in found]

    def loss(probes: list[Array], consts: list[Any]) -> tuple[Array, list[Any]]:
        probing = _Probing(probes)
        (value,) = probing.walk(jaxpr, consts)
        return value, probing.stats

    try:
        program = jax.jit(jax.grad(loss, has_aux=True)).trace(probes, consts)
    except (ValueError, NotImplementedError):  # a while loop or a callback has no reverse mode
        program = jax.jit(lambda *a: ([None] * len(found), loss(*a)[1])).trace(probes, consts)
    gradients, stats = jax.device_get(program.lower().compile()(probes, consts))

    rows = []
    for index, (site, (weight, moments)) in enumerate(zip(found, stats, strict=True)):
        for step in itertools.product(*(steps for _, steps in site.loops)):
            when = [(start, s.index(i)) for (start, s), i in zip(site.loops, step, strict=True)]
            mean, std = moments[step].tolist()
            backward = [None] * 2 if gradients[index] is None else gradients[index][step].tolist()
            name = site.layer + "".join(f"[{i}]" for i in step)
            weight_std = None if weight is None else float(weight[step])
            row = LayerStats(name, weight_std, mean, std, backward[0], backward[1], site.size)
            rows.append(([*when, (index, 0)], row))
    return [row for _, row in sorted(rows, key=lambda r: r[0])], {site.layer for site in found}
