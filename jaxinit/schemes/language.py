"""Recipes for language models."""

import math
from collections.abc import Iterable, Sequence

from jaxinit._base.arguments import integer, non_negative
from jaxinit._base.types import Globs
from jaxinit._initializers.constant import zeros
from jaxinit._initializers.normal import normal
from jaxinit._parameters.parameter import Parameter, nearest
from jaxinit._rules.globs import globs
from jaxinit._rules.rules import Choices, Chooser, register_scheme
from jaxinit.schemes._tables import (
    PLAIN_NORMS,
    PROJECTIONS,
    Table,
    by_role,
    named,
    of_kind,
    position_embeddings,
    residual_kernels,
    sizes,
)


def _transformer(
    parameters: Sequence[Parameter], std: float, residual: Iterable[Parameter], small: float
) -> Choices:
    init, last = normal(std), {p.index for p in residual}
    weights: Table = {((*PROJECTIONS, "embed"), ("kernel", "embedding")): init}
    return {
        **by_role(weights, {(PROJECTIONS, "bias"): zeros}, PLAIN_NORMS)(parameters),
        **{p.path: init for p in position_embeddings(parameters, ())},
        **{p.path: normal(small) for p in parameters if p.index in last},
    }


@register_scheme("gpt2")
def gpt2(residual: Globs | None = None, depth: int | None = None, std: float = 0.02) -> Chooser:
    """GPT-2's start: kernels and embeddings N(std), residual projections N(std/√(2L)), biases 0.

    Args:
        residual: The paths of the dense layers that write to the residual stream, such as
            "*/mlp/proj"; those of attention layers count too. By default they are found.
        depth: The number of blocks, L. Left out, it is half the residual branches.
        std: The standard deviation.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> jaxinit.schemes.gpt2(std=0.01)
        gpt2(std=0.01)

    Reference: [Radford et al., 2019](https://cdn.openai.com/better-language-models/language_models_are_unsupervised_multitask_learners.pdf).
    """
    patterns, std = globs("residual", residual), non_negative("std", std)
    depth = None if depth is None else integer("depth", depth, 1)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        kernels = of_kind(parameters, PROJECTIONS, "kernel")
        ask = f"Pass schemes.gpt2(residual=glob), choosing among {nearest(('proj',), kernels)}, ..."
        if not patterns:
            last = residual_kernels("gpt2", kernels, ask)
            count = 2 * depth if depth else kernels[0].place.branches
        else:
            given = (
                *named("residual", patterns, kernels),
                *(p for p in kernels if p.part == "out"),
            )
            last = list({p.index: p for p in given}.values())
            count = 2 * depth if depth else _count_branches(last)
        return _transformer(parameters, std, last, std / math.sqrt(count))

    return choose


def _count_branches(projections: Sequence[Parameter]) -> int:
    """How many residual branches there are, given the projections that a user named."""
    count = sum(p.copies for p in projections)
    attention = sum(p.copies for p in projections if p.layer == "attention")
    if projections[0].has_place and (branches := projections[0].place.branches):
        if all(p.residual for p in projections):
            return branches
    elif count % 2 == 0 and attention in (0, count // 2):
        # Two for each block, so of two sorts, and stacked alike: experts would pass for depth.
        sorts = {(p.layer_path.rpartition("/")[2], p.shape) for p in projections}
        if len({p.copies for p in projections}) == 1 < len(sorts):
            return count
    raise ValueError(
        f"gpt2 found {count} residual projections, {attention} of them in attention, which is not "
        "two for each block. Check residual=, or pass depth= or forward=."
    )


@register_scheme("neox")
def neox() -> Chooser:
    """GPT-NeoX's start: N(√(2/5d)) for width d, and residual projections N(2/(L√d)) for L layers.

    Biases are 0. The forward pass shows the projections, the width and the depth.

    Returns:
        preset (Preset): A step of a scheme.

    Examples:
        >>> jaxinit.schemes.neox().to_config()
        {'name': 'neox'}

    Reference: [Black et al., 2022](https://arxiv.org/abs/2204.06745).
    """

    def choose(parameters: Sequence[Parameter]) -> Choices:
        ask = "Use rules, or schemes.gpt2(residual=..., depth=...)."
        last = residual_kernels("neox", of_kind(parameters, PROJECTIONS, "kernel"), ask)
        if not last:
            raise ValueError(f"neox reads the width from residual projections, and has none. {ask}")
        width, *others = sorted({sizes(p)[2] for p in last})
        if others:
            raise ValueError(f"neox needs one width, but found {width} and {others[0]}. {ask}")
        layers = last[0].place.branches / 2
        return _transformer(
            parameters, math.sqrt(2 / (5 * width)), last, 2 / (layers * math.sqrt(width))
        )

    return choose
