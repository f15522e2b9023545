"""Read biases, norms, masks and slopes from the elementwise steps of a forward pass."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jaxinit._base.compat import JaxprEqn
from jaxinit._base.layout import Layout
from jaxinit._jaxpr.walk import Walker, inner_jaxprs, type_of
from jaxinit._parameters.axis_map import REPEATED, AxisMap, Taken
from jaxinit._parameters.parameter import KERNELS, Parameter
from jaxinit._parameters.signals import Level, Norm, Output, Signal, View
from jaxinit._parameters.uses import Use

_MOST_OUTPUTS = 8  # a residual stream is the sum of all the layers before it
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


class Arithmetic(Walker[Signal]):
    """Collects uses.

    Attributes:
        uses: What was seen, in order.
        doubts: Why a parameter's uses do not tell what it is, by its index.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.uses: dict[Use, None] = {}
        self.doubts: dict[int, str] = {}
        self.known_kernels = {
            p.index for p in parameters if p.source == "known" and p.role in KERNELS
        }
        self.noted: list[Use] = []  # by the present step
        self._layer_paths = {p.index: p.path.rpartition("/")[0] for p in parameters}
        self._consumed: set[object] = set()  # the tokens and the outputs that something has read

    def note(self, use: Use, view: View | None = None) -> Use:
        if view is not None and view.lookup is not None:  # it was a layer's weight, not a row
            self.uses.pop(view.lookup, None)
        self.uses[use] = None
        self.noted.append(use)
        return use

    def doubt(self, x: Signal, reason: str) -> None:
        for index in x.parameters:
            self.doubts.setdefault(index, reason)

    def consume(self, x: Signal) -> None:
        """Note that an array enters a layer or meets the signal, in no way that gives a role."""
        self._consumed.update([x.token], (use for use, _ in x.outputs))
        views = {view.index: view.axes for view in x.views if not view.lookup}
        for index in x.parameters:
            self.note(Use(index, "custom", Layout("other"), views.get(index, AxisMap(()))))

    def combined(self, operands: Sequence[Signal]) -> Signal:
        """The result of an operation of which nothing else is known."""
        level = max((x.level for x in operands), default=Level.PLAIN)
        if level >= Level.PLAIN:
            for x in operands:
                self.consume(x)
        if level < Level.SIGNAL:
            return Signal(level, made_from=frozenset().union(*(x.parameters for x in operands)))
        probes = [x.probes for x in operands if x.level is Level.SIGNAL]
        of_one = all(probes) and len({each[0].index for each in probes}) == 1
        return Signal(
            level, probes=tuple(dict.fromkeys(itertools.chain(*probes))) if of_one else ()
        )

    def step(self, equation: JaxprEqn, operands: list[Signal]) -> Sequence[Signal]:
        name, shape = (
            equation.primitive.name,
            getattr(type_of(equation.outvars[0]), "shape", ()) if equation.outvars else (),
        )
        if name in ("add", "add_any", "sub", "mul", "div", "select_n"):
            operands = [
                x.mapped(lambda axes: axes.broadcast(shape, range(len(axes.factors))))
                for x in operands
            ]
            if name == "select_n":
                return [self._select(*operands)]
            combine = self._times if name in ("mul", "div") else self._plus
            return [combine(operands[0], operands[1], name in ("div", "sub"))]
        result, first = self.combined(operands), operands[0] if operands else Signal(Level.PLAIN)
        if name == "reduce_sum":
            for gain in (gain for gain in first.gains if gain.axes.rank > 1):
                self.doubts.setdefault(gain.index, "it is multiplied and summed, not in a product")
            axes = equation.params["axes"]
            outputs = (
                Output(u, a.without(axes, Taken.SLICED))
                for u, a in first.outputs
                if a.size(axes) == 1
            )
            return [dataclasses.replace(result, outputs=tuple(outputs))]
        if next(inner_jaxprs(equation.params), None) is not None or "call" in name:
            for x in operands:
                self.doubt(x, f"it goes into {name}, which cannot be read")
        power = _ROOTS.get(
            name, equation.params.get("y", operands[-1].number if name == "pow" else None)
        )
        if first.level is not Level.NUMBER and power in (0.5, -0.5):
            result = dataclasses.replace(result, norm=Norm.STD if power > 0 else Norm.INVERSE)
        elif first.norm is Norm.STD and power == -1:
            result = dataclasses.replace(result, norm=Norm.INVERSE)
        elif name == "max" and any(x.norm is Norm.STD for x in operands):
            result = dataclasses.replace(result, norm=Norm.STD)
        return [dataclasses.replace(result, token=object()) for _ in equation.outvars]

    def _select(self, _: Signal, *cases: Signal) -> Signal:
        for x, scaled in itertools.permutations(cases, 2):
            if scaled.multiplied is x.token:
                for slope in scaled.gains:
                    self.note(
                        Use(slope.index, "prelu", Layout("negative_slope"), slope.axes), slope
                    )
        kept = [x for x in cases if x.views or x.level is Level.SIGNAL or x.made_from]
        if len(kept) == 1 and (kept[0].views or kept[0].level < Level.SIGNAL):
            # A mask, or what `jnp.take` does out of bounds.
            return kept[0].with_views(is_masked=True)
        return self.combined(cases)

    def _plus(self, a: Signal, b: Signal, subtracts: bool) -> Signal:
        if a.number is not None and b.number is not None and a.level is b.level is Level.NUMBER:
            return Signal(Level.NUMBER, a.number + (-b.number if subtracts else b.number))
        for x, other in ((a, b), (b, a)):
            # An array of one number may be the input, unless it is added to a mere vector.
            is_number = other.level is Level.NUMBER or (x.rank == 1 and x.level is Level.WEIGHTS)
            if other.number is not None and is_number and not (subtracts and x is b):
                added = -other.number if subtracts else other.number
                views = tuple(dataclasses.replace(v, offset=v.offset + added) for v in x.views)
                return dataclasses.replace(x, views=views, gains=(), token=object())
            if x.rank > 1 and not other.views and _is_statistic(other, x):
                return x
            if (
                x.multiplied is other.token and x.outputs and other.norm is Norm.DONE
            ):  # h + h * scale
                for use, _ in x.outputs:
                    use.layout = use.layout.changed(offset=use.layout.offset + 1)
                return x
        for x, other in ((a, b), (b, a))[
            : 2 - subtracts
        ]:  # what is subtracted is a mean, not a bias
            if other.views and other.views[0].scales and x.rank == 1:  # a norm of learned inputs
                other = Signal(Level.SIGNAL, outputs=self.norm_of(other))
            is_open = other.outputs or other.norm is Norm.DONE
            if x.views and is_open and (result := self._biased(other, x)):
                return result
        for x, other in ((a, b), (b, a)):
            for view in x.views if other.level >= Level.PLAIN else ():
                # A table that is cut to one row, or scanned over time, is still a table.
                rows = [
                    how
                    for how, f in view.axes.taken
                    if f.size > 1 and (how is Taken.SLICED or other.outputs)
                ]
                if view.axes.rank + len(rows) > 1 and not view.lookup:
                    self.note(Use(view.index, "custom", Layout("position"), AxisMap(())))
        for (first, _), (second, _) in itertools.product(a.outputs, b.outputs):
            apart = first.index == second.index and first.axes.slices != second.axes.slices
            if (
                apart
                and not {first, second} & self._consumed
                and first.first_of_sum is not second.first_of_sum
            ):
                second.first_of_sum.summed_with = first.first_of_sum
        bare = [dataclasses.replace(x, outputs=()) for x in (a, b)]
        return dataclasses.replace(
            self.combined(bare), outputs=(a.outputs + b.outputs)[-_MOST_OUTPUTS:]
        )

    def _biased(self, x: Signal, addend: Signal) -> Signal | None:
        """The sum, if each parameter in `addend` varies only where one of x's layers does."""
        waiting, found, owners = list(x.outputs), [], []
        for bias in addend.views:
            fitting = [output for output in waiting if _fits(bias, output)]
            own = [
                o
                for o in fitting
                if self._layer_paths[o.use.index] == self._layer_paths[bias.index]
            ]
            if fitting:
                waiting.remove(output := (own or fitting)[0])
                kernel = None if output.use.kind == "norm" else output.use
                use = Use(bias.index, output.use.kind, Layout("bias"), bias.axes, kernel=kernel)
                use.unit_axis = max(output.axes.long_axes, default=-1)
                found.append((use, bias))
                owners += [(output.use, use)] * (x.is_pure or kernel is None)
            elif x.norm is Norm.DONE and bias.axes.rank == 1 and not bias.lookup:
                found.append((Use(bias.index, "norm", Layout("bias"), bias.axes), bias))
            else:
                return None
        for use, bias in found:
            self.note(use, bias)
        for owner, use in owners:
            owner.bias = use
        return Signal(Level.SIGNAL, outputs=tuple(waiting))

    def _times(self, a: Signal, b: Signal, divides: bool) -> Signal:
        if a.level is Level.NUMBER and b.level is Level.NUMBER:
            return Signal(Level.NUMBER)
        if divides:  # from here on, b is what a is multiplied by
            norm = Norm.INVERSE if b.norm is Norm.STD else None
            b = Signal(b.level, norm=norm, made_from=b.parameters, probes=b.probes)
        for x, other in ((a, b), (b, a)):
            if other.level is Level.NUMBER:
                return dataclasses.replace(x, token=object())
        # The larger parameter first.
        x, other = (a, b) if a.rank >= b.rank else (b, a)
        if x.rank > 1 and (kernel := self._still_a_kernel(x, other)):
            return kernel
        if other.views and (x.views[0].lookup or x.views[0].is_masked):
            x, other = other, x
        # A row of a table is the signal, if the statistic was taken from it.
        is_signal = x.level > Level.WEIGHTS and x.token in self._consumed
        is_normalized = other.norm in (Norm.INVERSE, Norm.DONE) and other.level > Level.WEIGHTS
        if x.rank > 0 and is_normalized and not other.outputs and not is_signal:
            norm = Norm.INVERSE if other.norm is Norm.INVERSE else None
            return Signal(
                Level.SIGNAL, outputs=self._scales(x.views), norm=norm, multiplied=other.token
            )
        if x.views and not is_signal and x.token is not other.token:
            return dataclasses.replace(
                self.combined([x, other]), gains=x.views, multiplied=other.token
            )
        for x, other in ((a, b), (b, a)):
            if other.norm is Norm.INVERSE:
                # In `scale * x / std` the scale comes first. A LayerScale is read by the statistic.
                scales = [
                    g
                    for g in x.gains
                    if x.token not in self._consumed and g.axes.rank and x.level > Level.WEIGHTS
                ]
                outputs = other.outputs or self._scales(scales)
                return dataclasses.replace(
                    self.combined([a, b]), outputs=outputs, norm=None if outputs else Norm.DONE
                )
        return self.combined([a, b])

    def norm_of(self, x: Signal) -> tuple[Output, ...]:
        """The scales of a parameter that was normalized, and turns out to be an input."""
        return self._scales(
            scale for view in x.views if view.is_normalized for scale in view.scales
        )

    def _scales(self, views: Iterable[View]) -> tuple[Output, ...]:
        uses = ((Use(v.index, "norm", Layout("scale", offset=v.offset), v.axes), v) for v in views)
        return tuple(Output(self.note(use, view), view.axes) for use, view in uses)

    def _still_a_kernel(self, x: Signal, factor: Signal) -> Signal | None:
        """A kernel times a mask, a statistic of its own, or a smaller parameter."""
        own = x.views[0].index
        if factor.probes and factor.probes[0].index == own:  # its spectral norm
            for probe in factor.probes:
                self.uses.pop(probe, None)
            return x.with_views(is_masked=True, is_normalized=True)
        if factor.level is Level.PLAIN and factor.norm is None and not factor.views:
            self.consume(x)
            return dataclasses.replace(x.with_views(is_masked=True), gains=x.views)
        if factor.level is not Level.WEIGHTS or factor.rank >= x.rank:
            return None
        scales = (*x.views[0].scales, *factor.views, *factor.gains)
        for scale in scales:
            self.note(Use(scale.index, "custom", Layout("other"), scale.axes))
        is_normalized = x.views[0].is_normalized or (
            own in factor.made_from and not x.views[0].is_masked
        )
        return x.with_views(scales=scales, is_normalized=is_normalized)


def _is_statistic(x: Signal, of: Signal) -> bool:
    return x.level is Level.WEIGHTS and x.made_from == of.parameters


def _fits(bias: View, output: Output) -> bool:
    """Whether a parameter has one value for each of a layer's outputs, and for nothing else."""
    factors = output.axes.factors
    if any(
        f.axis == REPEATED and f.size > 1 for axis in bias.axes.long_axes for f in factors[axis]
    ):
        return False
    # A row of a stack of biases goes with the same row of a stack of kernels.
    theirs = [(how, factor.size) for how, factor in output.axes.taken]
    own = ((how, f.size) for how, f in bias.axes.taken if f.size > 1 and f.axis >= 0)
    return all(each in theirs for each in own)
