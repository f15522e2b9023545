"""Recipes for language models."""

import math
from collections.abc import Sequence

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
)


@register_scheme("gpt2")
def gpt2(residual: Globs | None = None, depth: int | None = None, std: float = 0.02) -> Chooser:
    """Kernels and embeddings N(std), biases 0; residual projections N(std/√(2L)) for L blocks.

    Args:
        residual: The paths of the dense layers that write to the residual stream, such as
            "*/mlp/proj". The output projections of attention layers count without it.
        depth: L. Left out, it is half the number of residual projections.
        std: The standard deviation.
    """
    patterns, std = globs("residual", residual), non_negative("std", std)
    depth = None if depth is None else integer("depth", depth, 1)
    init = normal(std)
    weights: Table = {(("dense", "attention", "embed"), ("kernel", "embedding")): init}
    table = by_role(weights, {(PROJECTIONS, "bias"): zeros}, PLAIN_NORMS)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        kernels = of_kind(parameters, PROJECTIONS, "kernel")
        if not patterns:
            raise ValueError(
                "gpt2 cannot tell which dense layers write to the residual stream. Pass "
                f"schemes.gpt2(residual=glob), choosing among {nearest(('proj',), kernels)}, ..."
            )
        given = named("residual", patterns, kernels)
        outputs = {p.index: p for p in (*given, *(p for p in kernels if p.part == "out"))}
        count = sum(p.copies for p in outputs.values())
        # Each block has as many attention projections as others, if it uses an attention layer.
        attention = sum(p.copies for p in outputs.values() if p.layer == "attention")
        if depth is None and (count % 2 or attention not in (0, count // 2)):
            raise ValueError(
                f"gpt2 found {count} residual projections, {attention} of them in attention, which "
                "is not two for each block. Check residual=, or pass depth=."
            )
        small = normal(std / math.sqrt(2 * depth if depth else count))
        return {
            **table(parameters),
            **{p.path: init for p in position_embeddings(parameters, ())},
            **{p.path: small for p in kernels if p.index in outputs},
        }

    return choose
