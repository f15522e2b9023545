"""From a model and a scheme to a checked plan: for `init`, `reinit`, `with_init` and `describe`."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Mapping

from jax import Array

from jaxinit._base.compat import is_traced
from jaxinit._base.types import Axes, Leaf
from jaxinit._frameworks.pytree import Example, Forward, Model
from jaxinit._init.deferral import Deferral
from jaxinit._init.loading import planned_loads
from jaxinit._init.reading import forward_of, starts_of, with_reading
from jaxinit._parameters.parameter import Parameter, Place
from jaxinit._parameters.starts import copies, deliberate
from jaxinit._rules.assign import assign
from jaxinit._rules.checkpoint import Load
from jaxinit._rules.plan import Draw, plan
from jaxinit._rules.rules import Pretrained, Step

logger = logging.getLogger("jaxinit")


@dataclasses.dataclass(frozen=True)
class Task:
    """What a user asks for."""

    steps: tuple[Step, ...]
    forward: Forward | None = None
    stack_axis: Axes | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a scheme is to do.

    Attributes:
        parameters: All of them, each with its initializer, or a note on why a scheme leaves it.
        norms: Each weight norm's scale that is to follow its new kernel, and that kernel.
    """

    parameters: list[Parameter]
    draws: list[Draw]
    norms: list[tuple[Parameter, Parameter]]
    loads: dict[int, Load] = dataclasses.field(default_factory=dict)

    @property
    def replaced(self) -> set[int]:
        return {draw.parameter.index for draw in self.draws} | self.loads.keys()


def described(
    model: Model, task: Task, example: Example | None, *, fully: bool = False
) -> list[Parameter]:
    """The model's parameters, read from the forward pass if that could matter to the task."""
    parameters, forward = model.parameters(), forward_of(model, task.forward, example)
    unknown = (p for p in parameters if p.source != "known" or p.is_overridden or len(p.stacks) > 1)
    choosing = [step for step in task.steps if not isinstance(step, Pretrained)]
    needed = any(fully or any(step.may_match(p.path) for step in choosing) for p in unknown)
    if forward is None:
        return parameters
    if needed:
        return with_reading(model, parameters, forward)

    @functools.cache
    def places() -> Mapping[int, Place] | None:
        return with_reading(model, parameters, forward)[0].places()

    return [dataclasses.replace(p, places=places) for p in parameters]


def planned(
    model: Model,
    parameters: list[Parameter],
    task: Task,
    key: Leaf,
    *,
    start: Deferral | bool = False,
    partial: bool = False,
) -> Plan:
    """Choose and check every draw.

    Args:
        start: Whether the values are the model's own start, whose deliberate parts a preset spares.
            A `Deferral` also tells how they were made.
        partial: Whether these are only some of the parameters that the scheme is for.
    """
    deferral = start if isinstance(start, Deferral) else None
    indices = {p.index for p in parameters}
    if not start:  # only copies matter, and finished ones are one array
        counts = Counter(id(model.leaves[index]) for index in indices)
        indices = {
            i
            for i in indices
            if counts[id(model.leaves[i])] > 1
            and not is_traced(model.leaves[i])
            and isinstance(model.leaves[i], Array)
        }
    starts = starts_of(model, indices if task.steps else (), deferral)
    twins = copies([p for p in parameters if p.index in starts], starts)
    parameters = [p.stacked_along(task.stack_axis) for p in _like_their_twins(parameters, twins)]
    spared = {}
    if start and any(
        step.preset and not isinstance(step.preset, Pretrained) for step in task.steps
    ):
        spared = deliberate(
            parameters, starts, has_own_seed=bool(deferral and deferral.has_own_seed)
        )

    weights = {p.index for p in parameters}
    has_checkpoint = any(isinstance(step.preset, Pretrained) for step in task.steps)
    state = [
        "/".join(v.path)
        for v in (model.variables() if has_checkpoint else ())
        if v.index not in weights
    ]
    assigned, loaded, notes = assign(parameters, task.steps, spared, state, partial=partial)
    loads = planned_loads(model, task.steps, loaded, weights)
    chosen = {p.index: p for p, _ in assigned}
    firsts: dict[tuple[int, object], Parameter] = {}
    seeds = {  # twins that get one initializer share the key of the first of them
        p.index: firsts.setdefault((twins[p.index].index, p.initializer), p)
        for p in sorted(chosen.values(), key=lambda p: p.path)
        if p.index in twins
    }
    draws = plan(assigned, key, seeds)

    by_path = {p.path: chosen.get(p.index) for p in parameters}
    free = (
        p for p in parameters if p.normalizes and p.index not in chosen and p.index not in notes
    )
    norms = [(p, kernel) for p in free if p.normalizes and (kernel := by_path.get(p.normalizes[0]))]
    notes |= {scale.index: f"the norm of {kernel}" for scale, kernel in norms}
    for p in parameters:
        if notes.get(p.index, "").startswith("spared"):
            logger.info("%s is %s.", p, notes[p.index])
    return Plan(
        [
            dataclasses.replace(
                p,
                initializer=chosen[p.index].initializer if p.index in chosen else None,
                note=notes.get(p.index, p.note),
            )
            for p in parameters
        ],
        draws,
        norms,
        loads,
    )


def _like_their_twins(
    parameters: list[Parameter], twins: Mapping[int, Parameter]
) -> list[Parameter]:
    """A copy that the forward pass does not use, such as a target network, is what its twin is."""
    read = {twins[p.index].index: p for p in parameters if p.index in twins and p.source == "read"}

    def like(p: Parameter) -> Parameter:
        twin = read.get(twins[p.index].index) if p.index in twins and p.source == "unread" else None
        if twin is None:
            return p
        return dataclasses.replace(
            twin, path=p.path, index=p.index, layer_path=p.layer_path, module=p.module,
            dtype=p.dtype, classes=p.classes, normalizes=None,
        )  # fmt: skip

    return list(map(like, parameters))
