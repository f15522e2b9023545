"""Who gets which initializer: the first step that matches. A step that cannot apply is an error."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jaxinit._base.text import plain
from jaxinit._initializers.compose import shifted
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.checkpoint import Checkpoint
from jaxinit._rules.rules import (
    Choice,
    NoMatchError,
    Preset,
    Pretrained,
    Rule,
    Step,
    as_choice,
    keep,
)

_Taken: TypeAlias = dict[str, tuple[int, Choice]]


class Assignment(NamedTuple):
    """Who gets what, with each weight once.

    Attributes:
        drawn: Each weight with its initializer, and the step that chose it.
        loaded: By index, the step whose checkpoint a weight comes from.
        notes: By index, why a weight is kept, spared or loaded.
    """

    drawn: list[tuple[Parameter, Step]]
    loaded: dict[int, Step]
    notes: dict[int, str]


def assign(
    parameters: Sequence[Parameter],
    steps: Sequence[Step],
    spared: Mapping[int, str],
    state: Sequence[str],
    *,
    partial: bool,
) -> Assignment:
    """Apply the steps in order.

    Args:
        spared: The weights that presets leave, by index, with the reasons.
        state: The paths of other variables, which `keep` may shield from a checkpoint.
        partial: Whether these are only some of the model's parameters, so that a step may miss.
    """
    by_path = {parameter.path: parameter for parameter in parameters}
    first: _Taken = {}
    notes = {}
    for position, step in enumerate(steps):
        shields = isinstance(step, Rule) and step.init is keep and any(map(step.may_match, state))
        shields &= any(isinstance(later.preset, Pretrained) for later in steps[position:])
        choices = {
            p: i
            for p, i in step.choose(parameters, partial=partial or shields).items()
            if i is not None
        }
        for path in choices.keys() - by_path.keys():
            raise ValueError(f"{step} chose {path!r}, which is not a parameter's path.")
        if not (partial or shields):
            _need_effect(step, [by_path[path] for path in choices], first, steps, parameters)
        for path, init in choices.items():
            is_drawn = not isinstance(init, Checkpoint)
            if step.preset and is_drawn and (index := by_path[path].index) in spared:
                notes[index] = f"spared, because {spared[index]}"
            elif path not in first:
                first[path] = position, as_choice(f"The choice for {path!r}", init)

    weights = defaultdict(list)
    for parameter in parameters:
        if parameter.path in first:
            weights[parameter.index].append((*first[parameter.path], parameter))
    if not partial:
        _need_nothing_skipped(
            steps, [p for p in parameters if p.index not in weights and p.index not in spared]
        )
        if steps and not first and not notes:
            raise NoMatchError(
                f"{list(steps)} would change nothing in this model, whose parameters are "
                f"{nearest((), parameters)}. Use another preset or a Rule, or pass forward=."
            )
    assigned, loaded = [], {}
    for index, aliases in weights.items():
        init, parameter, step = _one_of_tied(aliases, steps)
        notes.pop(index, None)
        if init is keep:
            notes[index] = "kept"
        elif isinstance(init, Checkpoint):
            loaded[index], notes[index] = step, "loaded"
        else:
            is_doubtful = parameter.role == "scale" and parameter.is_overridden
            if step.preset and is_doubtful and not parameter.has_own_scheme:
                raise ValueError(
                    f"{parameter} is in a norm with a __call__ of its own, "
                    "which may use 1 + scale. "
                    "Pass forward=lambda model: model(x), or put a rule for it first."
                )
            if step.preset and parameter.layout.offset:
                init = shifted(init, -parameter.layout.offset)
            assigned.append((dataclasses.replace(parameter, initializer=init), step))
    return Assignment(assigned, loaded, notes)


def _need_nothing_skipped(steps: Sequence[Step], left: Sequence[Parameter]) -> None:
    for preset in (step for step in steps if step.preset):
        if unread := [p for p in left if p.is_unread_matrix and preset.may_match(p.path)]:
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise ValueError(
                f"{preset} would pass over {unread[0]} of shape {unread[0].shape}{more}. "
                f"{why_unread(unread[0])} Or put a rule for it first, such as "
                f"Rule(jaxinit.keep, path={unread[0].path!r})."
            )


def why_unread(parameter: Parameter) -> str:
    reason = parameter.note or "its class is not known, and no forward pass was given"
    return (
        f"Its use is not known: {reason}. Pass forward=lambda model: model(x) with a call that "
        "shows it, or use register_layer."
    )


def _need_effect(
    step: Step,
    chosen: list[Parameter],
    taken: _Taken,
    steps: Sequence[Step],
    parameters: Sequence[Parameter],
) -> None:
    if isinstance(step, Preset):
        if step.layer is None:  # it may stand as a fallback
            return
        chosen = [p for p in chosen if p.layer == step.layer and p.role != "bias"]
        if not chosen:
            name = plain(step.layer.title().replace("_", ""))
            raise NoMatchError(f"{step} needs a {name}, but found {nearest((), parameters)}.")
    if all(parameter.path in taken for parameter in chosen):
        earlier = steps[taken[chosen[0].path][0]]
        raise ValueError(
            f"{step} never applies: earlier steps take all that it matches, as {earlier} takes "
            f"{chosen[0]}. The first match wins, so put it first."
        )


def _one_of_tied(
    aliases: list[tuple[int, Choice, Parameter]], steps: Sequence[Step]
) -> tuple[Choice, Parameter, Step]:
    (position, init, parameter), *others = sorted(aliases, key=lambda a: (a[0], a[2].path))
    step = steps[position]
    for later, other, alias in others:
        settled = later > position and isinstance(step, Rule) and steps[later].preset
        if other != init and not settled:
            raise ValueError(
                f"{parameter} and {alias} are one tied weight, but {step} gives it {init} and "
                f"{steps[later]} gives it {other}. Put a rule for both first."
            )
    return init, parameter, step
