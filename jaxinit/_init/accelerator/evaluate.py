"""Compute a traced initialization."""

import itertools
import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinit._base.compat import Jaxpr, JaxprEqn, Literal, Var, at_top_level, compiler_options
from jaxinit._base.types import Leaf, Placement
from jaxinit._init.accelerator.cut import Piece, cut, is_move
from jaxinit._init.accelerator.elementwise import chunk_kernel
from jaxinit._init.accelerator.host import constant_array, without_bookkeeping
from jaxinit._init.accelerator.rewrite import fuse_bits, opens, with_free_index
from jaxinit._init.runner import Runner
from jaxinit._jaxpr.fingerprint import Shared
from jaxinit._jaxpr.rewrite import Unpinned, can_unpin, inlined, mapped
from jaxinit._jaxpr.walk import Atom, Evaluator, is_key, opened, pruned, type_of
from jaxinit._sampling.chunks import has_chunks, may_share
from jaxinit._sampling.keys import as_key
from jaxinit._sampling.running import Job
from jaxinit._sampling.shards import in_shards, within_reach

logger = logging.getLogger("jaxinit")


class Wish(NamedTuple):
    """Where a result is to lie, and its `Job.kin`."""

    placement: Placement = None
    kin: Hashable = None


def evaluate(
    jaxpr: Jaxpr, arguments: Sequence[Leaf], wishes: Sequence[Wish], runner: Runner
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
    evaluation = _Evaluation(jaxpr, arguments, wishes)
    evaluation.run(runner)
    results, seen = [], set()
    for value, wish in zip(evaluation.read(jaxpr.outvars), wishes, strict=True):
        result = placed_at(value, wish.placement)
        # One buffer twice could not be donated.
        results.append(jax.device_put(result, may_alias=False) if id(result) in seen else result)
        seen.add(id(result))
    return results


def placed_at(value: Leaf, sharding: Placement) -> Array:
    """The value as a JAX array with this sharding. One that has it already is not copied."""
    if sharding is None:
        return value if isinstance(value, Array) else jnp.asarray(value)
    if at_top_level():
        return jax.device_put(value, sharding)
    return jax.jit(lambda same: same, out_shardings=sharding)(value)


def _only_reshapes(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "reshape" and not equation.params.get("sharding")


class _Evaluation:
    def __init__(self, jaxpr: Jaxpr, arguments: Sequence[Leaf], wishes: Sequence[Wish]) -> None:
        self._values: dict[Var, Leaf] = dict(zip(jaxpr.invars, arguments, strict=True))
        self._wishes = {
            a: w for a, w in zip(jaxpr.outvars, wishes, strict=True) if isinstance(a, Var)
        }
        equations = list(map(with_free_index, without_bookkeeping(jaxpr.eqns, self._values)))
        self._pieces = cut(equations, {var: wish.placement for var, wish in self._wishes.items()})
        self._is_unplaced = not any(wish.placement for wish in wishes)
        self._readers = Counter(a for p in self._pieces for a in p.operands if isinstance(a, Var))

    def read(self, atoms: Sequence[Atom], *, as_words: bool = False) -> list[Leaf]:
        """The values. A key that NumPy derived is its words until something needs it as a key."""
        values = [atom.val if isinstance(atom, Literal) else self._values[atom] for atom in atoms]
        for position, (atom, value) in enumerate(zip(atoms, values, strict=True)):
            if is_key(atom) and isinstance(value, np.ndarray) != as_words:
                values[position] = jax.random.key_data(value) if as_words else as_key(value)
        return values

    def run(self, runner: Runner) -> None:
        ordered = sorted(self._pieces, key=lambda piece: piece.wave)
        for _, wave in itertools.groupby(ordered, lambda piece: piece.wave):
            batch = []
            for piece in wave:
                if (results := self._at_once(piece)) is None:
                    batch.append(piece)
                else:
                    self._finish(piece, results)
            jobs = [self._job(piece) for piece in batch]
            for piece, job, results in zip(batch, jobs, runner.run(jobs), strict=True):
                self._finish(piece, results if job.shape is None else [results])

    def _at_once(self, piece: Piece) -> Sequence[Leaf] | None:
        """The results of a piece that is not worth a place in a batch."""
        first, *others = piece.jaxpr.eqns
        if is_move(first):
            return Evaluator().walk(piece.jaxpr, self.read(piece.operands))
        if piece.is_bookkeeping:
            return self._own_job(piece, Shared.of(piece.jaxpr)).run()
        is_fill = first.primitive.name == "broadcast_in_dim" and all(map(_only_reshapes, others))
        if not is_fill or any(piece.placements):
            return None
        if not at_top_level():
            return Evaluator().walk(piece.jaxpr, self.read(piece.operands))
        params = first.params | {"shape": type_of(piece.outputs[0]).shape}
        array = constant_array(first.primitive.name, self.read(piece.operands), params)
        return None if array is None else [array]

    def _job(self, piece: Piece) -> Job:
        shape, shared = type_of(piece.outputs[0]).shape, Shared.of(piece.jaxpr)
        operands = (self._values[a] for a in piece.operands if isinstance(a, Var))
        fits = self._is_unplaced and has_chunks(shape) and may_share(*operands)
        if fits and (kernel := chunk_kernel(shared, at_top_level())):
            return Job(kernel, tuple(self.read(piece.operands, as_words=True)), shape)
        return self._own_job(piece, shared)

    def _own_job(self, piece: Piece, shared: Shared) -> Job:
        target = next(filter(None, piece.placements), None)
        # Keys that NumPy derived go in as words, which saves making each a key first.
        operands = [a.val if isinstance(a, Literal) else self._values[a] for a in piece.operands]
        function = _jitted(shared, piece.placements, at_top_level())
        kin = self._wishes.get(piece.outputs[0], Wish()).kin
        return Job(function, tuple(within_reach(x, target) for x in operands), kin=kin)

    def _finish(self, piece: Piece, results: Sequence[Leaf]) -> None:
        self._values.update(zip(piece.outputs, results, strict=True))
        for atom in piece.operands:
            if isinstance(atom, Var):
                self._readers[atom] -= 1
                if not self._readers[atom] and atom not in self._wishes:
                    del self._values[atom]


@lru_cache(maxsize=1024)
def _jitted(
    shared: Shared, placements: tuple[Placement, ...], top_level: bool
) -> jax.stages.Wrapped:
    jaxpr = mapped(shared.jaxpr, fuse_bits)

    def initialize(*given: Leaf) -> Sequence[Leaf]:
        operands = [
            jax.random.wrap_key_data(x, impl="threefry2x32")
            if is_key(var) and x.dtype == np.uint32
            else x
            for var, x in zip(opened(jaxpr)[0].invars, given, strict=True)
        ]
        if any(placements) and jax.sharding.get_abstract_mesh().explicit_axes:
            if can_unpin(jaxpr):
                return in_shards(lambda *xs: Unpinned().walk(jaxpr, xs), placements)(*operands)
            logger.warning("A parameter that comes from shard_map may be whole on every device.")
        return Evaluator().walk(jaxpr, operands)

    options = compiler_options() if top_level else None
    return jax.jit(initialize, out_shardings=list(placements), compiler_options=options)
