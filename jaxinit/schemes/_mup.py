"""The maximal update parametrization, μP, with no multipliers in the forward pass."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

from jaxinit._base.arguments import flag, is_sequence, literal, several
from jaxinit._base.types import Role
from jaxinit._initializers.constant import zeros
from jaxinit._initializers.normal import normal
from jaxinit._parameters.parameter import KERNELS, Parameter
from jaxinit._rules.assign import why_unread
from jaxinit._rules.rules import Choices, Chooser, Preset, register_scheme
from jaxinit.schemes._tables import PLAIN_NORMS, by_role, need_structure, sizes

Optimizer: TypeAlias = Literal["adam", "sgd"]
_Widths: TypeAlias = Sequence[tuple[str, float, float]]
_MATRICES: tuple[Role, ...] = (*KERNELS, "lora_a", "lora_b")


def _widths(p: Parameter) -> tuple[float, float]:
    """Its fan-in, which counts only for a kernel, and its outputs."""
    if p.is_unread_matrix:
        raise ValueError(f"μP needs the fans of {p}. {why_unread(p)}")
    if p.role in _MATRICES or p.role == "embedding":
        outputs = sizes(p)[2]
        return (p.fan_in or 1) if p.role in _MATRICES else 1, outputs
    return 1, math.prod(p.layer_shape)


def _table(base: Iterable[Parameter] | _Widths) -> dict[str, tuple[float, float]]:
    rows = list(several(base))
    if not rows or not all(isinstance(row, Parameter) or is_sequence(row) for row in rows):
        raise TypeError(
            f"base must be jaxinit.describe of a narrow model, got {type(base).__name__}."
        )
    return {
        row.path if isinstance(row, Parameter) else row[0]: _widths(row)
        if isinstance(row, Parameter)
        else (row[1], row[2])
        for row in rows
    }


def _ratios(p: Parameter, base: Mapping[str, tuple[float, float]]) -> tuple[float, float]:
    if p.path not in base:
        raise ValueError(f"The base model has no {p}. It must be the same model, only narrower.")
    (fan_in, outputs), (base_in, base_outputs) = _widths(p), base[p.path]
    return fan_in / base_in, outputs / base_outputs


def mup(base: Iterable[Parameter], *, logits_divided: bool = False) -> Preset:
    """Start a model so that the learning rate that is best for a narrow one is best for it too.

    Kernels are N(1/√fan_in), and the readout's std is further divided by √r, where r is its fan-in
    over the base model's. Embeddings and position tables are N(1), but one that is tied to the
    readout is N(1/√(base width)). Biases are 0. Train with `mup_learning_rate`, and let attention
    divide its scores by d, not by √d.

    Args:
        base: `describe` of the same model at a small width.
        logits_divided: Whether the model divides its logits by r, as a tied readout needs.

    Returns:
        preset (Preset): A step of a scheme.

    Raises:
        ValueError: When it is applied, if the base has other paths, or if a readout is tied and
            `logits_divided` is not set.

    Examples:
        >>> import flax.linen as nn
        >>> def net(width):
        ...     return nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(2)])
        >>> scheme = jaxinit.schemes.mup(jaxinit.describe(net(16), jnp.ones(4)))
        >>> jaxinit.describe(net(64), jnp.ones(4), scheme=scheme)["layers_2/kernel"].initializer
        normal(stddev=0.0625)

    Reference: [Yang et al., 2022](https://arxiv.org/abs/2203.03466), table 3.
    """
    widths = tuple((path, *pair) for path, pair in _table(base).items())
    return _registered(widths, flag("logits_divided", logits_divided))


@register_scheme("mup")
def _registered(base: _Widths, logits_divided: bool = False) -> Chooser:
    widths = _table(base)

    def choose(parameters: Sequence[Parameter]) -> Choices:
        for path in sorted(widths.keys() - {p.path for p in parameters}):
            raise ValueError(f"The base model has {path!r}, and this one does not.")
        ratios = {p.path: _ratios(p, widths)[0] for p in parameters}
        need_structure("mup", parameters, "Pass forward=, so that it can find the readout.")
        tables = {p.index for p in parameters if p.role == "embedding"}
        chosen = dict(by_role(PLAIN_NORMS)(parameters))
        for p in parameters:
            if p.index in tables and p.head:
                if not flag("logits_divided", logits_divided):
                    raise ValueError(
                        f"{p} is tied to the readout, which under μP must divide its logits by the "
                        "width over the base width. Do that in the model, and then pass "
                        "schemes.mup(base, logits_divided=True)."
                    )
                width = next(
                    widths[q.path][1]
                    for q in parameters
                    if q.index == p.index and q.role == "embedding"
                )
                chosen[p.path] = normal(width**-0.5)
            elif p.role in ("embedding", "position"):
                chosen[p.path] = normal(1.0)
            elif p.role in KERNELS:
                chosen[p.path] = normal((_widths(p)[0] * (ratios[p.path] if p.head else 1)) ** -0.5)
            elif p.role == "bias":
                chosen[p.path] = zeros
        return chosen

    return choose


def mup_learning_rate(
    base: Iterable[Parameter], optimizer: Optimizer = "adam"
) -> Callable[[Parameter], float]:
    """Give each parameter the factor by which μP multiplies its learning rate.

    It is 1/r for Adam, where r is a kernel's fan-in over the base model's, and 1 for biases, scales
    and embeddings. For SGD it is that times the parameter's outputs over the base model's.

    Args:
        base: `describe` of the same model at a small width.
        optimizer: "adam" for any optimizer that normalizes its steps, or "sgd".

    Returns:
        A function of a `Parameter`, for `describe(...).tree`.

    Examples:
        >>> import flax.linen as nn
        >>> base, wide = (jaxinit.describe(nn.Dense(2), jnp.ones(n)) for n in (16, 64))
        >>> wide.tree(jaxinit.schemes.mup_learning_rate(base))
        {'kernel': 0.25, 'bias': 1.0}

    Reference: [Yang et al., 2022](https://arxiv.org/abs/2203.03466), table 3.
    """
    widths, is_sgd = _table(base), literal("optimizer", optimizer, Optimizer) == "sgd"

    def multiplier(p: Parameter) -> float:
        r, outputs = _ratios(p, widths)
        return (outputs if is_sgd else 1) / r

    return multiplier
