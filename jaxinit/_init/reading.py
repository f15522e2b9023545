"""Learning what a model's tables do not say: from its forward pass, and from its own start."""

import dataclasses
import functools
import logging
from collections.abc import Collection

import jax

from jaxinit._base.objects import survey
from jaxinit._base.types import Leaf
from jaxinit._frameworks.conventions import by_convention
from jaxinit._frameworks.pytree import Example, Forward, Model
from jaxinit._init.deferral import Deferral, Eager, shape_of
from jaxinit._init.promises import Needs, program_of
from jaxinit._init.tracing import blames_tracing
from jaxinit._parameters.parameter import Parameter
from jaxinit._parameters.reader import read
from jaxinit._parameters.starts import Made, Start, Starts, start_of

logger = logging.getLogger("jaxinit")


def forward_of(model: Model, forward: Forward | None, example: Example | None) -> Forward | None:
    """The user's forward pass, or the model's own call on the example."""
    if forward is not None and not callable(forward):
        raise TypeError(
            f"forward must be a function such as lambda model: model(x), got {forward!r}."
        )
    if forward is None and example is not None:
        return functools.partial(model.call, example=example)
    return forward


def with_reading(model: Model, parameters: list[Parameter], forward: Forward) -> list[Parameter]:
    """Trace the forward pass on shapes alone, and read the parameters' uses."""
    deferral = Deferral(Eager.NONE, effects=False, may_mutate=False)
    indices = {p.index for p in parameters}
    arrays = {
        index: deferral.input(shape_of(leaf))
        for index, leaf in enumerate(model.leaves)
        if index in indices or isinstance(leaf, jax.ShapeDtypeStruct)
    }
    try:
        with jax.disable_jit(False), deferral.running(), model.observing():
            output = forward(model.stand_in(arrays))
    except (TypeError, IndexError) as error:
        if not blames_tracing(error):
            raise
        note = "the forward pass needs the values of its arrays, so it cannot be read"
        logger.info("No parameter was read: %s.", note)
        return [p if p.source == "known" else dataclasses.replace(p, note=note) for p in parameters]
    finally:
        deferral.is_finished = True
    outputs = [x.promise for x in survey(output, deferral.owns)[0].values() if deferral.owns(x)]
    jaxpr, sources = program_of(outputs, whole=True)
    places = {array.promise: index for index, array in arrays.items() if index in indices}
    found = read(
        jaxpr, [s.value for s in sources], list(map(places.get, sources)), model.parameters()
    )
    return by_convention(found.parameters)


def starts_of(
    model: Model, indices: Collection[int], deferral: Deferral | None
) -> dict[int, Start]:
    """How the model made each of these leaves."""

    def finished(value: Leaf) -> Start:
        start = start_of(None if isinstance(value, jax.ShapeDtypeStruct) else value)
        may_be_drawn = start.made is Made.FIXED and (deferral is None or deferral.let_draws_out)
        return Start(Made.DRAWN) if may_be_drawn else start

    deferred = {i: x.promise for i in indices if deferral and deferral.owns(x := model.leaves[i])}
    jaxpr, sources = program_of(list(deferred.values()), whole=True)
    known = [Start(Made.DRAWN) if s.needs is Needs.KEY else finished(s.value) for s in sources]
    starts = dict(zip(deferred, Starts().walk(jaxpr, known), strict=True))
    real: dict[int, Start] = {}
    for index in set(indices) - starts.keys():
        leaf = model.leaves[index]
        if id(leaf) not in real:
            real[id(leaf)] = finished(leaf)
        starts[index] = real[id(leaf)]
    return starts
