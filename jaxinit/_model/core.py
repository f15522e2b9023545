"""From described parameters, a key and a scheme to arrays: for `with_init`, `reinit` and `init`."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxinit._initializers.arguments import Axes, axis_in, integers
from jaxinit._initializers.base import Initializer, value
from jaxinit._initializers.compose import repeated
from jaxinit._initializers.request import Geometry, Request
from jaxinit._initializers.views import stacked
from jaxinit._model.parameters import Parameter
from jaxinit._model.rules import Rule, Steps, assign
from jaxinit._model.runner import Runner
from jaxinit._sampling.program import Program, prepare, typed_key


@value
class AcrossGates(Initializer):
    """One draw over all of a cell's gates, however the cell stores them."""

    init: Initializer

    def program(self, request: Request) -> Program:
        return self.init.plan(request)

    @property
    def spans_gates(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{self.init} across the gates"


@dataclasses.dataclass(frozen=True)
class Draw:
    """A checked plan for one weight. `seed` names its key."""

    parameter: Parameter
    program: Program
    seed: str


def plan(
    parameters: Sequence[Parameter],
    steps: Steps,
    stack_axis: Axes | None = None,
    *,
    partial: bool = False,
) -> list[Draw]:
    """Choose and check every draw. Nothing is drawn yet."""
    draws = []
    for parameter, step in assign(parameters, steps, partial=partial):
        try:
            draw = _plan_one(parameter, stack_axis)
        except ValueError as error:
            raise ValueError(f"{parameter.path}: {error}") from error
        if isinstance(step, Rule) and not step.role:
            _check_harmless(step, draw)
        draws.append(draw)
    return draws


def _check_harmless(rule: Rule, draw: Draw) -> None:
    role = draw.parameter.role
    if role == "scale" or (role == "bias" and draw.program.random):
        harm = "overwrite a norm's scale" if role == "scale" else "give a bias random values"
        raise ValueError(
            f"{rule} has no role, and would {harm}: {draw.parameter.path}. "
            "Add role='kernel', or role='*' if that is meant."
        )


def _plan_one(parameter: Parameter, stack_axis: Axes | None) -> Draw:
    init, seed = parameter.initializer, parameter.path
    assert init is not None
    shape, dtype = parameter.layer_shape, parameter.dtype
    if init.entrywise or init.array_rank > len(shape) or 0 in shape:
        fans = Geometry(parameter.fan_in, parameter.fan_out)
        return Draw(parameter, init.plan(Request(parameter.shape, dtype, fans)), seed)

    last, held, gates = len(shape) - 1, parameter.gates, parameter.layer_gates
    if isinstance(init, AcrossGates) and held != gates:
        geometry = parameter.geometry.resized(last, len(gates))
        fused = init.plan(Request((*shape[:-1], shape[-1] * len(gates)), dtype, geometry))
        start = np.int32(gates.index(held[0]) * shape[-1])
        program = Program.of(_columns, fused, start, random=fused.random, count=shape[-1])
        seed = f"{parameter.layer_path}/<{parameter.role}>"
    else:
        request = Request(shape, dtype, parameter.geometry.resized(last, len(held) or 1))
        if len(held) > 1 and not init.spans_gates:
            program = repeated(init.plan(request.split(last, len(held))), request, last, len(held))
        else:
            program = init.plan(request)

    if stack := _stack(parameter, stack_axis):
        order = tuple(axis for axis in range(len(parameter.shape)) if axis not in stack)
        program = stacked(program, parameter.shape, stack, order)
    return Draw(parameter, program, seed)


def _columns(key: Array, fused: Program, start: Array, *, count: int) -> Array:
    return lax.dynamic_slice_in_dim(fused(key), start, count, axis=-1)


def _stack(parameter: Parameter, stack_axis: Axes | None) -> tuple[int, ...]:
    if len(parameter.stacks) == 1:
        return parameter.stacks[0]
    given = () if stack_axis is None else integers("stack_axis", stack_axis)
    axes = tuple(sorted(axis_in("stack_axis", axis, parameter.shape) for axis in given))
    if axes not in parameter.stacks:
        options = " or ".join(str(s[0] if len(s) == 1 else s) for s in parameter.stacks)
        raise ValueError(
            f"shape {parameter.shape} is a stack of layers of shape {parameter.layer_shape}, but "
            f"along which axis? Pass stack_axis={options}."
        )
    return axes


@jax.jit
def _fold_in_words(key: Array, words: Array) -> Array:
    return lax.scan(lambda key, word: (jax.random.fold_in(key, word), None), key, words)[0]


def _key_for(key: Array, seed: str) -> Array:
    # 64 bits of the path: with 32, two of 10,000 parameters would share a key 1% of the time.
    digest = hashlib.sha256(seed.encode()).digest()
    return _fold_in_words(key, np.frombuffer(digest, "<u4", count=2))


def params_key(key: Any) -> Array:
    """The key of a scheme's draws, from a key or from linen's dict of them."""
    if isinstance(key, Mapping):
        if "params" not in key:
            raise ValueError(f"key needs a 'params' entry, got {list(key)}.")
        key = key["params"]
    return typed_key(key)


def draw_all(
    draws: Sequence[Draw], key: Any, shardings: Sequence[Any], runner: Runner
) -> dict[int, Array]:
    """Return the new leaves by their index. `shardings` has an entry, or None, for each leaf."""
    jobs = [
        prepare(
            draw.program,
            _key_for(key, draw.seed) if draw.program.random else None,
            shardings[draw.parameter.index],
        )
        for draw in draws
    ]
    return dict(zip((draw.parameter.index for draw in draws), runner.run(jobs), strict=True))
