"""Compute some leaves of a traced initialization."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxinit._model import jaxprs
from jaxinit._model.accelerator import rewrite
from jaxinit._model.accelerator.cut import Piece, cut
from jaxinit._model.accelerator.fingerprint import Fingerprints
from jaxinit._model.jaxprs import Atom, Jaxpr, Literal, Var
from jaxinit._model.runner import Runner
from jaxinit._model.tracing import Traced
from jaxinit._sampling.program import at_top_level, in_shards, jit_at_top_level

_LARGEST_HOST_CONSTANT = 2**20  # elements; beyond it, a copy from the host loses to compiling


def pinned_shardings(traced: Traced) -> dict[int, Any]:
    """The shardings that the traced function itself gave its leaves."""
    pins = rewrite.pinned(traced.jaxpr) if traced.pending else []
    return {index: spec for index, (_, spec) in zip(traced.pending, pins, strict=True)}


def evaluate(
    traced: Traced, skip: set[int], shardings: Sequence[Any], runner: Runner
) -> dict[int, Any]:
    """Return the pending leaves by index, but for `skip`, which are computed only if needed."""
    if traced.jaxpr is None:
        return {}
    wanted: dict[int, Atom] = {}
    outputs = jaxprs.opened(traced.jaxpr)[0].outvars
    for index, atom, (free, _) in zip(
        traced.pending, outputs, rewrite.pinned(traced.jaxpr), strict=True
    ):
        if index not in skip:
            wanted[index] = atom if shardings[index] is None else free
    jaxpr, arguments = jaxprs.pruned(traced.jaxpr, traced.arguments, list(wanted.values()))
    for argument in arguments:
        if isinstance(argument, jax.ShapeDtypeStruct):
            raise ValueError(
                f"The model's variables depend on the values of an input, but got {argument}. "
                "Pass a real example in its place."
            )
    placements = [shardings[index] for index in wanted]
    if jaxpr.effects or not at_top_level():
        # Side effects keep their order only within one program.
        whole = jaxprs.as_function(rewrite.with_fused_bits(jaxpr))
        values = jax.jit(whole, out_shardings=placements)(*arguments)
    else:
        values = _in_pieces(jaxpr, arguments, placements, runner)
    return dict(zip(wanted, values, strict=True))


@dataclasses.dataclass(frozen=True)
class _Source:
    """A piece, equal to every piece with its fingerprint."""

    fingerprint: Hashable
    shardings: tuple[Any, ...]
    piece: Piece = dataclasses.field(compare=False)
    template: Jaxpr = dataclasses.field(compare=False)


@lru_cache(maxsize=1024)
def _jitted(source: _Source) -> Any:
    piece = source.piece
    jaxpr = source.template.replace(
        invars=piece.inputs, outvars=piece.outputs, eqns=piece.equations
    )
    jaxpr = rewrite.with_fused_bits(jaxpr)
    pinned = jaxprs.as_function(jaxpr)

    def initialize(*operands: Any) -> list[Any]:
        sharding, *others = source.shardings
        if sharding is not None and not others and jax.sharding.get_abstract_mesh().explicit_axes:
            # Where this fails, the values are still right, but each device draws all of them.
            with contextlib.suppress(Exception):
                return [in_shards(lambda *xs: rewrite.unpinned(jaxpr)(*xs)[0], sharding)(*operands)]
        return pinned(*operands)

    return jit_at_top_level(initialize, list(source.shardings))


def _in_pieces(
    jaxpr: Jaxpr, arguments: list[Any], placements: list[Any], runner: Runner
) -> list[Any]:
    values: dict[Var, Any] = dict(zip(jaxpr.invars, arguments, strict=True))
    equations: list[Any] = []
    outputs = rewrite.inlined(jaxpr, jaxpr.invars, values, equations)
    placed = {a: s for a, s in zip(outputs, placements, strict=True) if isinstance(a, Var)}
    waiting = cut(equations, outputs)
    readers = Counter(a for piece in waiting for a in piece.operands if isinstance(a, Var))
    template, fingerprints = jaxpr.replace(invars=[], outvars=[], eqns=[]), Fingerprints()

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def job(piece: Piece) -> tuple[Any, tuple[Any, ...]]:
        fingerprint = fingerprints.program(piece.inputs, piece.equations, piece.outputs)
        source = _Source(fingerprint, tuple(map(placed.get, piece.outputs)), piece, template)
        return _jitted(source), tuple(map(read, piece.operands))

    def finish(piece: Piece, results: list[Any]) -> None:
        values.update(zip(piece.outputs, results, strict=True))
        for atom in piece.operands:
            if isinstance(atom, Var):
                readers[atom] -= 1
                if not readers[atom] and atom not in placed:
                    del values[atom]

    while waiting:
        batch, blocked = [], []
        for piece in waiting:
            if any(isinstance(atom, Var) and atom not in values for atom in piece.operands):
                blocked.append(piece)
            elif (constant := _host_constant(piece, placed)) is not None:
                finish(piece, [constant])
            elif _is_bookkeeping(piece):
                function, operands = job(piece)
                finish(piece, function(*operands))
            else:
                batch.append(piece)
        for piece, results in zip(batch, runner.run(list(map(job, batch))), strict=True):
            finish(piece, results)
        waiting = blocked
    return [place(read(atom), sharding) for atom, sharding in zip(outputs, placements, strict=True)]


def place(value: Any, sharding: Any) -> Any:
    """Return a device array with this sharding. One that has it already is not copied."""
    if sharding is None:
        return jax.numpy.asarray(value)
    return jax.device_put(value, sharding)


def _is_bookkeeping(piece: Piece) -> bool:
    """Whether it makes keys or counters, on which the real work waits."""
    return all(jaxprs.is_key(var) or var.aval.size <= 2 for var in piece.outputs)  # type: ignore[attr-defined]


def _host_constant(piece: Piece, placed: Mapping[Var, Any]) -> Any:
    """The array of a piece that only fills a small one with a number, which needs no compiler."""
    if [equation.primitive.name for equation in piece.equations] != ["broadcast_in_dim"]:
        return None
    (operand,), (output,) = piece.operands, piece.outputs
    aval: Any = output.aval
    unplaced = placed.get(output) is None and aval.sharding.mesh.empty
    if not (isinstance(operand, Literal) and unplaced and not aval.weak_type):
        return None
    if aval.size > _LARGEST_HOST_CONSTANT or np.ndim(operand.val):
        return None
    return jax.device_put(np.full(aval.shape, operand.val, aval.dtype))
