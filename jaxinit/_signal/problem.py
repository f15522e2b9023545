"""What can be wrong with a start, in words."""

import dataclasses
from typing import Literal, TypeAlias

from jaxinit._base.text import plain

Kind: TypeAlias = Literal[
    "not finite", "explodes", "vanishes", "dies", "dead units", "saturates", "identical units",
    "collapses", "too large", "stuck",
]  # fmt: skip

# What the signal does, and what usually mends it.
_WORDS: dict[Kind, tuple[str, str]] = {
    "not finite": ("stops being finite", "Check this layer's weights, its input and its dtype."),
    "explodes": (
        "explodes",
        'Use smaller kernels, or shrink the residual branches, as "gpt2" and "fixup" do.',
    ),
    "vanishes": (
        "vanishes",
        "Use larger kernels, such as he_normal before a ReLU, or jaxinit.calibrate.",
    ),
    "dies": ("dies", "Look for a zero kernel or scale, or a negative bias, beside a ReLU."),
    "dead units": ("meets dead units", "Start the biases at 0, and centre the inputs."),
    "saturates": (
        "saturates",
        "Use smaller kernels, such as xavier_normal, and scale the inputs to about 1.",
    ),
    "identical units": ("has identical units", "Draw this kernel at random."),
    "collapses": (
        "collapses",
        "Use pre-norm blocks, smaller residual branches, or kernels that outweigh the biases.",
    ),
    "too large": ("is too large", "Use a smaller head or tied embedding, and inputs of size 1."),
    "stuck": ("never reaches a zero", "Of two zeros in a row, draw the first at random."),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """The first layer at which a signal fails. It prints as three sentences.

    Attributes:
        layer: The name of its row.
        signal: "activations" or "gradients".
        kind: "not finite", "explodes", "vanishes", "dies", "dead units", "saturates",
            "identical units", "collapses", "too large" or "stuck".
        figure: The number that shows it.
        evidence: That number in a sentence.

    Examples:
        >>> weights = {"w": 1e4 * jnp.eye(2)}
        >>> report = jaxinit.diagnose(weights, forward=lambda p: jnp.array([[1.0, -1.0]]) @ p["w"])
        >>> report.problem.layer, report.problem.kind, report.problem.figure
        ('w', 'explodes', 10000.0)
    """

    layer: str
    signal: Literal["activations", "gradients"]
    kind: Kind
    figure: float = float("nan")
    evidence: str = ""

    @property
    def remedy(self) -> str:
        """What usually mends it."""
        return _WORDS[self.kind][1]

    def __str__(self) -> str:
        direction = "forward" if self.signal == "activations" else "backward"
        where = f"The {direction} signal ({self.signal}) {_WORDS[self.kind][0]} at {self.layer}."
        return "\n".join(map(plain, filter(None, (where, self.evidence, self.remedy))))
