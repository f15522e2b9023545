"""Who gets which initializer: the first step that matches. A step that cannot apply is an error."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxinit._base.text import plain
from jaxinit._initializers.base import NamedInitializer
from jaxinit._initializers.registry import as_initializer
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.rules import NoMatchError, Preset, Rule, Step


def assign(
    parameters: Sequence[Parameter], steps: Sequence[Step], *, partial: bool = False
) -> list[tuple[Parameter, Step]]:
    """Return each matched weight once, with its initializer and the step that chose it.

    If these are only a `partial` list of the model's parameters, a step may match none of them.
    """
    by_path = {parameter.path: parameter for parameter in parameters}
    first: dict[str, tuple[int, NamedInitializer]] = {}
    for position, step in enumerate(steps):
        choices = {
            p: i for p, i in step.choose(parameters, partial=partial).items() if i is not None
        }
        for path in choices.keys() - by_path.keys():
            raise ValueError(f"{step} chose {path!r}, which is not a parameter's path.")
        if not partial:
            _need_effect(step, [by_path[path] for path in choices], first, steps, parameters)
        for path, init in choices.items():
            if path not in first:
                first[path] = position, as_initializer(f"The choice for {path!r}", init)
    if steps and not first and not partial:
        raise NoMatchError(
            f"{list(steps)} would change nothing in this model, whose parameters are "
            f"{nearest((), parameters)}. Use another preset, or Rule(init, path=...)."
        )

    weights = defaultdict(list)
    for parameter in parameters:
        if parameter.path in first:
            weights[parameter.index].append((*first[parameter.path], parameter))
    return [_one_of_tied(aliases, steps) for aliases in weights.values()]


def _need_effect(
    step: Step,
    chosen: list[Parameter],
    taken: Mapping[str, tuple[int, NamedInitializer]],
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
    aliases: list[tuple[int, NamedInitializer, Parameter]], steps: Sequence[Step]
) -> tuple[Parameter, Step]:
    (position, init, parameter), *others = sorted(aliases, key=lambda a: (a[0], a[2].path))
    step = steps[position]
    for later, other, alias in others:
        settled = isinstance(step, Rule) and isinstance(steps[later], Preset)
        if other != init and not settled:
            raise ValueError(
                f"{parameter} and {alias} are one tied weight, but {step} gives it {init} and "
                f"{steps[later]} gives it {other}. Put a rule for both first."
            )
    return dataclasses.replace(parameter, initializer=init), step
