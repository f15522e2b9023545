"""Run a marked trace forward and backward, and bring back only statistics."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinit._model import jaxprs
from jaxinit._model.jaxprs import Jaxpr, JaxprEqn
from jaxinit._report.marks import OUTPUT, PREFIX, WEIGHT
from jaxinit._report.verdict import LayerStats


@dataclasses.dataclass(frozen=True)
class Site:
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


def _body(equation: JaxprEqn) -> Any:
    """The jaxpr of an equation that we can see into, or None."""
    name = equation.primitive.name
    return equation.params["jaxpr"] if name in ("scan", "jit") else jaxprs.plain_call(equation)


def _sites_of(equation: JaxprEqn, loops: Any = (), start: int = 0) -> list[Site]:
    kind, layer = _mark(equation)
    if kind == OUTPUT:
        return [Site(layer, equation.outvars[0].aval.size, loops)]  # type: ignore[attr-defined]
    if (body := _body(equation)) is None:
        return []
    if equation.primitive.name == "scan":
        steps = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
        loops = (*loops, (start, steps))
    return sites(jaxprs.opened(body)[0], loops, start)


def sites(jaxpr: Jaxpr, loops: Any = (), start: int = 0) -> list[Site]:
    """The marked outputs that can be observed, in the order of the program's text."""
    found: list[Site] = []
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


def _run(
    closed: Any, arguments: Sequence[Any], probes: Iterator[Array], stats: list[Any]
) -> list[Any]:
    """Evaluate a jaxpr. Each site takes the next probe, and appends to `stats`."""
    jaxpr, consts = jaxprs.opened(closed)
    weights = defaultdict(list)

    def step(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        kind, layer = _mark(equation)
        if kind == WEIGHT:
            weights[layer].append(jnp.ravel(operands[0]))
            return operands
        if kind == OUTPUT:
            own = weights.pop(layer, None)
            stats.append((own and _moments(jnp.concatenate(own))[1], _moments(operands[0])))
            return [_tap(operands[0], next(probes))]
        if not (count := len(_sites_of(equation))):
            with equation.ctx.manager:
                return jaxprs.bind(equation, operands)
        if equation.primitive.name == "scan":
            return _scan(equation, operands, list(itertools.islice(probes, count)), stats)
        return _run(_body(equation), operands, probes, stats)

    return jaxprs.interpret(jaxpr, [*consts, *arguments], step)


def _scan(
    equation: JaxprEqn, operands: list[Any], probes: list[Array], stats: list[Any]
) -> list[Any]:
    body = equation.params["jaxpr"]
    inner, _ = jaxprs.opened(body)

    def unstacked(outer: Sequence[Any], each: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, each, strict=True))

    # Operands are constants, carry, then stacked inputs; results are carry, then stacked outputs.
    carried = unstacked(equation.outvars, inner.outvars)
    fixed = unstacked(equation.invars, inner.invars) - carried

    def step(carry: list[Any], sliced: tuple[list[Any], list[Array]]) -> Any:
        seen: list[Any] = []
        results = _run(body, [*operands[:fixed], *carry, *sliced[0]], iter(sliced[1]), seen)
        return results[:carried], (results[carried:], seen)

    carry, (outputs, seen) = lax.scan(
        step,
        operands[fixed : fixed + carried],
        (operands[fixed + carried :], probes),
        length=equation.params["length"],
        reverse=equation.params["reverse"],
    )
    stats.extend(seen)
    return [*carry, *outputs]


def measure(closed: Any, *arguments: Any) -> tuple[list[LayerStats], set[str]]:
    """Measure a trace of a scalar loss. Return the rows in call order, and the layers seen."""
    jaxpr, consts = jaxprs.opened(closed)
    found = sites(jaxpr)
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    consts += arguments
    probes = [np.zeros((*(len(s) for _, s in site.loops), 2), np.float32) for site in found]

    def loss(probes: list[Array], consts: list[Any]) -> tuple[Array, list[Any]]:
        stats: list[Any] = []
        (value,) = _run(jaxpr, consts, iter(probes), stats)
        return value, stats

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
