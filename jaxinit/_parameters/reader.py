"""Read how each parameter is used from a traced forward pass, in any framework.

This file follows arrays through calls, loops and rearrangements, to the products and lookups that
make a layer. `arithmetic.py` reads the elementwise steps around them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from jaxinit._base.compat import Jaxpr, JaxprEqn, is_traced
from jaxinit._base.layout import Layout
from jaxinit._base.types import LayerKind, Leaf
from jaxinit._jaxpr.walk import AnyJaxpr, Atom, callee, is_key, opened, scan_counts, type_of
from jaxinit._parameters.arithmetic import Arithmetic
from jaxinit._parameters.axis_map import (
    REPEATED,
    AxisMap,
    Factor,
    Taken,
    cropped,
    is_copy,
    is_rearrangement,
    moved,
)
from jaxinit._parameters.flow import Flow
from jaxinit._parameters.parameter import Parameter
from jaxinit._parameters.signals import Level, Output, Signal, View
from jaxinit._parameters.uses import Purpose, Use, with_uses


class Reading(NamedTuple):
    """The parameters, each with its place, and the uses that they were read from, in order."""

    parameters: list[Parameter]
    uses: list[Use]


def read(
    jaxpr: Jaxpr,
    arguments: Sequence[Leaf],
    indices: Sequence[int | None],
    parameters: Sequence[Parameter],
) -> Reading:
    """Describe the parameters by their use. `indices` says which of the arguments each one is."""
    reader = Reader(parameters)
    signals = [
        reader.constant(value, var)
        if index is None
        else Signal(Level.WEIGHTS, views=(View(index, AxisMap.of(type_of(var).shape)),))
        for var, value, index in zip(jaxpr.invars, arguments, indices, strict=True)
    ]
    reader.walk(jaxpr, signals)
    places = functools.cache(reader.flow.places)
    described = with_uses(parameters, reader.uses, reader.doubts)
    return Reading([dataclasses.replace(p, places=places) for p in described], list(reader.uses))


class Reader(Arithmetic):
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        super().__init__(parameters)
        self._tokens: dict[object, object] = {}
        self.flow = Flow()

    def constant(self, value: Leaf, atom: Atom) -> Signal:
        kind = type_of(atom)
        is_known = value is not None and not is_traced(value) and not is_key(atom)
        if is_known and getattr(kind, "size", 0) == 1 and kind.dtype.kind != "c":
            return Signal(Level.NUMBER, float(np.asarray(value).reshape(())))
        if value is None or is_key(atom):
            return Signal(Level.PLAIN)
        # One input is a new constant at each use.
        name = (value.shape, hash(value.tobytes())) if isinstance(value, np.ndarray) else id(value)
        return Signal(Level.PLAIN, token=self._tokens.setdefault(name, object()))

    def step(self, equation: JaxprEqn, operands: list[Signal]) -> Sequence[Signal]:
        name = equation.primitive.name
        if (inner := callee(equation)) is not None:
            return self.walk(inner, operands)
        if is_copy(equation) and len(operands) == len(equation.outvars):
            return operands
        start = len(self.noted)
        results = self._results(equation, operands)
        # The steps inside a loop or a branch have taken their own.
        uses, self.noted[start:] = [use for use in self.noted[start:] if use in self.uses], []
        for use in uses:
            use.equation = equation
        for use, axes in results[0].outputs if results else ():
            if use in uses or (use.kind == "norm" and name == "mul"):
                use.equation, use.unit_axis = equation, max(axes.long_axes, default=-1)
        for result in results:
            self.flow.enter(name, result, operands, uses)
        return results

    def _results(self, equation: JaxprEqn, operands: list[Signal]) -> Sequence[Signal]:
        if is_rearrangement(equation):
            return [
                self._rearranged(equation, operands[0], i) for i in range(len(equation.outvars))
            ]
        if special := self._SPECIAL.get(equation.primitive.name):
            return special(self, equation, operands)
        return super().step(equation, operands)

    def _rearranged(self, equation: JaxprEqn, x: Signal, position: int) -> Signal:
        if x.level is Level.NUMBER and type_of(equation.outvars[position]).size > 1:
            return Signal(Level.PLAIN, x.number)  # `jnp.ones(shape)` may well be the example input
        x = x.mapped(lambda axes: moved(axes, equation, position))
        is_part = equation.primitive.name in ("slice", "split", "unstack")
        return dataclasses.replace(x, is_pure=False, token=object()) if is_part else x

    def _concatenate(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        shape = type_of(equation.outvars[0]).shape
        if equation.primitive.name == "stack":
            one = [1 if axis == equation.params["axis"] else n for axis, n in enumerate(shape)]
            operands = [x.mapped(lambda axes: axes.reshaped(tuple(one))) for x in operands]
        parts = [x.mapped(lambda axes: axes.grown(shape)) for x in operands]
        views = tuple(view for x in parts for view in x.views if not view.lookup)
        outputs = tuple(output for x in parts for output in x.outputs)
        result = self.combined(operands)
        if result.level is Level.SIGNAL:
            return [dataclasses.replace(result, outputs=outputs)]
        joined = Signal(
            result.level, views=views, made_from=frozenset().union(*(x.made_from for x in parts))
        )
        return [joined.with_views(is_masked=True) if result.level is Level.PLAIN else joined]

    def _lookup(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        table, shape = operands[0], type_of(equation.outvars[0]).shape
        full, sizes = type_of(equation.invars[0]).shape, equation.params["slice_sizes"]
        numbers = equation.params.get("dimension_numbers")
        batch = numbers.operand_batching_dims if numbers else ()
        picked = [
            axis for axis, size in enumerate(sizes) if size == 1 < full[axis] and axis not in batch
        ]
        gone = sorted({*numbers.collapsed_slice_dims, *batch}) if numbers else []
        places = numbers.offset_dims if numbers else range(len(shape))

        def move(axes: AxisMap) -> AxisMap | None:
            rows = axes.without(batch, Taken.SLICED).broadcast(
                tuple(1 if a in batch else n for a, n in enumerate(full)),
                [a for a in range(len(full)) if a not in batch],
            )
            rest = [axis for axis in range(len(full)) if axis not in picked]
            rows = rows.without(picked, Taken.PICKED).broadcast(
                tuple(1 if a in (*picked, *batch) else n for a, n in enumerate(full)), rest
            )
            part = cropped(rows, [0] * len(sizes), tuple(sizes))
            return part and part.without(gone, Taken.PICKED).broadcast(shape, places)

        if not picked or not table.views:
            return [table.mapped(move) if table.level < Level.SIGNAL else self.combined(operands)]
        views = []
        for view in table.mapped(move).views:
            width = view.axes.size(range(len(shape)))
            layout = Layout("embedding", fan_in=width, fan_out=width)
            use = self.note(Use(view.index, "embed", layout, view.axes, (_OUT,) * len(shape)))
            views.append(dataclasses.replace(view, lookup=use))
        return [Signal(Level.SIGNAL, views=tuple(views))]

    def _product(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        params, name = equation.params, equation.primitive.name
        ragged = params.get("ragged_dot_dimension_numbers")
        summed, shared = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        if not summed[0]:
            return [self.combined(operands)]
        shapes = [type_of(atom).shape for atom in equation.invars[:2]]
        experts = tuple(ragged.rhs_group_dimensions) if ragged else ()
        free = [
            [
                a
                for a in range(len(shapes[i]))
                if a not in (*summed[i], *shared[i], *experts[: i * len(experts)])
            ]
            for i in (0, 1)
        ]

        def places_of(side: int) -> dict[int, int]:
            start = len(shared[0]) + side * len(free[0])
            places = [*range(len(shared[0])), *range(start, start + len(free[side]))]
            return dict(zip(places, [*shared[side], *free[side]], strict=True))

        if (side := self._kernel_side(operands[:2])) is None:
            # A graph's adjacency mixes rows and leaves a layer's outputs, whose bias may follow.
            outputs = tuple(
                Output(use, _placed(axes, places_of(i), equation))
                for i in (0, 1)
                for use, axes in operands[i].outputs
                if axes.size(summed[i]) == 1
            )
            return [dataclasses.replace(self.combined(operands), outputs=outputs)]
        purposes: tuple[Purpose, ...] = tuple(
            "in" if axis in summed[side] else "out" if axis in free[side] else "batch"
            for axis in range(len(shapes[side]))
        )

        def layout(view: View) -> Layout:
            if any(
                f.axis == REPEATED and f.size > 1
                for a in summed[side]
                for f in view.axes.factors[a]
            ):
                self.doubts[view.index] = f"its entries are repeated among the inputs of {name}"
            return Layout(
                "kernel", fan_in=view.axes.size(summed[side]), fan_out=view.axes.size(free[side])
            )

        return [self._layer(equation, operands, side, "dense", layout, purposes, places_of(side))]

    def _convolution(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        params = equation.params
        if self._kernel_side(operands) != 1 or params["batch_group_count"] > 1:
            self.doubt(operands[1], "it is used in a convolution of an unusual kind")
            return [self.combined(operands)]
        outputs, inputs, *taps = params["dimension_numbers"].rhs_spec
        groups, dilation = params["feature_group_count"], params["lhs_dilation"]
        is_transposed = max(dilation, default=1) > 1
        shape = type_of(equation.invars[1]).shape
        purposes: tuple[Purpose, ...] = tuple(
            "in" if axis == inputs else "out" if axis == outputs else "tap"
            for axis in range(len(shape))
        )
        # As `SAME` pads a transposed convolution, but unevenly.
        sides = zip(params["padding"], taps, dilation, strict=True)
        uneven = any(low != high and low + high == shape[a] + s - 2 for (low, high), a, s in sides)

        def layout(view: View) -> Layout:
            plain = Layout(
                "kernel", in_axis=inputs, out_axis=outputs, groups=groups,
                stride=params["window_strides"], input_dilation=dilation,
                kernel_dilation=params["rhs_dilation"], transposed=is_transposed,
                mirrored=any(f.is_mirrored for axis in taps for f in view.axes.factors[axis]),
                centred=not (is_transposed and uneven),
            )  # fmt: skip
            return plain.resolved(tuple(view.axes.size([axis]) for axis in range(len(shape))))

        kind: LayerKind = "conv_transpose" if is_transposed else "conv"
        channels = {params["dimension_numbers"].out_spec[1]: outputs}
        return [self._layer(equation, operands, 1, kind, layout, purposes, channels)]

    def _kernel_side(self, pair: Sequence[Signal]) -> int | None:
        """Which operand of a product is the kernel. The other may be a learned input."""

        def strength(x: Signal) -> tuple[bool, ...]:
            # One row of a table is an embedding; a matrix that was picked is an expert's kernel.
            views = [
                view
                for view in x.views
                if not view.lookup or sum(f.axis >= 0 for own in view.axes.factors for f in own) > 1
            ]
            if not views:
                return (False,)
            is_plain = not any(view.is_masked or view.lookup or view.scales for view in views)
            return True, views[0].index in self.known_kernels, x.rank > 1, is_plain

        left, right = map(strength, pair)
        if left != right:
            return int(right > left)
        for x in pair:
            if left[0] and pair[0].parameters != pair[1].parameters:
                self.doubt(x, "it is multiplied by another parameter before it meets the input")
            elif not left[0]:
                self.doubt(x, "it is changed in a way that cannot be followed before its product")
        return None

    def _layer(
        self,
        equation: JaxprEqn,
        operands: list[Signal],
        side: int,
        kind: LayerKind,
        layout: Callable[[View], Layout],
        purposes: tuple[Purpose, ...],
        places: Mapping[int, int],
    ) -> Signal:
        """Note the kernels of a product. `places` maps the result's axes to the kernel's."""
        kernel, x = operands[side], operands[1 - side]
        self.consume(x)
        self.norm_of(x)
        outputs = []
        for view in kernel.views:
            use = self.note(Use(view.index, kind, layout(view), view.axes, purposes, x.token), view)
            use.is_normalized = view.is_normalized
            for scale in view.scales if view.is_normalized else ():
                self.note(
                    Use(scale.index, "weight_norm", Layout("scale"), scale.axes, kernel=use), scale
                )
            outputs.append(Output(use, _placed(view.axes, places, equation)))
        is_probe = x.level < Level.SIGNAL or (
            x.probes and x.probes[0].index == outputs[0].use.index
        )
        probes = (*x.probes[-_MOST_PROBES:], outputs[0].use) if is_probe else ()
        return Signal(Level.SIGNAL, outputs=tuple(outputs), probes=probes, is_pure=True)

    def _scan(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        fixed, carried = scan_counts(equation)
        body = equation.params["jaxpr"]
        carry = self._carry(body, fixed, operands[fixed : fixed + carried])
        steps = [
            x.mapped(lambda axes: axes.scanned(len(self.flow.loops)))
            for x in operands[fixed + carried :]
        ]
        outer = self.flow.loops
        self.flow.loops = (*outer, (equation.params["length"], len(self.flow)))
        results = self.walk(body, [*operands[:fixed], *carry, *steps])
        self.flow.loops = outer
        return [
            x if x in operands[fixed : fixed + carried] else self._after("scan", [x])
            for x in results
        ]

    def _after(self, name: str, sources: Sequence[Signal]) -> Signal:
        """A value that a loop or a branch hands on."""
        result = self.combined([*sources, Signal(Level.SIGNAL)])
        self.flow.enter(name, result, sources)
        return result

    def _while(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        params = equation.params
        start, fixed = params["cond_nconsts"], params["body_nconsts"]
        carry = self._carry(params["body_jaxpr"], fixed, operands[start + fixed :])
        results = self.walk(params["body_jaxpr"], [*operands[start : start + fixed], *carry])
        return [x if x in operands else self._after("while", [x]) for x in results]

    def _carry(self, body: AnyJaxpr, fixed: int, starts: Sequence[Signal]) -> list[Signal]:
        """A carry is live even if it starts as zeros, unless the body hands it on untouched."""
        jaxpr, _ = opened(body)
        pairs = zip(starts, jaxpr.invars[fixed:], jaxpr.outvars, strict=False)
        return [x if given is kept else self._after("scan", [x]) for x, given, kept in pairs]

    def _cond(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        results = [self.walk(branch, operands[1:]) for branch in equation.params["branches"]]
        return [
            each[0] if len(set(each)) == 1 else self._after("cond", each)
            for each in zip(*results, strict=True)
        ]

    def _shard_map(self, equation: JaxprEqn, operands: list[Signal]) -> list[Signal]:
        def fitted(signals: Sequence[Signal], atoms: Sequence[Atom]) -> list[Signal]:
            shapes = (type_of(atom).shape for atom in atoms)
            return [
                x.mapped(functools.partial(AxisMap.resharded, shape=s))
                for x, s in zip(signals, shapes, strict=True)
            ]

        body = equation.params["jaxpr"]
        return fitted(self.walk(body, fitted(operands, body.invars)), equation.outvars)

    _SPECIAL: ClassVar[dict[str, Callable[["Reader", JaxprEqn, list[Signal]], list[Signal]]]] = {
        "concatenate": _concatenate,
        "stack": _concatenate,
        "gather": _lookup,
        "dynamic_slice": _lookup,
        "dot_general": _product,
        "ragged_dot_general": _product,
        "conv_general_dilated": _convolution,
        "scan": _scan,
        "while": _while,
        "cond": _cond,
        "shard_map": _shard_map,
    }


def _placed(axes: AxisMap, places: Mapping[int, int], equation: JaxprEqn) -> AxisMap:
    """An operand's axes in a result. `places` maps the result's axes to the operand's."""
    sizes = enumerate(type_of(equation.outvars[0]).shape)
    return axes.with_factors(
        axes.factors[places[a]] if a in places else (Factor(REPEATED, n),) for a, n in sizes
    )


_MOST_PROBES = 64
_OUT: Purpose = "out"
