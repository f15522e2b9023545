"""Follow the flow of data through the rows, to where a signal first goes wrong.

docs/diagnostics.md gives the reason for each threshold.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from jaxinit._parameters.parameter import Parameter
from jaxinit._signal.graph import INPUT, Graph, Sources, Weight, rows_in
from jaxinit._signal.layers import is_matrix
from jaxinit._signal.measure import Measurement
from jaxinit._signal.problem import Kind, Problem
from jaxinit._signal.rows import LayerStats, own_part
from jaxinit._signal.statistics import sample_shape

_MOST_FLAT = 0.75  # of a layer's units or outputs
_ROUNDING = 1e-5  # a variation that float32 alone may cause
_LARGEST_OUTPUT = 4.0

# The row, the kind, the figure and the evidence.
Finding: TypeAlias = tuple[int, Kind, float, str]


@dataclasses.dataclass(frozen=True)
class Case:
    """All that was measured.

    Attributes:
        rows: At the start.
        moved: The rows after each zero weight has moved that can.
        flow: Of values. Its results are the loss and then the model's outputs.
        returns: The flow along which gradients return.
        outputs: The mean, the std and the last axis's length of each of those results.
        inputs: The root mean square of each floating-point input.
    """

    rows: Sequence[LayerStats]
    moved: Sequence[LayerStats]
    flow: Graph
    returns: Graph
    outputs: Sequence[tuple[float, float, int]]
    inputs: Sequence[float]
    limit: float

    def own_scale(self) -> tuple[float, float]:
        """From 1 to the inputs' size, as far as the first layers show that too."""
        firsts = [
            row.rms for i, row in enumerate(self.rows) if not self.flow.parents(i) and row.rms > 0
        ]
        inputs = [size for size in self.inputs if 0 < size < math.inf]
        if not inputs or not firsts:
            return 1.0, 1.0
        return min(1, max(min(inputs), min(firsts))), max(1, min(max(inputs), max(firsts)))


def forward_problem(case: Case) -> Problem | None:
    low, high = case.own_scale()
    findings = [
        *_growth(case, high),
        *_decay(case, low),
        *_units(case),
        *(f for result in case.flow.results[1:] for f in _collapse(case, result)),
    ]
    if not (findings := findings or list(_outputs(case))):
        return None
    row, kind, figure, evidence = min(findings, key=lambda finding: finding[0])
    return Problem(case.rows[row].layer, "activations", kind, figure, evidence)


def _growth(case: Case, scale: float) -> Iterator[Finding]:
    for i, row in enumerate(case.rows):
        if not math.isfinite(row.rms):
            yield i, "not finite", row.rms, f"Its output's root mean square is {row.rms}."
        elif row.rms > scale * case.limit:
            yield i, "explodes", row.rms, _size_against(row.rms, scale)


def _size_against(size: float, scale: float) -> str:
    return f"Its output's root mean square is {size:.3g}, where the model's scale is {scale:.3g}."


def _decay(case: Case, scale: float) -> Iterator[Finding]:
    """A weak layer is harmless if the signal gets around it, or if it is only a small head."""
    rows, flow = case.rows, case.flow
    in_loss = set(flow.ancestors(rows_in(flow.results[0])))
    # A zero counts only if the loss depends on it, and yet no step will move it.
    weak = [
        row.rms < scale / case.limit and (row.rms > 0 or (i in in_loss and not moved.rms))
        for i, (row, moved) in enumerate(zip(rows, case.moved, strict=True))
    ]

    def is_starved(sources: Sources) -> bool:
        parents = rows_in(sources)
        return bool(parents) and INPUT not in sources and all(weak[row] for row in parents)

    failing = [
        i
        for i, call in enumerate(flow.calls)
        if weak[i] and call.layer.has_kernel and is_starved(call.sources)
    ]
    for result in case.flow.results[1:]:
        head, body = flow.ends(result)
        if head is None:
            is_lone_head = all(rows[i].rms and not flow.parents(i) for i in rows_in(body))
            failing += rows_in(body) if is_starved(body) and not is_lone_head else []
        elif weak[head] and (
            not case.moved[head].rms
            or all(rows[i].rms < scale / math.sqrt(case.limit) for i in rows_in(body))
        ):
            failing.append(head)
    for i in failing:
        while is_starved(flow.calls[i].sources):
            i = flow.parents(i)[0]
        yield (
            i,
            "vanishes" if rows[i].rms else "dies",
            rows[i].rms,
            _size_against(rows[i].rms, scale),
        )


def _units(case: Case) -> Iterator[Finding]:
    hidden = {
        row
        for i in range(len(case.rows))
        if case.flow.calls[i].layer.has_kernel
        for row in case.flow.parents(i)
    }
    hidden = set(case.flow.ancestors(hidden))
    for i, (row, call) in enumerate(zip(case.moved, case.flow.calls, strict=True)):
        # By chance, half of the units are off for inputs that are alike: allow three stds more.
        chance = 0.5 + 1.5 / math.sqrt(sample_shape(call.layer.shape, call.layer.unit_axis)[-1])
        spread, others = row.unit_variation, (row.batch_variation, row.token_variation)
        varies = max((each for each in others if each is not None), default=1) > 100 * _ROUNDING
        if (
            call.layer.has_kernel
            and i in hidden
            and varies
            and spread is not None
            and spread < _ROUNDING
        ):
            yield i, "identical units", spread, f"Its units differ by {spread:.2g} of their size."
        if row.dead and row.rms and row.dead > max(_MOST_FLAT, min(chance, 0.99)) and row.size > 8:
            yield i, "dead units", row.dead, f"{row.dead:.0%} of its units are off for every input."
        if row.saturated and row.saturated > _MOST_FLAT:
            evidence = f"{row.saturated:.0%} of its outputs lie where the activation is flat."
            yield i, "saturates", row.saturated, evidence


def _collapse(case: Case, result: Sources) -> Iterator[Finding]:
    """All that a head reads has lost what told inputs, or tokens, apart."""
    flow, (_, body) = case.flow, case.flow.ends(result)
    before = flow.ancestors(rows_in(body))
    # Tokens are compared by variance. A deep ReLU network trains with far less across its batch.
    for field, what, limit in (
        ("batch_variation", "inputs", case.limit),
        ("token_variation", "tokens", math.sqrt(case.limit)),
    ):
        spreads = {i: getattr(case.moved[i], field) for i in before}
        start = max((s for i, s in spreads.items() if s and flow.is_first(i)), default=0)
        lost = {i for i, s in spreads.items() if s is not None and s < start / limit}

        def last_with_axis(
            sources: Sources, spreads: dict[int, float | None] = spreads
        ) -> set[int | str]:
            found: set[int | str] = {source for source in sources if not isinstance(source, Weight)}
            for i in reversed(before):
                if i in found and spreads[i] is None:  # pooled, as before a head
                    found = found - {i} | set(flow.parents(i))
            return found

        rows = last_with_axis(body)
        if start < 100 * _ROUNDING or not rows or not rows <= lost:
            continue
        while rows and rows <= lost:
            i = min(row for row in rows if isinstance(row, int))
            rows = last_with_axis(flow.calls[i].sources)
        evidence = (
            f"Its {what} differ by {spreads[i]:.2g} of their size, and by {start:.2g} at the start."
        )
        yield i, "collapses", spreads[i], evidence


def _outputs(case: Case) -> Iterator[Finding]:
    for position, (mean, std, length) in enumerate(case.outputs):
        result = case.flow.results[position]
        # A mask puts -inf among logits, which the loss or a random projection then inherits.
        is_masked = any(other == -math.inf for other, _, _ in case.outputs[1:])
        if not math.isfinite(mean) and not (is_masked and (mean == -math.inf or not position)):
            row = max(rows_in(result), default=len(case.rows) - 1)
            yield row, "not finite", mean, f"After it, the model's output or loss is {mean}."
        elif position and (head := case.flow.ends(result)[0]) is not None:
            own = case.rows[head].std
            is_softmax = math.isclose(mean * length, 1, rel_tol=0.01) and std < 1
            hides_logits = is_softmax or (length == 1 and not std) or not std < own * case.limit
            if (size := own if hides_logits else std) > _LARGEST_OUTPUT:
                yield head, "too large", size, f"The model's output has a std of {size:.3g}."


def backward_problem(case: Case) -> Problem | None:
    graph, norms = case.returns, [row.grad_norm for row in case.moved]
    if case.rows[0].grad_std is None:
        return None
    reached = graph.ancestors(rows_in(graph.results[0]))
    start = max((norms[i] for i in rows_in(graph.results[0]) if norms[i] < math.inf), default=0)
    findings: list[Finding] = []
    for i in reached:
        if not math.isfinite(norms[i]):
            findings.append((i, "not finite", norms[i], f"Its gradient's norm is {norms[i]}."))
        elif norms[i] > start * case.limit > 0:
            findings.append((i, "explodes", norms[i], _norm_against(norms[i], start)))
    for result in graph.results[1:]:
        if set(rows_in(result)) <= set(reached):  # a loss may ignore an output
            findings += _fading(case, result, norms)
    if not findings:
        return None
    row, kind, figure, evidence = max(findings, key=lambda finding: finding[0])
    return Problem(case.rows[row].layer, "gradients", kind, figure, evidence)


def _norm_against(norm: float, start: float) -> str:
    return f"Its gradient's norm is {norm:.3g}, and {start:.3g} at the model's end."


def _fading(case: Case, result: Sources, norms: Sequence[float]) -> Iterator[Finding]:
    """The gradient reaches none of the first layers. A small head only delays it."""
    graph, (head, body) = case.returns, case.returns.ends(result)
    start = max((norms[i] for i in rows_in(body)), default=0) or (norms[head] if head else 0)
    before, cut_off = graph.ancestors(rows_in(body)), set[int]()
    for i in before:
        if norms[i] < start / case.limit and cut_off.issuperset(graph.parents(i)):
            cut_off.add(i)
    firsts = [i for i in before if graph.is_first(i)]
    if firsts and INPUT not in body and cut_off.issuperset(firsts):
        i = max(cut_off)
        yield i, "vanishes" if norms[i] else "dies", norms[i], _norm_against(norms[i], start)


def stuck_zero(
    case: Case, last: Measurement, parameters: Sequence[Parameter], trained: Collection[int]
) -> Problem | None:
    """The first kernel or scale that is still zero, and gets no gradient."""
    if last.gradients is None:
        return None
    for p in parameters:
        is_factor = (
            is_matrix(p) or p.is_unread_matrix or (p.role == "scale" and not p.layout.offset)
        )
        summary = last.weights[p.index]
        if is_factor and p.index in trained and (summary.is_zero & (summary.gradient == 0)).any():
            calls = (
                c for c in case.flow.calls if any(q.index == p.index for q in c.layer.parameters)
            )
            name = next((c.name for c in calls if own_part(summary, c).is_zero.any()), p.path)
            evidence = f"{p.path} is 0, and so is its gradient after all other zeros have moved."
            return Problem(name, "gradients", "stuck", 0.0, evidence)
    return None
