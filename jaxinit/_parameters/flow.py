"""The architecture that a forward pass shows: its residual stream, first layers and heads.

The reader enters each step on the signal as a node. A residual sum adds a value, or one projection
of it, to a branch that is computed from that value and holds no such sum itself.
"""

import dataclasses
import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from jaxinit._parameters.axis_map import Taken
from jaxinit._parameters.parameter import Place
from jaxinit._parameters.signals import Level, Signal
from jaxinit._parameters.uses import Use


class Op(enum.Enum):
    KERNEL = "a kernel's product"
    LINEAR = "a step that is linear in one signal"
    SUM = "of two signals"
    PRODUCT = "of two signals, entry by entry"
    MIX = "a contraction of two signals"
    EXP = "as in a softmax"
    OTHER = "a nonlinear step, or an input"


_OPS = {
    **dict.fromkeys(("add", "add_any", "sub", "concatenate", "stack", "scatter-add"), Op.SUM),
    **dict.fromkeys(("mul", "div", "select_n", "gather", "dynamic_slice"), Op.PRODUCT),
    **dict.fromkeys(("dot_general", "ragged_dot_general"), Op.MIX),
}
_LINEAR = (
    "reduce_sum",
    "reduce_window_sum",
    "reduce_window_max",
    "neg",
    "slice",
    "split",
    "unstack",
    "scan",
    "cond",
    "while",
)


@dataclasses.dataclass(eq=False)
class Node:
    """One step on the signal.

    Attributes:
        uses: The parameters that it applies.
        loops: The length of each scan around it, with the order of the scan's first node.
    """

    order: int
    op: Op
    parents: tuple["Node", ...]
    uses: tuple[Use, ...]
    loops: tuple[tuple[int, int], ...]
    is_add: bool = False
    follows_kernel: bool = False
    follows_mix: bool = False  # with no kernel since


@dataclasses.dataclass(eq=False)
class _Branch:
    fork: Node
    nodes: list[Node]
    ends: list[Node]  # its last kernels, and the norms after them
    is_attention: bool


class Flow:
    """The steps on the signal, each under the token of its result."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._by_token: dict[object, Node] = {}
        self.loops: tuple[tuple[int, int], ...] = ()

    def __len__(self) -> int:
        return len(self._nodes)

    def enter(
        self, name: str, result: Signal, operands: Sequence[Signal], uses: Iterable[Use] = ()
    ) -> None:
        if result.token in self._by_token or not _flows(result):
            return
        for operand in filter(_flows, operands):
            self.enter("input", operand, ())
        parents = tuple(dict.fromkeys(self._by_token[x.token] for x in operands if _flows(x)))
        uses = tuple(uses)
        op = _OPS.get(name, Op.LINEAR if name in _LINEAR else Op.EXP if name == "exp" else Op.OTHER)
        is_kernel = any(use.layout.role == "kernel" for use in uses)
        op = (
            Op.KERNEL
            if is_kernel
            else Op.LINEAR
            if name in _OPS and len(parents) == 1 and len(set(map(id, operands))) == len(operands)
            else op
        )
        node = Node(len(self), op, parents, uses, self.loops, name in ("add", "add_any"))
        node.follows_kernel = is_kernel or any(parent.follows_kernel for parent in parents)
        node.follows_mix = not is_kernel and (
            op is Op.MIX or any(p.follows_mix and p.op is not Op.EXP for p in parents)
        )
        self._nodes.append(node)
        self._by_token[result.token] = node

    def places(self) -> dict[int, Place]:
        """Each parameter's place, by its index."""
        sums: dict[Node, Node] = {}  # each residual sum's fork
        branches: dict[tuple[Node, bool], list[_Branch]] = defaultdict(list)
        for node in self._nodes:
            if node.is_add and len(node.parents) == 2 and (found := _branches(node, sums)):
                sums[node] = found[0].fork
                for branch in found:  # experts are one branch, but attention beside them is another
                    branches[branch.fork, branch.is_attention].append(branch)

        inside: dict[int, Place] = {}
        numbers = _numbered([each[0] for each in branches.values()])
        total = sum(map(len, numbers))
        for blocks, terms in zip(numbers, branches.values(), strict=True):
            for branch in terms:
                layers = _longest_chain(branch.nodes)
                last = {
                    use.index
                    for node in branch.ends
                    for use in node.uses
                    if use.layout.role != "bias"
                }
                for index in (use.index for node in branch.nodes for use in node.uses):
                    place = Place(blocks, index in last, branch_layers=layers, branches=total)
                    inside.setdefault(index, place)

        feeding: set[Node] = set()  # what reaches a kernel or the residual stream
        for node in reversed(self._nodes):
            if node.op is Op.KERNEL or node in sums or node in feeding:
                feeding.update(node.parents)
        firsts: dict[int, bool] = {}
        heads: dict[int, bool] = {}
        for node in (node for node in self._nodes if node.op is Op.KERNEL):
            for use in (use for use in node.uses if use.layout.role == "kernel"):
                is_single = not _scans(use)
                firsts[use.index] = firsts.get(use.index, is_single) and not any(
                    p.follows_kernel for p in node.parents
                )
                heads[use.index] = heads.get(use.index, is_single) and node not in feeding
        indices = {use.index for node in self._nodes for use in node.uses}
        return defaultdict(
            lambda: Place(branches=total),
            {
                i: inside.get(i, Place(branches=total))._replace(
                    first=firsts.get(i, False), head=heads.get(i, False)
                )
                for i in indices
            },
        )


def _flows(x: Signal) -> bool:
    is_masked_kernel = x.level is Level.PLAIN and x.rank > 1
    return x.level >= Level.PLAIN and not is_masked_kernel


def _scans(use: Use) -> int:
    return sum(how is Taken.SCANNED for how, _ in use.axes.taken)


def _reach(starts: Iterable[Node], passes: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        found += (new := [parent for parent in passes(node) if parent not in seen])
        seen.update(new)
    return found


def _same_value(node: Node) -> list[Node]:
    """The node, and those that it only scales, masks, pools or shifts."""

    def passes(node: Node) -> Iterable[Node]:
        live = [parent for parent in node.parents if parent.follows_kernel] or node.parents
        return live if node.op is Op.LINEAR or (node.op is Op.PRODUCT and len(live) == 1) else ()

    return _reach([node], passes)


def _linear_parents(node: Node, sums: Collection[Node]) -> Iterable[Node]:
    return (
        node.parents
        if node.op in (Op.LINEAR, Op.SUM, Op.PRODUCT, Op.MIX) and node not in sums
        else ()
    )


def _branches(add: Node, sums: Mapping[Node, Node]) -> list[_Branch]:
    """The branches that a sum adds to the stream, if it is a residual one."""
    orders = list(itertools.permutations(add.parents))
    for skip, other in orders:
        forks = _same_value(skip)
        forks += [sums[node] for node in forks if node in sums]  # as in x + attention(x) + mlp(x)
        if found := _terms(other, forks, sums):
            return found
    for skip, other in orders:
        before = _reach([skip], lambda node: _linear_parents(node, sums))
        kernels = [node for node in before if node.op is Op.KERNEL]
        if len(kernels) == 1 and kernels[0].parents and not any(node in sums for node in before):
            found = _terms(other, _same_value(kernels[0].parents[0]), sums)
            # Beside a projection, a linear branch is an adapter or a fused layer.
            if found and all(
                _longest_chain(b.nodes) > 1 and any(n.op is Op.OTHER for n in b.nodes)
                for b in found
            ):
                return found
    return []


def _terms(end: Node, forks: Sequence[Node], sums: Mapping[Node, Node]) -> list[_Branch]:
    earliest, stops = min(fork.order for fork in forks), set(forks)

    def passes(node: Node) -> Iterable[Node]:
        return () if node in stops or node in sums or node.order < earliest else node.parents

    def fed_by_fork(start: Node) -> list[Node]:
        fed = set(stops)
        for node in sorted(_reach([start], passes), key=lambda node: node.order):
            fed.update([node] if node not in sums and not fed.isdisjoint(node.parents) else [])
        return sorted(fed - stops, key=lambda node: node.order)

    reached = _reach([end], passes)
    fork = max(
        (node for node in reached if node in stops), key=lambda node: node.order, default=None
    )
    if fork is None or any(
        node in sums and node not in stops and node.order > fork.order for node in reached
    ):
        return []
    nodes = set(fed_by_fork(end))

    def last_of(through: Callable[[Node], Iterable[Node]]) -> list[Node]:
        before = _reach(
            [end], lambda node: through(node) if node in nodes and node.op is not Op.KERNEL else ()
        )
        return [node for node in before if node in nodes]

    before = last_of(lambda node: () if _is_scores(node) else _linear_parents(node, sums))
    if not any(node.op is Op.KERNEL for node in before):  # it ends in an activation
        before = [
            n
            for n in last_of(lambda node: () if node.op is Op.MIX else node.parents)
            if n.op is Op.KERNEL
        ]
    after = [node for node in before if node.op is not Op.KERNEL]
    norms = [node for node in after if any(use.kind == "norm" for use in node.uses)]
    branches = []
    for kernel in (node for node in before if node.op is Op.KERNEL):
        own = fed_by_fork(kernel)
        is_attention = any(node.op is Op.EXP and node.follows_mix for node in own)
        branches.append(_Branch(fork, own, [kernel, *norms], is_attention))
    if branches:  # what follows the last kernels, such as a router or a norm, goes with the first
        branches[0].nodes += nodes.difference(*(branch.nodes for branch in branches))
    return sorted(branches, key=lambda branch: branch.ends[0].order)


def _is_scores(node: Node) -> bool:
    """Whether it contracts two kernels' results with each other, as attention does."""
    sides = (_reach([parent], lambda n: _linear_parents(n, ())) for parent in node.parents)
    return node.op is Op.MIX and all(any(n.op is Op.KERNEL for n in side) for side in sides)


def _longest_chain(nodes: Iterable[Node]) -> int:
    """The most kernels on one path."""
    lengths: dict[Node, int] = {}
    for node in sorted(nodes, key=lambda node: node.order):
        lengths[node] = max((lengths.get(p, 0) for p in node.parents), default=0) + (
            node.op is Op.KERNEL
        )
    return max(lengths.values(), default=0)


def _numbered(branches: Sequence[_Branch]) -> list[tuple[int, ...]]:
    """Each branch's numbers as they run: one for each step of a scan over its layers."""
    moments = []
    for position, branch in enumerate(branches):
        kernel = branch.ends[0]
        loops = kernel.loops[: max(map(_scans, kernel.uses))]
        for steps in itertools.product(*(range(length) for length, _ in loops)):
            when = [(start, step) for (_, start), step in zip(loops, steps, strict=True)]
            moments.append(([*when, (kernel.order, 0)], position))
    numbers = defaultdict(list)
    for number, (_, position) in enumerate(sorted(moments)):
        numbers[position].append(number)
    return [tuple(numbers[position]) for position in range(len(branches))]
