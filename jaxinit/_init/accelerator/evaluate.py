"""Compute a traced initialization."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.compat import Jaxpr, Literal, Var, at_top_level, compiler_options
from jaxinit._base.types import Leaf, Placement
from jaxinit._init.accelerator.cut import Piece, cut, is_move
from jaxinit._init.accelerator.host import on_host
from jaxinit._init.accelerator.rewrite import fuse_bits, opens, with_free_index
from jaxinit._init.runner import Runner
from jaxinit._jaxpr.fingerprint import Shared
from jaxinit._jaxpr.rewrite import Unpinned, can_unpin, inlined, mapped
from jaxinit._jaxpr.walk import Atom, Evaluator, pruned, type_of
from jaxinit._sampling.program import Job
from jaxinit._sampling.shards import in_shards, within_reach

logger = logging.getLogger("jaxinit")


def evaluate(
    jaxpr: Jaxpr, arguments: Sequence[Leaf], placements: Sequence[Placement], runner: Runner
) -> list[Array]:
    """Return a jaxpr's results, each in a buffer of its own. An unknown argument is None."""
    jaxpr, constants = inlined(jaxpr, opens)
    jaxpr, arguments = pruned(jaxpr, [*constants, *arguments])
    for var, argument in zip(jaxpr.invars, arguments, strict=True):
        if argument is None:
            raise ValueError(
                "The model's variables depend on the values of an input, but got a "
                f"jax.ShapeDtypeStruct of shape {type_of(var).shape}. "
                "Pass a real example in its place."
            )
    if not at_top_level():
        whole = functools.partial(Evaluator().walk, mapped(jaxpr, fuse_bits))
        return jax.jit(whole, out_shardings=list(placements))(arguments)

    values: dict[Var, Leaf] = dict(zip(jaxpr.invars, arguments, strict=True))
    results = [
        _place(value, where)
        for value, where in zip(
            _in_pieces(jaxpr, values, placements, runner), placements, strict=True
        )
    ]
    seen: set[int] = set()
    for position, result in enumerate(results):
        if id(result) in seen:  # one buffer twice could not be donated
            results[position] = jax.device_put(result, may_alias=False)
        seen.add(id(result))
    return results


def _place(value: Leaf, sharding: Placement) -> Array:
    if sharding is not None:
        return jax.device_put(value, sharding)
    return value if isinstance(value, Array) else jnp.asarray(value)


def _in_pieces(
    jaxpr: Jaxpr, values: dict[Var, Leaf], placements: Sequence[Placement], runner: Runner
) -> list[Leaf]:
    returned = {a: s for a, s in zip(jaxpr.outvars, placements, strict=True) if isinstance(a, Var)}
    pieces = cut(list(map(with_free_index, jaxpr.eqns)), returned)
    readers = Counter(a for piece in pieces for a in piece.operands if isinstance(a, Var))

    def read(atoms: Sequence[Atom]) -> list[Leaf]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    def job(piece: Piece) -> Job:
        target = next(filter(None, piece.placements), None)
        operands = tuple(within_reach(operand, target) for operand in read(piece.operands))
        return _jitted(Shared.of(piece.jaxpr), piece.placements), operands

    def finish(piece: Piece, results: Sequence[Leaf]) -> None:
        values.update(zip(piece.outputs, results, strict=True))
        for atom in piece.operands:
            if isinstance(atom, Var):
                readers[atom] -= 1
                if not readers[atom] and atom not in returned:
                    del values[atom]

    for _, wave in itertools.groupby(sorted(pieces, key=lambda p: p.wave), lambda p: p.wave):
        batch = []
        for piece in wave:
            first, *others = piece.jaxpr.eqns
            if is_move(first):
                finish(piece, Evaluator().walk(piece.jaxpr, read(piece.operands)))
            elif piece.is_bookkeeping:
                function, operands = job(piece)
                finish(piece, function(*operands))
            elif (array := None if others else _filled(piece, read(piece.operands))) is not None:
                finish(piece, [jax.device_put(array)])
            else:
                batch.append(piece)
        for piece, results in zip(batch, runner.run(list(map(job, batch))), strict=True):
            finish(piece, results)
    return read(jaxpr.outvars)


def _filled(piece: Piece, operands: Sequence[Leaf]) -> np.ndarray | None:
    (equation,) = piece.jaxpr.eqns
    if any(piece.placements) or not jax.sharding.get_abstract_mesh().empty:
        return None
    return on_host(equation.primitive.name, operands, equation.params)


@lru_cache(maxsize=1024)
def _jitted(shared: Shared, placements: tuple[Placement, ...]) -> jax.stages.Wrapped:
    jaxpr = mapped(shared.jaxpr, fuse_bits)

    def initialize(*operands: Leaf) -> Sequence[Leaf]:
        if any(placements) and jax.sharding.get_abstract_mesh().explicit_axes:
            if can_unpin(jaxpr):
                return in_shards(lambda *xs: Unpinned().walk(jaxpr, xs), placements)(*operands)
            logger.warning("A parameter that comes from shard_map may be whole on every device.")
        return Evaluator().walk(jaxpr, operands)

    return jax.jit(initialize, out_shardings=list(placements), compiler_options=compiler_options())
